import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training_support import OPTIMIZERS, listening, optimizer, precision, stepped, weights_of

from mlbench.core.errors import Skip, UserError
from mlbench.worker.hooks import Hooks
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.workloads.training_step import TrainingStep, evaluating


def classifier(samples=7, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    batch = torch.randn(samples, 4).to(device), torch.randint(3, (samples,)).to(device)
    return model.to(device), batch


def make(rule=None, mode="fp32", change=lambda loss: loss, device="cpu", **options):
    model, batch = classifier(device=device)
    chosen = precision(mode, torch.device(device))
    chosen.cast(model)
    return TrainingStep(
        model,
        batch,
        lambda part: change(cross_entropy(model(part[0]), part[1])),
        precision=chosen,
        optimizer=rule or optimizer(),
        logits=lambda part: model(part[0]),
        **options,
    )


def plain_sgd(lr=1.0):
    return optimizer("sgd", lr=lr, momentum=0.0)


def first_update(workload):
    before = weights_of(workload.model)
    return before - weights_of(stepped(workload, 1).model)


def test_steps_are_those_of_a_textbook_loop():
    model, (inputs, labels) = classifier()
    adamw = torch.optim.AdamW(model.parameters(), lr=5e-4)
    losses = []
    for _ in range(5):
        adamw.zero_grad()
        losses.append(10 * cross_entropy(model(inputs), labels))
        losses[-1].backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        adamw.step()
    workload = stepped(make(change=lambda loss: 10 * loss), 5)
    assert torch.equal(weights_of(workload.model), weights_of(model))
    assert (workload.facts()["loss"], workload.facts()["loss_step"]) == (losses[2].item(), 3)
    assert workload.warnings() == []


def test_fp16_scales_the_loss_and_clips_the_unscaled_gradient():
    tiny = {"rule": plain_sgd(lr=1e8), "change": lambda loss: 1e-8 * loss}  # underflows unscaled
    exact, scaled = first_update(make(**tiny)), first_update(make(mode="fp16", **tiny))
    assert 0.1 < exact.norm() < 1
    torch.testing.assert_close(scaled, exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_gradient_norm_is_clipped_at_one(mode):
    update = first_update(make(plain_sgd(), mode, change=lambda loss: 1000 * loss))
    assert update.norm().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("accumulate", [2, 3, 7])
def test_accumulation_equals_the_full_batch_even_when_parts_are_uneven(accumulate):
    whole, parts = (make(plain_sgd(), accumulate=n) for n in (1, accumulate))
    torch.testing.assert_close(first_update(parts), first_update(whole), atol=1e-6, rtol=0)
    losses = [stepped(workload, 2).facts()["loss"] for workload in (whole, parts)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-6)


def test_accumulation_weighs_by_labels_and_passes_over_pure_padding():
    def padded(accumulate):
        model, (inputs, _) = classifier(6)
        return TrainingStep(
            model,
            (inputs, torch.tensor([-100, -100, -100, 1, 0, 2])),
            lambda part: cross_entropy(model(part[0]), part[1]),
            precision=precision(),
            optimizer=plain_sgd(),
            accumulate=accumulate,
            terms=lambda part: (part[1] >= 0).sum(),
        )

    torch.testing.assert_close(first_update(padded(3)), first_update(padded(1)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("accumulate", [0, 8, 1.5, True, "2"])
def test_impossible_accumulation_is_refused(accumulate):
    with pytest.raises(UserError, match="whole number from 1 to 7"):
        make(accumulate=accumulate)


def test_phases_repeat_for_each_micro_batch_and_the_update_comes_once():
    with listening() as seen:
        make(accumulate=2).step()
    assert [name for name, _ in seen] == ["forward", "backward"] * 2 + ["optimizer"]


def test_curvature_is_refreshed_on_the_first_step_and_every_kth_after():
    workload, refreshed = make(optimizer("sophia_g", hessian_every=3)), []
    for _ in range(7):
        with listening() as seen:
            workload.step()
        refreshed.append(seen[-1] == ("hessian", 3))
    assert refreshed == [True, False, False, True, False, False, True]


def test_its_bookkeeping_columns_are_not_shown():
    hooks = Hooks(stepped(make(), 3))
    hidden = {name for name, style in hooks.column_styles().items() if not style.shown}
    assert hidden == {"loss_step", "skipped_steps"} < hooks.facts().values.keys()


def test_it_declares_no_periodic_work_to_wait_for():
    assert Hooks(make()).periodic_phases() == {}


@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-6), ("fp16", 1e-2)])
def test_curvature_is_the_squared_gradient_on_labels_that_the_model_draws(mode, tolerance):
    workload = make(optimizer("sophia_g"), mode)
    torch.manual_seed(1)
    workload.step()
    assert all(param.grad is None for param in workload.model.parameters())

    model, (_, (inputs, true_labels)) = copy.deepcopy(workload.model), classifier()
    torch.manual_seed(1)
    drawn = torch.multinomial(model(inputs).softmax(-1), 1).flatten()
    assert not torch.equal(drawn, true_labels)
    cross_entropy(model(inputs), drawn).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    expected = torch.cat([0.01 * param.grad.flatten() ** 2 for param in model.parameters()])
    found = torch.cat([state["hessian"].flatten() for state in workload.optimizer.state.values()])
    assert (found - expected).norm() < tolerance * expected.norm()
    assert workload.optimizer.param_groups[0]["labels"] == 7


class GradientDropper(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad(set_to_none=True)


class Idler(torch.optim.SGD):
    def step(self):
        pass


def test_parameters_move_on_every_step_of_an_optimizer_that_drops_gradients():
    workload = make(OptimizerFactory({"_target_": f"{__name__}.GradientDropper", "lr": 0.1}))
    assert all(first_update(workload).norm() > 1e-3 for _ in range(6))
    assert workload.warnings() == []


def test_an_optimizer_that_does_nothing_is_flagged():
    (warning,) = stepped(make(OptimizerFactory({"_target_": f"{__name__}.Idler"})), 3).warnings()
    assert "No parameter moved in 3 steps" in warning


@pytest.mark.parametrize(
    ("name", "settings"), [("adamw", {"fused": True}), *((name, {}) for name in OPTIMIZERS)]
)
def test_updates_that_the_scaler_skips_are_counted_and_flagged(name, settings):
    workload = make(optimizer(name, **settings), "fp16")
    workload.scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)
    for overflows in (True, True, False, False, True, False):  # the scale also grows once
        with workload.model[0].weight.register_hook(
            lambda grad, overflows=overflows: grad + (math.inf if overflows else 0)
        ):
            assert bool(first_update(workload).any()) is not overflows
    assert workload.facts()["skipped_steps"] == 3
    (warning,) = workload.warnings()
    assert "skipped 3 of 6 updates" in warning
    assert weights_of(workload.model).isfinite().all()


def test_a_scale_that_overflows_throughout_gives_no_state_size():
    workload = stepped(make(mode="fp16", change=lambda loss: 1e6 * loss), 4)
    facts = workload.facts()
    assert (facts["skipped_steps"], facts["state_mib"], facts["state_multiple"]) == (4, None, None)
    assert "never updated" in facts["state_mib_reason"]
    assert "No parameter moved" in workload.warnings()[-1]


@pytest.mark.parametrize(("mode", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_covers_forward_and_loss_and_nothing_else(mode, dtype):
    workload, seen = make(optimizer("sophia_g"), mode), []

    def note(what):
        return lambda *_: seen.append((what, torch.is_autocast_enabled("cpu")))

    workload.model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    workload.model[0].weight.register_hook(note("backward"))
    with register_optimizer_step_pre_hook(note("update")):
        workload.step()
    assert seen == [dtype, ("backward", False), ("update", False), dtype, ("backward", False)]


def test_workloads_made_from_one_config_share_no_scaler_or_optimizer():
    mode, rule = precision("fp16"), optimizer()

    def twin(factor):
        model, batch = classifier()
        return TrainingStep(
            model,
            batch,
            lambda part: factor * cross_entropy(model(part[0]), part[1]),
            precision=mode,
            optimizer=rule,
        )

    alone = stepped(twin(1), 3)
    healthy, overflowing = twin(1), twin(1e9)
    for _ in range(3):
        overflowing.step()
        healthy.step()
    assert (healthy.scaler.get_scale(), overflowing.scaler.get_scale()) == (2**16, 2**13)
    assert torch.equal(weights_of(healthy.model), weights_of(alone.model))


@pytest.mark.parametrize("name", ["adamw", "sophia_g"])
def test_loss_that_is_not_finite_is_unknown_and_flagged(name):
    workload = stepped(make(optimizer(name, hessian_every=1) if name == "sophia_g" else None), 1)
    workload.model[0].weight.data.fill_(math.nan)
    facts = stepped(workload, 2).facts()
    assert (facts["loss"], facts["loss_reason"]) == (None, "the loss was nan")
    assert "The loss became nan" in workload.warnings()[0]


def test_loss_is_unknown_before_its_step():
    facts = stepped(make(), 2).facts()
    assert (facts["loss"], facts["loss_reason"]) == (None, "fewer than 3 steps ran")


def test_fp16_weights_are_skipped():
    with pytest.raises(Skip, match="Use precision=fp16"):
        make(mode="fp16_weights")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss: loss.repeat(2), r"not shape \(2,\)"),
        (torch.Tensor.item, "not float"),
        (torch.Tensor.detach, "Do not detach"),
    ],
)
def test_unusable_loss_is_explained(change, message):
    with pytest.raises(UserError, match=message):
        make(change=change).step()


