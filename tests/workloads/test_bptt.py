import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf
from places import FIXTURES, ROOT
from safetensors.torch import load_file
from transformers import GPT2LMHeadModel

from mlbench.core.errors import Skip, UserError
from mlbench.worker.drift import default_drift
from mlbench.worker.precision import Precision
from mlbench.workloads.bptt import BPTT

CONF = ROOT / "conf"
TINY = FIXTURES / "coconut_tiny"
FILE = str(TINY / "graphs.json")
CPU = torch.device("cpu")


def config(*overrides):
    with initialize_config_dir(str(CONF), version_base=None):
        return compose("config", ["workload=bptt", *overrides])


@pytest.fixture(scope="module")
def tiny():
    return OmegaConf.to_container(config("model=symbol_tiny").model)


def build(model, n_latent=5, window=None, batch_size=3, data=None, **precision):
    torch.manual_seed(0)
    base = instantiate(model) if model else GPT2LMHeadModel.from_pretrained(TINY / "model")
    return BPTT(base, CPU, Precision(CPU, **precision), n_latent, window, batch_size, data)


def test_the_default_model_is_the_published_one():
    with torch.device("meta"):
        model = instantiate(config().model)
    assert model.num_parameters() == 14_994_432 and model.config.n_head == 8


@pytest.mark.parametrize("window", [None, 2])
def test_every_step_leaves_the_reference_gradient(window):
    expected, prefix = load_file(TINY / "expected.safetensors"), f"d5_w{window or 'full'}"
    workload = build(None, window=window, data=FILE)
    assert workload.examine()["loss"] == pytest.approx(expected[f"{prefix}.loss"].item(), abs=1e-4)
    workload.step()
    workload.step()
    wanted = expected[f"{prefix}.grad.transformer.wpe.weight"]
    found = workload.model.base.transformer.wpe.weight.grad
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert workload.notes == ["graphs.json", "6 to 10 edges per graph"]
    assert workload.counts == {"samples": 3}


def test_the_cosine_is_that_of_the_whole_batchs_gradients_without_dropout(tiny):
    def gradient(window):
        workload = build(tiny, window=window, batch_size=6)  # two unequal slices
        workload.model.eval()
        workload.step()
        return torch.cat([p.grad.flatten() for p in workload.model.parameters()]).double()

    expected = F.cosine_similarity(gradient(1), gradient(None), dim=0).item()
    workload = build(tiny, window=1, batch_size=6)
    workload.step()  # its gradient must not count
    assert workload.examine()["grad_cosine"] == pytest.approx(expected, abs=1e-5)
    assert expected < 0.99 and workload.model.training
    assert build(tiny).examine()["grad_cosine"] == BPTT.column_styles["grad_cosine"].ideal == 1


@pytest.mark.parametrize(
    "precision",
    [
        {"autocast": "bf16"},
        {"autocast": "fp16"},
        {"weights": "bf16", "autocast": "bf16"},
        {"weights": "fp16", "autocast": "fp16"},
    ],
)
def test_half_precision_gives_nearly_the_same_figures(precision):
    workload = build(None, window=2, data=FILE, **precision)
    exact = build(None, window=2, data=FILE)
    assert workload.examine() == pytest.approx(exact.examine(), rel=0.05)
    assert 0 < default_drift(workload.output(), exact.output())["drift_rel"] < 0.05
    workload.step()
    assert all(parameter.grad is not None for parameter in workload.model.parameters())


def test_a_broken_model_gives_reasons_in_place_of_figures(tiny):
    workload = build(tiny, window=1)
    workload.model.base.transformer.ln_f.weight.data.fill_(torch.nan)
    found = workload.examine()
    assert found["loss"] is None and "not finite" in found["loss_reason"]
    assert found["grad_cosine"] is None and "not finite" in found["grad_cosine_reason"]


def test_a_zero_gradient_has_no_cosine(tiny):
    workload = build(tiny, window=1)
    for parameter in workload.model.parameters():
        parameter.data.zero_()
    found = workload.examine()
    assert found["loss"] == pytest.approx(math.log(50))
    assert found["grad_cosine"] is None and "zero" in found["grad_cosine_reason"]


def test_a_window_does_not_change_the_output(tiny):
    assert default_drift(build(tiny, window=1).output(), build(tiny).output())["drift_max"] == 0


def test_stars_follow_the_seed_alone_and_grow_the_vocabulary(tiny):
    workload, wider = build(tiny), build(tiny | {"n_embd": 64})
    assert torch.equal(workload.batch["input_ids"], wider.batch["input_ids"])
    assert workload.batch["input_ids"].unique(dim=0).shape == (3, 125 + 5 + 1)
    assert workload.notes[1:] == [
        "40 edges per graph",
        "vocabulary grown from 40 to 50 to fit the nodes",
    ]
    assert workload.model.base.lm_head.weight is workload.model.base.transformer.wte.weight


def test_a_users_config_file_and_graphs_without_hops(tmp_path):
    (path := tmp_path / "mine.json").write_text(
        json.dumps([{"edges": [[0, 1], [1, 2], [3, 4]], "root": 0, "target": 2, "neg_target": 4}])
    )
    model = OmegaConf.to_container(config("model=hf", f"model.name='{TINY}/model'").model)
    BPTT.preflight(model, 1, None, 1, str(path))
    workload = build(model, n_latent=1, batch_size=1, data=str(path))
    assert workload.batch["labels"][0, -1] == 2 and "no neighbor_k" in workload.notes[-1]


@pytest.mark.parametrize(("depth", "window"), [(0, 0), (0, 1), (5, 5), (5, 6)])
def test_a_window_that_covers_every_step_is_skipped(tiny, depth, window):
    with pytest.raises(Skip, match="same as full BPTT"):
        BPTT.preflight(tiny, depth, window, 4)


def test_bad_input_is_refused_before_the_model_is_built(tiny, tmp_path):
    BPTT.preflight(tiny, 899, 898, 4)
    with pytest.raises(UserError, match=r"1024 positions\. Use sweep\.n_latent=899 or less"):
        BPTT.preflight(tiny, 900, None, 4)
    with pytest.raises(UserError, match=r"too few graphs \(3\).*sweep\.batch_size=3"):
        BPTT.preflight(tiny, 5, None, 4, FILE)
    with pytest.raises(UserError, match="does not exist"):
        BPTT.preflight(tiny, 5, None, 4, str(tmp_path / "absent.json"))
    (cut := tmp_path / "cut.json").write_text(Path(FILE).read_text()[:-50])
    with pytest.raises(UserError, match="not valid JSON"):
        BPTT.preflight(tiny, 5, None, 1, str(cut))
    with pytest.raises(UserError, match="mamba does not have"):
        BPTT.preflight({"_target_": tiny["_target_"], "model_type": "mamba"}, 5, None, 4)
    with pytest.raises(UserError, match="needs a transformers model"):
        BPTT.preflight({"_target_": "mlbench.models.smolvla.SmolVLA"}, 5, None, 4)
