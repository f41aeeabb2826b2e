import copy

import pytest
import torch
from torch import nn
from training_support import (
    CONF,
    OPTIMIZERS,
    built,
    composed,
    listening,
    optimizer,
    preflighted,
    stepped,
    weights_of,
)

from mlbench.core.errors import Skip, UserError
from mlbench.optim.muon import MuonWithAdamW
from mlbench.optim.sophia import SophiaG
from mlbench.worker.optimizer import OptimizerFactory

TINY = ("workload=optimizers", "model=decoder_tiny", "sweep.batch_size=2", "sweep.seq_len=8")


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("foreach", [False, True])
def test_sophia_matches_steps_worked_out_from_its_definition(foreach):
    theta = nn.Parameter(vector(1, -2, 3, 4))
    sophia = SophiaG([theta], 0.1, (0.5, 0.75), rho=0.5, weight_decay=1.0, foreach=foreach)

    def step(*gradient):
        theta.grad = vector(*gradient)
        sophia.step()
        return theta.tolist()

    def refresh(*gradient):
        theta.grad = vector(*gradient)
        sophia.update_hessian(labels=4)

    # m = (1, -2, 0.5, 0) and h = 0, so θ ← 0.9 θ − 0.1 sign(m).
    assert step(2, -4, 1, 0) == pytest.approx([0.8, -1.7, 2.6, 3.6], abs=1e-12)
    refresh(2, 1, -4, 0)  # h = (1, 0.25, 4, 0), and rho B h = (2, 0.5, 8, 0)
    # m = (1, -1, -2, 0), and the ratio is (0.5, -2 clipped to -1, -0.25, 0).
    assert step(1, 0, -4.5, 0) == pytest.approx([0.67, -1.43, 2.365, 3.24], abs=1e-12)
    refresh(1, 1, 2, 2)  # h = (1, 0.4375, 4, 1), and rho B h = (2, 0.875, 8, 2)
    # m = (0.5, 0.4375, -1, 3), and the ratio is (0.25, 0.5, -0.125, 1.5 clipped to 1).
    assert step(0, 1.875, 0, 6) == pytest.approx([0.578, -1.337, 2.141, 2.816], abs=1e-12)


def test_sophia_says_when_its_curvature_was_never_refreshed():
    factory, model = optimizer("sophia_g"), nn.Linear(2, 2)
    sophia = factory(model)
    model(torch.ones(2)).sum().backward()
    sophia.step()
    assert "never refreshed" in factory.warnings()[0]
    sophia.update_hessian(1)
    assert factory.warnings() == []


