import json
import math

import pytest
import torch
from omegaconf import OmegaConf
from places import ROOT
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Qwen3_5ForConditionalGeneration, Qwen3_5Model

from mlbench.core.errors import UserError
from mlbench.models.tinyvla import TinyVLA, build
from mlbench.models.tinyvla.backbone import random_backbone
from mlbench.models.tinyvla.config import BUILT_IN, Config
from mlbench.models.tinyvla.expert import Expert, flow_loss

QWEN_CONFIG = ROOT.parent / "shared/data/qwen3_5-0.8b-config.json"


def values_of(name):
    values = OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/model/{name}.yaml"))
    return {key: value for key, value in values.items() if key not in ("_target_", "defaults")}


FULL = values_of("tinyvla")
TINY = FULL | values_of("tinyvla_tiny")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def backbone():
    """With large weights, so that attention is sharp and a wrong position shows."""
    backbone = random_backbone(Config(**TINY).backbone())
    for weight in backbone.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.25)
    return backbone


@pytest.fixture
def checkpoint(tmp_path):
    """Laid out like the published one: all layers, a language head, bf16."""
    whole = Qwen3_5ForConditionalGeneration(Config(**TINY | {"text_layers": 4}).backbone())
    whole.to(torch.bfloat16).save_pretrained(tmp_path)
    return tmp_path


def count(module, trainable=False):
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trainable)


def robot(samples):
    return torch.randint(250, (samples, 48)), torch.randn(samples, 8), torch.arange(samples)


def test_full_model_has_the_published_parameter_counts():
    with torch.device("meta"):
        model = build(**FULL)
    assert all(weight.is_meta for weight in model.parameters())
    assert (count(model.tower), count(model.expert)) == (100_592_896, 38_452_800)
    assert (count(model), count(model, trainable=True)) == (643_475_168, 288_602_592)
    model.freeze(language_model=True, vision=True)
    assert count(model, trainable=True) == 39_545_408
    model.freeze(language_model=False, vision=False)
    assert count(model, trainable=True) == 643_475_168 - 248_320 * 1024


@pytest.mark.skipif(not QWEN_CONFIG.exists(), reason="needs ../shared/data")
def test_built_in_sizes_are_those_of_qwen():
    ours = Config(**FULL).backbone().to_dict()
    theirs = Config(**FULL | {"name": str(QWEN_CONFIG)}).backbone().to_dict()
    for part in ("text_config", "vision_config"):
        differing = {key for key, value in ours[part].items() if theirs[part][key] != value}
        assert differing <= {"tie_word_embeddings"}  # there is no head to tie
    for key in ("vision_start_token_id", "vision_end_token_id"):
        assert ours[key] == theirs[key]


def test_fast_random_build_starts_as_transformers_does():
    config = Config(**TINY).backbone()
    ours, stock = random_backbone(config), Qwen3_5Model(config)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()))
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for name, expected in stock.named_parameters():
        weight = ours.get_parameter(name).detach()
        if name.endswith("A_log"):
            assert ((weight.exp() > 0) & (weight.exp() <= 16)).all()
        elif expected.ndim == 1:
            assert torch.equal(weight, expected), name
        else:
            assert weight.std().item() == pytest.approx(0.02, rel=0.3), name


def test_patches_are_in_the_order_of_qwens_processor(backbone):
    images = torch.rand(2, 3, 256, 256)
    patches = TinyVLA(Config(**TINY), backbone).tower.patches(images)
    assert patches.shape == (512, 1536)
    # Image 1, block (3, 5) of 8 x 8, patch (1, 0) of the block's 2 x 2.
    row = patches[256 + (3 * 8 + 5) * 4 + 2].view(3, 2, 16, 16)
    pixels = 2 * images[1, :, 7 * 16 : 8 * 16, 10 * 16 : 11 * 16] - 1
    assert torch.equal(row[:, 0], pixels) and torch.equal(row[:, 1], pixels)


