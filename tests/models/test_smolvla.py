import contextlib
import random
import shutil

import huggingface_hub as hub
import pytest
import torch
from smolvla_files import (
    NEW,
    OLD,
    OPTIONS,
    POST,
    POST_STATISTICS,
    PRE,
    PRE_STATISTICS,
    configure,
    configure_step,
    copy_of,
    edit_json,
    edit_tensors,
    reference,
)

from mlbench.core.errors import UserError
from mlbench.models.smolvla import SmolVLA, build, build_tiny
from mlbench.models.smolvla.policy import empty_network
from mlbench.models.smolvla.presets import FULL
from mlbench.models.smolvla.processors import find_normalizer
from mlbench.models.smolvla.source import open_source

STATE, CAMERA = "observation.state", "observation.images.camera2"
WEIGHTS, TOKENIZER_STEP = "model.safetensors", 3
BACKBONE = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


@pytest.fixture
def new(tmp_path):
    return copy_of(NEW, tmp_path)


def error(policy, folder=NEW, key="actions_10", num_steps=None, without=None):
    observation, noise, expected = reference(folder)
    observation.pop(without, None)
    actions = policy.predict(observation, noise, num_steps)
    assert (actions.shape, actions.dtype) == (expected[key].shape, torch.float32)
    return (actions - expected[key]).abs().max().item()


@pytest.mark.parametrize("folder", [NEW, OLD], ids=["new", "old"])
def test_actions_match_lerobot(folder):
    policy = SmolVLA.from_pretrained(folder)
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}
    assert error(policy, folder, "actions_4", num_steps=4) < 1e-4
    assert error(policy, folder) < 1e-4
    assert error(policy, folder, "actions_10_without_last_camera", without=CAMERA) < 1e-4


def test_rare_options_match_lerobot():
    assert error(SmolVLA.from_pretrained(OPTIONS), OPTIONS, "actions_3") < 1e-4


def test_inputs_match_lerobot():
    observation, _, expected = reference(NEW)
    inputs = SmolVLA.from_pretrained(NEW).source.preparation.inputs(observation)
    assert torch.equal(inputs.tokens, expected["token_ids"])
    assert torch.equal(inputs.token_mask, expected["token_mask"])
    torch.testing.assert_close(torch.stack(inputs.images, 1), expected["debug.pixels"])
    torch.testing.assert_close(inputs.state, expected["debug.state"])


def test_padding_and_empty_cameras_change_the_prefix_but_not_the_actions(new):
    configure(new, empty_cameras=2, prefix_length=150)
    configure_step(new, TOKENIZER_STEP, padding="longest", padding_side="left")
    policy = SmolVLA.from_pretrained(new)
    observation, _, expected = reference(NEW)
    inputs = policy.source.preparation.inputs(observation)
    assert len(inputs.images) == 4
    assert inputs.tokens.shape[1] == expected["token_mask"].sum(1).max()
    assert not inputs.token_mask[1, 0]
    assert policy.network.embed_prefix(policy.network.see(inputs.images), inputs)[0].shape[1] == 150
    assert error(policy) < 1e-4


@pytest.mark.parametrize(
    ("settings", "cross"),
    [
        ({}, [False, True, False, True]),
        ({"self_attn_every_n_layers": -1}, [True] * 4),
        ({"attention_mode": "self_attn", "num_vlm_layers": 99}, [False] * 6),
    ],
)
def test_kinds_of_expert_layer(new, settings, cross):
    configure(new, **settings)
    network = empty_network(open_source(FULL, new))
    assert [layer.self_attn.cross for layer in network.expert_layers] == cross


def test_full_size_has_the_published_parameter_count():
    weights = empty_network(open_source(FULL)).state_dict()
    assert (len(weights), sum(w.numel() for w in weights.values())) == (500, 450_046_176)


def test_random_weights_follow_the_seed_and_a_real_checkpoints_dtypes():
    def drawn(seed):
        torch.manual_seed(seed)
        return build_tiny().state_dict()

    first, stored = drawn(0), build(str(OLD)).state_dict()
    assert all(weight.dtype == stored[name].dtype for name, weight in first.items())
    torch.testing.assert_close(first, drawn(0), rtol=0, atol=0)
    assert not torch.equal(first["network.lm_head.weight"], drawn(1)["network.lm_head.weight"])


def test_stored_weights_compute_in_their_own_dtypes():
    policy, seen = build(str(OLD)), set()
    for module in policy.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda m, _, out: seen.add((m.weight.dtype, out.dtype)))
    assert 1e-4 < error(policy, OLD) < 0.1
    assert seen == {(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32)}