def test_muon_equals_torchs_on_hidden_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 5))
    twin = copy.deepcopy(model)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    ours = MuonWithAdamW(model, **settings)
    theirs = [
        torch.optim.Muon([twin[1].weight], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([p for p in twin.parameters() if p is not twin[1].weight], **settings),
    ]
    for _ in range(3):
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for rule in (ours, *theirs):
            rule.step()
    assert torch.equal(weights_of(model), weights_of(twin))


def test_muon_without_a_hidden_matrix_is_skipped():
    with pytest.raises(Skip, match="trains none"):
        optimizer("muon")(nn.Linear(2, 2))


@pytest.mark.parametrize("name", sorted(path.stem for path in CONF.glob("optimizer/*.yaml")))
def test_every_optimizer_lowers_the_loss_on_a_fixed_batch(name):
    workload = built(*TINY, f"optimizer={name}")
    (tokens,) = workload._micro_batches

    def loss():
        return workload.model(tokens, labels=tokens).loss.item()

    before = loss()
    stepped(workload, 12)
    assert loss() < before - 0.1
    assert workload.warnings() == []
    assert composed(f"optimizer={name}").optimizer.category


# decoder_tiny: embeddings of 256 and 512 rows by 32; in each of 2 layers, matrices of 32 × 96,
# 32 × 32, 32 × 128 and 128 × 32, and 416 numbers in biases and norms; a last norm of 64.
HIDDEN, VECTORS = 2 * 12 * 32**2, 2 * 416 + 64
ALL = HIDDEN + VECTORS + (256 + 512) * 32
ROWS_AND_COLUMNS = 2 * (128 + 64 + 160 + 160) + 288 + 544


@pytest.mark.parametrize(
    ("name", "numbers", "counters"),
    [
        ("adamw", 2 * ALL, 28),
        ("nadamw", 2 * ALL, 2 * 28),
        ("lion", ALL, 0),
        ("muon", 2 * ALL - HIDDEN, 20),
        ("sophia_g", 2 * ALL, 0),
        ("adafactor", ROWS_AND_COLUMNS + VECTORS, 28),
        ("sgd", ALL, 0),
    ],
)
def test_state_is_counted_from_the_real_tensors(name, numbers, counters):
    facts = stepped(built(*TINY, f"optimizer={name}"), 1).facts()
    assert facts["state_mib"] * 2**20 == 4 * (numbers + counters)
    assert facts["state_multiple"] == pytest.approx((numbers + counters) / ALL, rel=5e-3)
    if numbers % ALL == 0:
        assert facts["state_multiple"] == numbers // ALL


def test_state_multiple_is_against_fp32_parameters():
    assert stepped(built(*TINY, "precision=bf16_weights"), 1).facts()["state_multiple"] == 1


def test_all_share_weights_and_batch_and_only_sophia_has_a_hessian_phase():
    first = built(*TINY)
    for name in OPTIMIZERS:
        workload = built(*TINY, f"optimizer={name}")
        assert torch.equal(weights_of(workload.model), weights_of(first.model))
        assert torch.equal(workload._micro_batches[0], first._micro_batches[0])
        with listening() as seen:
            workload.step()
        shared = [("forward", 1), ("backward", 1), ("optimizer", 1)]
        assert seen == shared + [("hessian", 10)] * (name == "sophia_g")


def test_sophia_counts_every_token_of_every_micro_batch():
    workload = stepped(built(*TINY, "optimizer=sophia_g", "sweep.accumulate=2"), 1)
    assert workload.optimizer.param_groups[0]["labels"] == 2 * 8


def test_settings_reach_the_optimizer():
    (group,) = built(
        *TINY, "optimizer.fused=true", "+optimizer.amsgrad=true"
    ).optimizer.param_groups
    assert (group["fused"], group["amsgrad"], group["lr"]) == (True, True, 5e-4)


def test_a_users_optimizer_needs_only_a_config():
    factory = OptimizerFactory({"_target_": "torch.optim.RMSprop", "category": "mine", "lr": 0.5})
    factory.validate()
    made = factory(nn.Linear(2, 2))
    assert (type(made), made.defaults["lr"]) == (torch.optim.RMSprop, 0.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=nadamw +optimizer.fused=true", "NAdam has no setting 'fused'.*one of: lr"),
        ("optimizer=lion +optimizer.fused=true", "Lion has no setting 'fused'"),  # takes **kwargs
        ("+optimizer.hessian_every=5", "AdamW has no setting 'hessian_every'"),
        ("optimizer.fused=no", "Give true or false"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("optimizer.fused=true optimizer.foreach=true", "rejects its settings.*fused"),
        ("optimizer=sophia_g optimizer.hessian_every=0", "whole number from 1"),
        ("optimizer=muon optimizer.ns_steps=2.5", "whole number from 1 to 99"),
        ("optimizer._target_=torch.optim.Adamm", "Cannot import the optimizer"),
    ],
)
def test_bad_setting_is_refused_before_anything_is_built(overrides, message):
    with pytest.raises(UserError, match=message):
        preflighted(*TINY, *overrides.split())


class Forwarding(torch.optim.SGD):
    def __init__(self, params, **keywords):
        self.boost = keywords.pop("boost", 1)
        super().__init__(params, **{key: keywords[key] for key in keywords if key != "bost"})


@pytest.mark.parametrize(
    ("target", "settings", "typo"),
    [
        (f"{__name__}.Forwarding", {"momentum": 0.9, "boost": 2}, "bost"),
        ("pytorch_optimizer.Lion", {"cautious": True}, "cautius"),  # read by the step
        ("pytorch_optimizer.Lion", {"adanorm": False, "adanorm_r": 0.9}, "adanorm_rr"),
        ("pytorch_optimizer.AdaShift", {"cautious": True}, "cautius"),  # read from step 10
        ("pytorch_optimizer.AdaHessian", {"adam_debias": True}, "debias"),
    ],
)
def test_an_unnamed_setting_is_accepted_only_if_the_optimizer_uses_it(target, settings, typo):
    OptimizerFactory({"_target_": target, **settings}).validate()
    with pytest.raises(UserError, match=f"no setting '{typo}'"):
        OptimizerFactory({"_target_": target, **settings, typo: True}).validate()


def test_experiment_is_five_rules_at_full_size_against_adamw():
    config = composed("experiment=optimizers")
    assert config.baseline == {"optimizer": "adamw"}
    assert config.hydra.sweeper.params.optimizer == "adamw,nadamw,lion,muon,sophia_g"
    assert (config.sweep.batch_size, config.sweep.seq_len) == (24, 512)
    preflighted("workload=optimizers")
    preflighted("workload=optimizers", *config.rules.cpu)