@pytest.mark.parametrize("size", [96, 256])
def test_batched_tower_equals_the_stock_one_with_a_call_per_layer(backbone, size, monkeypatch):
    tower = TinyVLA(Config(**TINY | {"image_size": size}), backbone).tower.requires_grad_()
    attend, batches = nn.functional.scaled_dot_product_attention, []

    def counted(query, *args, **kwargs):
        batches.append(len(query))
        return attend(query, *args, **kwargs)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", counted)
    images = torch.rand(3, 3, size, size)
    ours = tower(images).flatten(0, 1)
    assert batches == [3, 3]
    grid = torch.tensor([[1, size // 16, size // 16]] * 3)
    stock = backbone.visual(tower.patches(images), grid).pooler_output
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(x.square().mean(), [*tower.parameters()]) for x in (ours, stock)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_readouts_equal_qwen_called_with_ids_and_pixels(backbone):
    model = TinyVLA(Config(**TINY), backbone)
    images, instruction = torch.rand(2, 3, 256, 256), torch.randint(250, (2, 48))
    before, after = torch.tensor([[253, *[255] * 64, 254]] * 2), torch.full((2, 8), 252)
    ids = torch.cat([before, instruction, after], dim=1)
    stock = backbone(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=(ids == 255).int(),
        pixel_values=model.tower.patches(images),
        image_grid_thw=torch.tensor([[1, 16, 16]] * 2),
        use_cache=False,
    ).last_hidden_state
    assert stock.shape[1] == 122
    ours = model.read(model.tower(images), instruction)
    torch.testing.assert_close(ours, stock[:, -8:], atol=1e-4, rtol=1e-4)


def test_conditioning_is_readouts_cameras_state_and_embodiment():
    model = build(**TINY)
    images, (instruction, state, embodiment) = torch.rand(2, 2, 3, 256, 256), robot(2)
    tokens = model.condition(model.see(images, dedup=True), instruction, state, embodiment)
    first, second = model.tower(images[:, 0]), model.tower(images[:, 1])
    expected = (
        model.readout_proj(model.read(first, instruction)),
        model.camera_proj(first) + model.camera_embedding.weight[0],
        model.camera_proj(second) + model.camera_embedding.weight[1],
        model.state_proj(state)[:, None],
        model.embodiment_embedding.weight[:2, None],
    )
    torch.testing.assert_close(tokens.split([8, 64, 64, 1, 1], dim=1), expected)


def test_flow_loss_on_a_worked_example():
    seen = []

    def expert(noisy, t, conditioning):
        seen.append(noisy.flatten().tolist())
        return torch.ones_like(noisy)

    actions, noise = torch.full((2, 1, 1), 2.0), torch.full((2, 1, 1), 6.0)
    loss = flow_loss(expert, None, actions, noise, torch.tensor([0.25, 1.0]))
    assert seen == [[3.0, 6.0]]
    assert loss == (4 - 1) ** 2


def test_expert_starts_at_zero_and_attends_both_ways():
    expert = Expert(Config(**TINY))
    assert (2 * math.pi / expert.frequencies[[0, 5, -1]]).tolist() == pytest.approx([4e-3, 4e-2, 4])
    assert [block.conditioning_norm is not None for block in expert.blocks] == [True, False]
    inputs = [torch.randn(1, 50, 8), torch.rand(1), torch.randn(1, 138, 32)]
    assert not expert(*inputs).any()
    nn.init.normal_(expert.action_out.weight)
    first_action = expert(*(x.requires_grad_() for x in inputs))[0, 0].sum()
    noisy, t, conditioning = torch.autograd.grad(first_action, inputs)
    assert noisy[0, -1].any() and t.any() and conditioning.any(dim=-1).all()


def test_pretrained_backbone_is_loaded_cut_and_runs_as_stored(checkpoint):
    model = build(**TINY | {"name": str(checkpoint), "pretrained": True})
    saved = load_file(checkpoint / "model.safetensors")
    assert len(model.language_model.layers) == 2
    for prefix, part in (("visual", model.tower.stock), ("language_model", model.language_model)):
        for name, weight in part.named_parameters():
            torch.testing.assert_close(weight, saved[f"model.{prefix}.{name}"], atol=0, rtol=0)
    images, rest = torch.rand(1, 2, 3, 256, 256), robot(1)
    stored = model.condition(model.see(images, dedup=True), *rest)
    exact = model.float().condition(model.see(images, dedup=True), *rest)
    torch.testing.assert_close(stored, exact, atol=0.05, rtol=0)


def test_a_name_alone_gives_its_sizes_with_random_fp32_weights(checkpoint):
    saved = load_file(checkpoint / "model.safetensors")["model.visual.pos_embed.weight"]
    model = build(**TINY | {"name": str(checkpoint / "config.json"), "text_layers": 3})
    assert len(model.language_model.layers) == 3
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not torch.allclose(model.tower.stock.pos_embed.weight, saved.float(), atol=1e-3)


def test_a_broken_checkpoint_is_refused(checkpoint):
    file = checkpoint / "model.safetensors"
    values = TINY | {"name": str(checkpoint), "pretrained": True}
    saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del saved["model.visual.pos_embed.weight"]
    saved["model.language_model.norm.weight"] = torch.zeros(7)
    save_file(saved, file)
    with pytest.raises(UserError, match=r"does not fill 2 tensors.*norm\.weight"):
        build(**values)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match="Cannot load the weights"):
        build(**values)
    file.unlink()
    with pytest.raises(UserError, match=r"Cannot load the weights.*\n.*model\.pretrained=false"):
        build(**values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pretrained": True}, "has sizes and no weights"),
        ({"pretrained": "no"}, "true or false"),
        ({"name": None}, "model.name is empty"),
        ({"name": "absent.json"}, "no file or directory"),
        ({"text_layers": 5}, "model.text_layers=4"),
        ({"chunk": 0}, "model.chunk is 0"),
        ({"image_size": 100}, "multiple of 32"),
        ({"expert_heads": 5}, "model.expert_heads=5"),
        ({"widht": 8}, "no setting model.widht"),
    ],
)
def test_bad_settings_are_refused(change, message):
    with pytest.raises(UserError, match=message):
        build(**TINY | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "needs a Qwen3.5"),
        ({"vision_config": None}, "no vision_config"),
        ({"vision_config": {"out_hidden_size": 64}}, "64 wide"),
        ({"vision_config": {"depth": "two"}}, "not valid"),
        ({"vision_end_token_id": 256}, "outside its vocabulary"),
    ],
)
def test_bad_backbone_configs_are_refused(change, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BUILT_IN["builtin-tiny"] | change))
    with pytest.raises(UserError, match=message):
        build(**TINY | {"name": str(tmp_path)})