def test_evaluating_gives_each_part_its_own_mode_back():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval())
    with evaluating(model):
        assert not model[0].training and not torch.is_grad_enabled()
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize("name", ["adamw", "lion", "muon", "sophia_g", "sgd"])
def test_step_on_a_device_without_values_never_waits_and_leaves_nothing_on_the_cpu(name):
    """`meta` stands in for a GPU: reading a value or mixing in a CPU tensor raises."""
    workload = stepped(make(optimizer(name), device="meta", accumulate=2), 3)
    state = [t for values in workload.optimizer.state.values() for t in values.values()]
    assert {t.device.type for t in state if torch.is_tensor(t) and t.ndim} == {"meta"}


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_fp16_asks_for_the_scaler_and_autocast_of_its_own_device(monkeypatch, device):
    asked, scaler, autocast = [], torch.amp.GradScaler, torch.autocast

    def on_cpu(real):
        def fake(kind, *args, **keywords):
            asked.append((real, kind))
            return real("cpu", *args, **keywords)

        return fake

    monkeypatch.setattr(torch.amp, "GradScaler", on_cpu(scaler))
    monkeypatch.setattr(torch, "autocast", on_cpu(autocast))
    model, batch = classifier()
    workload = TrainingStep(
        model,
        batch,
        lambda part: cross_entropy(model(part[0]), part[1]),
        precision=precision("fp16", torch.device(device)),
        optimizer=optimizer(),
    )
    assert first_update(workload).any()
    assert asked == [(scaler, device), (autocast, device)]
    assert workload.scaler.get_scale() == 2**16