@pytest.mark.parametrize("folder", [NEW, OLD], ids=["new", "old"])
def test_half_reaches_neither_statistics_nor_time(folder):
    full, half = SmolVLA.from_pretrained(folder), SmolVLA.from_pretrained(folder).half()
    observation, noise, _ = reference(folder)
    for part in (
        lambda policy: policy.source.preparation.inputs(observation).state,
        lambda policy: policy.source.preparation.actions(noise),
        lambda policy: policy.network.time_embeddings(10),
    ):
        with torch.autocast("cpu", torch.float16):
            lowered = part(half)
        torch.testing.assert_close(lowered, part(full), rtol=0, atol=0)
    assert 1e-4 < error(half, folder) < 0.05


@pytest.mark.parametrize(
    ("mode", "old_layout", "normalized", "restored"),
    [
        ("MEAN_STD", False, [0.5, 0], [4, 7]),
        ("MIN_MAX", False, [0.5, -1], [3, 7]),
        ("MIN_MAX", True, [0.5, -1], [3, 7]),
        ("QUANTILE10", False, [1, -1], [3, 7]),
    ],
)
def test_normalisation_with_a_constant_column(mode, old_layout, normalized, restored):
    firsts = {"mean": 2, "min": 0, "max": 4, "q10": 2, "q90": 3}
    statistics = {name: torch.tensor([value, 7.0]) for name, value in firsts.items()}
    statistics["std"] = torch.tensor([2.0, 0.0])
    normalizer = find_normalizer(STATE, mode, statistics, "file", old_layout=old_layout)
    assert normalizer.normalize(torch.tensor([3.0, 7.0])).tolist() == normalized
    unit = 0.5 if mode == "MIN_MAX" else 1.0
    assert normalizer.restore(torch.tensor([unit, unit])).tolist() == restored


@pytest.mark.parametrize("layout", ["new", "old", "old, never set"])
def test_without_statistics_values_pass_unchanged(tmp_path, layout):
    def per_robot(tensors):
        for key in [key for key in tensors if not key.startswith("model.")]:
            if layout == "old, never set":
                tensors[key].fill_(torch.inf)
            elif layout == "old":
                tensors[key.replace(".buffer", ".so100_buffer")] = tensors.pop(key)
            else:
                tensors[f"so100.buffer.{key}"] = tensors.pop(key)

    folder = copy_of(NEW if layout == "new" else OLD, tmp_path)
    for path in folder.glob("*.safetensors"):
        edit_tensors(path, per_robot)
    source = SmolVLA.from_pretrained(folder).source
    observation, noise, _ = reference(NEW)
    assert torch.equal(source.preparation.inputs(observation).state[:, :7], observation[STATE])
    assert torch.equal(source.preparation.actions(noise), noise[..., :7])
    assert not source.robot_units
    assert "errors are not in robot units" in source.notes[0]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def adapter(folder):
    (folder / WEIGHTS).rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")


def drop(path, key):
    edit_tensors(path, lambda tensors: tensors.pop(key))


