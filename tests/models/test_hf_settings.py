"""Settings laid over nested configs."""

import json

import pytest

from mlbench.core.errors import UserError
from mlbench.models.hf import causal_lm, config_of

TEXT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": 32,
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
NESTED = {
    "gemma3": {
        "text_config": TEXT | {"layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": VISION | {"depth": 1, "num_heads": 2},
    },
}


@pytest.fixture(params=NESTED)
def kind(request):
    return request.param


@pytest.fixture
def name(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | NESTED[kind]))
    return str(tmp_path)


def config(**values):
    return config_of({"_target_": "mlbench.models.hf.causal_lm"} | values)


@pytest.mark.parametrize(
    "values", [{"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}]
)
def test_the_language_model_gets_the_layers(kind, name, values):
    model = causal_lm(name, **values)
    assert len(model.get_decoder().layers) == 3
    first, second = NESTED[kind]["text_config"]["layer_types"]
    text = model.config.get_text_config()
    assert (text.layer_types, text.hidden_size) == ([first, second, first], 16)


def test_a_short_setting_leaves_the_other_parts_alone(name):
    changed = config(name=name, hidden_size=32, vision_config={"intermediate_size": 8})
    text, vision = changed.text_config, changed.vision_config
    assert (text.hidden_size, text.intermediate_size) == (32, 16)
    assert (vision.hidden_size, vision.intermediate_size) == (16, 8)


def test_a_nested_config_that_was_not_stored(kind):
    text = config(model_type=kind, num_hidden_layers=4).text_config
    assert (text.num_hidden_layers, len(text.layer_types)) == (4, 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_hiden_layers": 4}, r"Did you mean model\.num_hidden_layers"),
        ({"text_config": {"num_hiden_layers": 4}}, r"mean model\.text_config\.num_hidden_layers"),
        ({"vision_config": {"hiden_size": 4}}, r"mean model\.vision_config\.hidden_size"),
        ({"text_config": {"num_hidden_layers": 0}}, r"text_config\.num_hidden_layers is 0"),
        ({"text_config": {"dtype": "float16"}}, "with precision="),
        ({"text_config": 4}, "holds settings"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"num_hidden_layers": 4, "text_config": {"num_hidden_layers": 3}}, "are one setting"),
    ],
)
def test_a_mistake_inside_a_nested_config_is_refused(name, values, message):
    with pytest.raises(UserError, match=message):
        config(name=name, **values)


def test_a_layer_count_that_would_miss_the_decoder_is_refused():
    with pytest.raises(UserError, match=r"Use \+model\.decoder_layers=4"):
        config(model_type="bart", num_hidden_layers=4)
    assert config(model_type="bart", decoder_layers=4).decoder_layers == 4
