import json

import pytest
import torch
import torch.nn.functional as F
from places import FIXTURES
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GPT2LMHeadModel

from mlbench.core.errors import UserError
from mlbench.models.coconut import Coconut

TINY = FIXTURES / "coconut_tiny"
LATENT = 33
INPUTS = ("input_ids", "attention_mask", "labels", "position_ids")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}


@pytest.fixture(scope="module")
def expected():
    return load_file(TINY / "expected.safetensors")


@pytest.fixture
def gpt2():
    return GPT2LMHeadModel.from_pretrained(TINY / "model")


def batch_of(expected, depth):
    return {name: expected[f"d{depth}.{name}"].clone() for name in INPUTS}


def build(model_type, **values):
    torch.manual_seed(0)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(model_type, **SIZES, **ids, initializer_range=0.2, **values)
    return AutoModelForCausalLM.from_config(config).eval()


def gradients(base, loss):
    base.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in base.named_parameters()}


def uncached_loss(base, input_ids, attention_mask, labels, position_ids):
    """The definition, row by row: no cache and no padding, every pass from the start."""
    logits, targets = [], []
    for ids, mask, row_labels in zip(input_ids, attention_mask.bool(), labels, strict=True):
        ids = ids[mask]
        embeds = base.get_input_embeddings()(ids[None])
        for at in (ids == LATENT).nonzero().flatten().tolist():
            hidden = base.base_model(inputs_embeds=embeds[:, :at], use_cache=False)[0]
            embeds = torch.cat([embeds[:, :at], hidden[:, -1:], embeds[:, at + 1 :]], dim=1)
        logits.append(base(inputs_embeds=embeds, use_cache=False).logits[0, :-1])
        targets.append(row_labels[mask][1:])
    return F.cross_entropy(torch.cat(logits), torch.cat(targets))


def assert_matches_definition(base, batch):
    ours, theirs = Coconut(base, LATENT)(**batch), uncached_loss(base, **batch)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(base, ours), gradients(base, theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("depth, window", [(0, None), (1, None), (5, None), (5, 1), (5, 2), (5, 4)])
def test_loss_and_gradients_match_the_reference(gpt2, expected, depth, window, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    batch = {name: tensor.to(device) for name, tensor in batch_of(expected, depth).items()}
    loss = Coconut(gpt2, LATENT, window).to(device)(**batch)
    found = {f"grad.{name}": grad for name, grad in gradients(gpt2, loss).items()} | {"loss": loss}
    prefix = f"d{depth}_w{window or 'full'}."
    wanted = {k.removeprefix(prefix): v for k, v in expected.items() if k.startswith(prefix)}
    assert len(wanted) == 5
    for name, value in wanted.items():
        torch.testing.assert_close(found[name].cpu(), value.view_as(found[name]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("window", [0, 1, 4, 5, 9])
def test_gradient_reaches_exactly_the_windows_positions(gpt2, expected, window):
    batch = {name: tensor[1:2] for name, tensor in batch_of(expected, 5).items()}  # not padded
    loss = Coconut(gpt2, LATENT, window)(**batch)
    reached = gradients(gpt2, loss)["transformer.wpe.weight"].any(1).nonzero().flatten().tolist()
    end = 3 * len(json.loads((TINY / "graphs.json").read_text())[1]["edges"]) + 5 + 5
    assert reached == list(range(end - window - 1 if window < 5 else 0, end))


def test_passes_before_the_window_save_nothing_for_backward(gpt2, expected):
    def saved(depth, window):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda nothing: nothing):
            Coconut(gpt2, LATENT, window)(**batch_of(expected, depth))
        return len(tensors)

    assert saved(5, 0) == saved(1, 0) < saved(5, 1) < saved(5, None)


def test_a_window_under_autocast_gives_the_fp32_gradient(gpt2, expected):
    model, batch = Coconut(gpt2, LATENT, 1), batch_of(expected, 5)
    exact = gradients(gpt2, model(**batch))
    with torch.autocast("cpu", torch.float16):
        loss = model(**batch)
    for name, grad in gradients(gpt2, loss).items():
        assert F.cosine_similarity(grad.flatten(), exact[name].flatten(), dim=0) > 0.99, name


def test_no_grad_is_respected(gpt2, expected):
    with torch.no_grad():
        assert not Coconut(gpt2, LATENT, 1)(**batch_of(expected, 5)).requires_grad


@pytest.mark.parametrize(
    "model_type, values",
    [
        ("llama", LLAMA),
        ("qwen3", LLAMA),
        ("mistral", LLAMA | {"sliding_window": 8}),
        ("granite", LLAMA | {"logits_scaling": 4.0, "embedding_multiplier": 2.0}),
        ("gpt_neox", {"intermediate_size": 32}),
    ],
)
def test_other_architectures_match_the_definition(expected, model_type, values):
    assert_matches_definition(build(model_type, **values), batch_of(expected, 5))


def test_labels_in_the_prompt_and_long_answers_count(gpt2, expected):
    batch = batch_of(expected, 5)
    tail = torch.tensor([[3, 4], [5, 6], [7, 38]])
    batch["input_ids"] = torch.cat([batch["input_ids"], tail], dim=1)
    batch["attention_mask"] = torch.cat([batch["attention_mask"], (tail != 38).long()], dim=1)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    batch["labels"] = torch.cat([batch["labels"], tail.where(tail != 38, -100)], dim=1)
    batch["labels"][0, 30] = 1
    assert_matches_definition(gpt2, batch)


def test_a_recurrent_model_is_refused():
    with pytest.raises(UserError, match="mamba does not have"):
        Coconut(build("mamba"), LATENT)


def test_bad_arguments_are_refused(gpt2):
    with pytest.raises(UserError, match="not GPT2Model"):
        Coconut(gpt2.transformer, LATENT)
    with pytest.raises(UserError, match="window is -1"):
        Coconut(gpt2, LATENT, -1)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_model_that_drops_its_cache_is_refused(gpt2, expected):
    gpt2.gradient_checkpointing_enable()
    with pytest.raises(UserError, match="gradient checkpointing"):
        Coconut(gpt2, LATENT).train()(**batch_of(expected, 1))


def test_bad_batches_are_refused(gpt2, expected):
    model, batch = Coconut(gpt2, LATENT), batch_of(expected, 5)
    with pytest.raises(UserError, match="label"):
        model(**batch | {"labels": torch.full_like(batch["labels"], -100)})
    batch["input_ids"][0, -2] = 0
    with pytest.raises(UserError, match="Pad the prompts on the left"):
        model(**batch)