SPOILED = {
    "PEFT adapter": adapter,
    "no checkpoint folder": shutil.rmtree,
    "has no model.safetensors": lambda f: (f / WEIGHTS).unlink(),
    "model.safetensors is truncated": lambda f: cut(f / WEIGHTS),
    "processor.safetensors is truncated": lambda f: cut(f / PRE_STATISTICS),
    "Git LFS pointer": lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com"),
    "config.json is not valid JSON": lambda f: cut(f / "config.json"),
    "tokenizer.json is not valid JSON": lambda f: cut(f / "vlm/tokenizer.json"),
    "has no tokenizer.json": lambda f: (f / "vlm/tokenizer.json").unlink(),
    f"{POST} is missing": lambda f: (f / POST).unlink(),
    f"{POST_STATISTICS} is missing": lambda f: (f / POST_STATISTICS).unlink(),
    "no finite std for action": lambda f: drop(f / POST_STATISTICS, "action.std"),
    "lacks model.state_proj.bias": lambda f: drop(f / WEIGHTS, "model.state_proj.bias"),
    "type 'act'": lambda f: configure(f, type="act"),
    "adapt_to_pi_aloha": lambda f: configure(f, adapt_to_pi_aloha=True),
    "num_expert_layers 2": lambda f: configure(f, num_expert_layers=2),
    "config.json.*got `str`.*chunk_size.*Correct it": lambda f: configure(f, chunk_size="50"),
    r"has the shape \(48,\), not \(32,\)": lambda f: configure(f, expert_width_multiplier=0.5),
    "unknown tensor": lambda f: configure(f, num_vlm_layers=2),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_spoiled_checkpoint_names_the_cause(new, message):
    SPOILED[message](new)
    with pytest.raises(UserError, match=message):
        SmolVLA.from_pretrained(new)


@pytest.mark.parametrize("name", ["config.json", PRE, POST])
def test_any_wrong_value_loads_or_gets_a_message(new, name):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def spoil(values):
        node, key = chance.choice(list(places(values)))
        node[key] = chance.choice([None, -1, 0, 1.5, "x", [], [[]], {}, True])

    chance, observation = random.Random(0), reference(NEW)[0]
    for _ in range(30):
        shutil.copyfile(NEW / name, new / name)
        edit_json(new / name, spoil)
        with contextlib.suppress(UserError):
            assert open_source(FULL, new).preparation.inputs(observation).state.isfinite().all()


def test_a_training_steps_folder_with_a_bom_and_no_unused_head(new):
    drop(new / WEIGHTS, "model.vlm_with_expert.vlm.lm_head.weight")
    (new / "config.json").write_text((new / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    new.rename(new.parent / "pretrained_model")
    assert error(SmolVLA.from_pretrained(new.parent)) < 1e-4


def test_an_unknown_step_stops_until_it_is_ignored(new):
    edit_json(new / PRE, lambda file: file["steps"].insert(2, {"registry_name": "delta"}))
    with pytest.raises(UserError, match=r"model.ignore_steps=\[delta\]"):
        SmolVLA.from_pretrained(new)
    with pytest.raises(UserError, match="unknown steps only"):
        SmolVLA.from_pretrained(new, ignore_steps=["delta", "normalizer_processor"])
    policy = SmolVLA.from_pretrained(new, ignore_steps=["delta"])
    assert error(policy) < 1e-4
    assert "without delta" in policy.source.notes[0]


@pytest.mark.parametrize(
    "path", ["/home/someone/models/SmolVLM2", r"C:\models\SmolVLM2", "../gone"]
)
def test_someone_elses_backbone_path_stops_until_it_is_overridden(new, path):
    configure(new, vlm_model_name=path)
    configure_step(new, TOKENIZER_STEP, tokenizer_name=path)
    with pytest.raises(UserError, match=r"neither a folder on this computer.*model\.vlm"):
        SmolVLA.from_pretrained(new)
    assert error(SmolVLA.from_pretrained(new, vlm=NEW / "vlm")) < 1e-4


def test_a_checkpoints_own_tokenizer_outlasts_the_override(new):
    (new / "vlm").rename(new / "tokenizer")
    (new / "sizes").mkdir()
    (new / "tokenizer/config.json").rename(new / "sizes/config.json")
    configure_step(new, TOKENIZER_STEP, tokenizer_name="tokenizer")
    assert error(SmolVLA.from_pretrained(new, vlm=new / "sizes")) < 1e-4


def test_a_hub_backbone_comes_from_the_cache_or_gets_a_message(new, tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    configure(new, vlm_model_name=BACKBONE)
    configure_step(new, TOKENIZER_STEP, tokenizer_name=BACKBONE)
    with pytest.raises(UserError, match=r"is not cached.*offline.*\nSet model\.vlm"):
        SmolVLA.from_pretrained(new)
    cached, commit = tmp_path / "hub" / f"models--{BACKBONE.replace('/', '--')}", "0" * 40
    shutil.copytree(NEW / "vlm", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert error(SmolVLA.from_pretrained(new)) < 1e-4


def test_state_dim_cuts_a_forks_state_and_statistics(new):
    def widen(tensors):
        tensors |= {key: torch.cat([t, torch.ones(33)]) for key, t in tensors.items()}

    for name in (PRE_STATISTICS, POST_STATISTICS):
        edit_tensors(new / name, widen)
    with pytest.raises(UserError, match=r"40 wide.*model\.state_dim"):
        SmolVLA.from_pretrained(new)
    observation, noise, expected = reference(NEW)
    observation[STATE] = torch.cat([observation[STATE], torch.full((2, 33), 9.0)], 1)
    actions = SmolVLA.from_pretrained(new, state_dim=7).predict(observation, noise)
    torch.testing.assert_close(actions, expected["actions_10"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({STATE: torch.zeros(2, 6)}, "state is 6 wide, but the policy's statistics are 7"),
        ({STATE: torch.zeros(2, 1)}, "state is 1 wide"),
        ({CAMERA: torch.zeros(2, 3, 8, 8, dtype=torch.uint8)}, "Give floats"),
        ({CAMERA: torch.zeros(2, 8, 8, 3)}, "Give floats"),
        ({"task": ["one"]}, "2 states, 1 tasks"),
        ({"task": None}, "no task"),
        ({CAMERA: None, "observation.images.camera1": None}, "none of the policy's cameras"),
    ],
)
def test_a_wrong_observation_names_the_cause(change, message):
    observation = {k: v for k, v in (reference(NEW)[0] | change).items() if v is not None}
    with pytest.raises(UserError, match=message):
        SmolVLA.from_pretrained(NEW).predict(observation)
