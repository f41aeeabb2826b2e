import contextlib
import sys
import types

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf
from places import ROOT

from mlbench.core import phases
from mlbench.core.errors import UserError
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.plan.validate import validated
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision
from mlbench.workloads.vla_train import VLATrain

CPU = torch.device("cpu")


def composed(*overrides):
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        return compose("config", list(overrides), return_hydra_config=True)


@pytest.fixture(scope="module")
def tiny():
    return composed("workload=vla_train", "model=tinyvla_tiny", "model.image_size=64")


@pytest.fixture
def make(tiny):
    def make(lr=1e-4, weights="fp32", autocast=None, compile=False, **sweep):
        torch.manual_seed(0)
        return VLATrain(
            instantiate(tiny.model),
            CPU,
            Precision(CPU, weights, autocast),
            OptimizerFactory(OmegaConf.to_container(tiny.optimizer) | {"lr": lr}),
            compile,
            budget=tiny.workload.budget,
            **{**tiny.sweep, "batch_size": 2, **sweep},
        )

    return make


def stepped(workload, steps):
    for _ in range(steps):
        workload.step()
    return workload


def test_experiment_and_optimizer_are_the_documented_ones(make):
    config = composed("experiment=vla_train")
    assert config.model.name == "builtin-0.8b"
    assert config.baseline == {"dedup": False}
    assert config.hydra.sweeper.params["sweep.batch_size"] == "48,96,144,192"
    assert config.rules.hours == {"hours_per_million": 10**6, "hours_for_budget": 60_000 * 144}
    assert config.optimizer.lr == 1e-4
    (group,) = make().optimizer.param_groups
    assert (group["betas"], group["weight_decay"], group["fused"]) == ((0.9, 0.95), 1e-10, True)
    assert all(weight.requires_grad for weight in group["params"])


@pytest.mark.parametrize(("dedup", "passes"), [(True, 2), (False, 3)])
def test_tower_passes_are_the_vision_phase(make, monkeypatch, dedup, passes):
    workload, inside, calls = make(dedup=dedup), [], []

    @contextlib.contextmanager
    def listener(name, every):
        inside.append(name)
        yield
        inside.pop()

    monkeypatch.setattr(phases, "listener", listener)
    for part in ("tower", "language_model", "expert"):
        module = getattr(workload.model, part)
        module.register_forward_hook(lambda *_, part=part: calls.append((part, inside[-1])))
    workload.step()
    rest = [("language_model", "forward"), ("expert", "forward")]
    assert calls == [("tower", "vision")] * passes + rest


def test_dedup_changes_neither_the_conditioning_nor_the_gradient(make):
    reused, again = (make(dedup=dedup, freeze_vision=False) for dedup in (True, False))
    assert reused.output().shape == (2, 8 + 2 * 4 + 2, 32)
    assert torch.equal(reused.output(), again.output())
    gradients = []
    for workload in (reused, again):
        torch.manual_seed(1)
        gradients.append(stepped(workload, 2).model.tower.stock.pos_embed.weight.grad)
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize("freeze_lm", [False, True])
@pytest.mark.parametrize("freeze_vision", [False, True])
def test_second_step_reaches_every_weight_that_is_not_frozen(make, freeze_lm, freeze_vision):
    workload = make(freeze_lm=freeze_lm, freeze_vision=freeze_vision)
    frozen = ("language_model." + ("" if freeze_lm else "embed_tokens"),)
    frozen += ("tower.",) * freeze_vision
    weights = dict(workload.model.named_parameters())

    def reached():
        return {name for name, p in weights.items() if p.grad is not None and p.grad.any()}

    workload.step()
    assert reached() == {"expert.action_out.weight", "expert.action_out.bias"}
    workload.step()
    assert reached() == {name for name in weights if not name.startswith(frozen)}
    assert all(p.grad is None for name, p in weights.items() if name.startswith(frozen))


@pytest.mark.parametrize(
    ("freeze_lm", "freeze_vision", "keepers"),
    [
        (True, True, set()),
        (False, True, {"language_model"}),
        (True, False, {"tower", "language_model"}),  # the tower's gradient passes through
    ],
)
def test_frozen_parts_keep_no_activations(make, freeze_lm, freeze_vision, keepers):
    workload = make(freeze_lm=freeze_lm, freeze_vision=freeze_vision)
    running, found = [None], set()
    for part in ("tower", "language_model"):
        module = getattr(workload.model, part)
        module.register_forward_pre_hook(lambda *_, part=part: running.append(part))
        module.register_forward_hook(lambda *_: running.append(None))
    with torch.autograd.graph.saved_tensors_hooks(lambda _: found.add(running[-1]), lambda x: x):
        workload.loss(workload.batch)
    assert found == {None, *keepers}


def test_tiny_model_overfits_one_batch(make):
    workload = make(lr=1e-2, batch_size=1)

    def loss_on_one_draw():
        torch.manual_seed(1)
        workload.step()
        return workload.loss(workload.batch).item()

    losses = [loss_on_one_draw() for _ in range(60)]
    assert losses[0] == pytest.approx(2, abs=0.4)
    assert losses[-1] < 0.1


def test_gradients_are_not_clipped(make):
    workload = make()
    workload.batch["actions"] *= 100
    gradient = stepped(workload, 1).model.expert.action_out.weight.grad
    assert gradient.norm() > 2


def test_the_batch_has_two_images_48_tokens_and_every_embodiment(make):
    batch = make(batch_size=200).batch
    assert batch["images"].shape == (200, 2, 3, 64, 64)
    assert batch["images"].min() >= 0 and batch["images"].max() < 1
    assert batch["instruction"].shape == (200, 48)
    assert batch["embodiment"].unique().tolist() == list(range(16))
    for name in ("state", "actions"):
        assert torch.std_mean(batch[name]) == pytest.approx((1, 0), abs=0.1)


def test_every_step_draws_new_noise_and_times(make):
    workload = stepped(make(), 1)
    before = {key: tensor.clone() for key, tensor in workload.batch.items()}
    after = stepped(workload, 1).batch
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"noise", "t"}
    assert after["noise"].std().item() == pytest.approx(1, abs=0.1)
    assert ((after["t"] >= 0.001) & (after["t"] < 1)).all()


def test_uneven_accumulation_trains_like_the_whole_batch(make):
    whole, split = (stepped(make(batch_size=3, accumulate=n), 3) for n in (1, 2))
    assert split.counts == {"samples": 3}
    assert split.facts()["loss"] == pytest.approx(whole.facts()["loss"], rel=1e-5)
    a, b = (workload.model.readout_proj.weight.grad for workload in (whole, split))
    assert (a - b).norm() < 1e-3 * a.norm()


@pytest.mark.parametrize(
    ("weights", "autocast"), [("fp32", "bf16"), ("bf16", "bf16"), ("fp32", "fp16")]
)
def test_lower_precisions_drift_a_little_and_train(make, weights, autocast):
    exact, workload = make().output(), make(weights=weights, autocast=autocast)
    assert 0 < (workload.output() - exact).norm() / exact.norm() < 0.02
    assert stepped(workload, 3).facts()["loss"] == pytest.approx(2, abs=0.4)
    assert workload.warnings() == []


def test_only_the_expert_is_compiled_with_static_shapes(make, monkeypatch):
    ran = []

    def compile(module, **settings):
        return lambda *inputs: ran.append((module, settings)) or module(*inputs)

    monkeypatch.setattr(torch, "compile", compile)
    workload = stepped(make(compile=True), 1)
    assert ran == [(workload.model.expert, {"mode": None, "dynamic": False})]


def test_facts_say_which_kernels_were_imported(make, monkeypatch):
    workload = make()
    monkeypatch.setitem(sys.modules, "causal_conv1d", types.ModuleType("causal_conv1d"))
    monkeypatch.delitem(sys.modules, "fla.ops.gated_delta_rule", raising=False)
    facts = workload.facts()
    assert (facts["causal_conv1d"], facts["flash_linear_attention"]) == (True, False)


def test_check_refuses_before_any_model_is_built(tiny):
    model = OmegaConf.to_container(tiny.model)
    assert VLATrain.preflight(model, batch_size=2, accumulate=2) is None
    with pytest.raises(UserError, match="accumulate=3"):
        VLATrain.preflight(model, batch_size=2, accumulate=3)
    with pytest.raises(UserError, match=r"model\.text_layers=4"):
        VLATrain.preflight(model | {"text_layers": 9}, batch_size=2, accumulate=1)
    with pytest.raises(UserError, match="model=tinyvla"):
        VLATrain.preflight({"_target_": "mlbench.models.hf.causal_lm"}, batch_size=2, accumulate=1)


@pytest.mark.parametrize(("sweep", "length"), [({}, 48), ({"instruction_tokens": 5}, 5)])
def test_the_language_model_reads_an_instruction_of_the_length_asked_for(make, sweep, length):
    workload, lengths = make(**sweep), []
    workload.model.language_model.register_forward_pre_hook(
        lambda _, __, given: lengths.append(given["inputs_embeds"].shape[1]), with_kwargs=True
    )
    workload.step()
    markers, image, readouts = 2, 4, 8
    assert lengths == [markers + image + length + readouts]


def test_the_heading_gives_the_budget(make):
    assert "the budget is 8,640,000 samples (workload.budget)" in make().notes


def test_the_instructions_length_is_a_key_that_can_be_swept_and_is_checked():
    def lengths(values):
        grid = Grid(Request(["workload=vla_train", f"workload.instruction_tokens={values}"]))
        configs = [validated(grid.compose(cell)[0]) for cell in grid.cells]
        return [config["workload"]["instruction_tokens"] for config in configs]

    assert lengths("5,48") == [5, 48]
    with pytest.raises(UserError, match="instruction_tokens is 0"):
        lengths("0")
