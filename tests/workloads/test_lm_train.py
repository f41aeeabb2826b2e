import pytest
import torch
from torch import nn
from training_support import (
    CPU,
    OPTIMIZERS,
    built,
    composed,
    optimizer,
    precision,
    preflighted,
    stepped,
    weights_of,
)

from mlbench.core.errors import Skip, UserError
from mlbench.worker.drift import default_drift
from mlbench.workloads.lm_train import LMTrain

TINY = ("workload=lm_train", "model=minimind_tiny", "sweep.batch_size=3", "sweep.seq_len=8")
DROPOUT = ("model=decoder_tiny", "model.resid_pdrop=0.5")
GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not there, reason=f"no {name} device"))
    for name, there in (
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    )
]


def gradient(*overrides):
    model = stepped(built(*TINY, *overrides), 1).model
    return torch.cat([param.grad.flatten() for param in model.parameters()])


def test_loss_is_the_models_own_on_tokens_as_their_labels():
    workload = stepped(built(*TINY), 2)
    (tokens,) = workload._micro_batches
    expected = workload.model(tokens, labels=tokens).loss.item()
    assert stepped(workload, 3).facts()["loss"] == pytest.approx(expected, abs=1e-6)
    assert tokens.shape == (3, 8)
    assert workload.counts == {"tokens": 24, "samples": 3}


@pytest.mark.parametrize(
    "lever", ["sweep.accumulate=2", "sweep.checkpointing=true", "sweep.attention=eager"]
)
def test_levers_leave_the_gradient_as_it_is(lever):
    torch.testing.assert_close(gradient(lever), gradient(), atol=1e-6, rtol=0)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(("checkpointing", "passes"), [("false", 1), ("true", 2)])
def test_checkpointing_recomputes_each_layer(checkpointing, passes):
    workload, calls = built(*TINY, f"sweep.checkpointing={checkpointing}"), []
    for layer in workload.model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: calls.append(module.layer_idx))
    workload.step()
    assert sorted(calls) == [0] * passes + [1] * passes


@pytest.mark.parametrize(("asked", "used"), [("null", "sdpa"), ("eager", "eager")])
def test_attention_that_is_reported_is_the_one_that_ran(asked, used):
    workload = built(*TINY, f"sweep.attention={asked}")
    with torch.autograd.profiler.profile() as profile:
        workload.step()
    fused = any("scaled_dot_product" in event.name for event in profile.function_events)
    assert (workload.facts()["attention_used"], fused) == (used, used == "sdpa")


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("sweep.attention=flash_attention_2", "CUDA only"),
        ("sweep.attention=flex_attention", "CUDA only"),
        ("sweep.accumulate=4", "3 does not split into 4"),
        ("precision=fp16_weights", "Use precision=fp16"),
    ],
)
def test_points_that_make_no_sense_are_skipped(override, reason):
    with pytest.raises(Skip, match=reason):
        built(*TINY, override)


# transformers' Qwen3 breaks the graph at a checkpoint, so that case uses its GPT-2.
@pytest.mark.parametrize("setup", [TINY, (*TINY, "model=decoder_tiny", "sweep.checkpointing=true")])
def test_compile_takes_the_model_and_loss_as_one_graph_and_never_recompiles(monkeypatch, setup):
    graphs, modes, real = [], set(), torch.compile

    def compile_without_kernels(function, mode, **options):
        modes.add(mode)
        return real(function, backend=lambda graph, _: graphs.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", compile_without_kernels)
    workload = stepped(built(*setup, "compile=reduce-overhead"), 3)
    torch.compiler.reset()
    assert (len(graphs), modes) == (1, {"reduce-overhead"})
    assert workload.facts()["loss"] == pytest.approx(stepped(built(*setup), 3).facts()["loss"])


def test_drift_follows_the_bits_of_each_precision():
    reference = built(*TINY).output()
    fp16, bf16 = (
        default_drift(built(*TINY, f"precision={name}").output(), reference)["drift_rel"]
        for name in ("fp16", "bf16")
    )
    assert 2**-13 < fp16 < 2**-9 < bf16 < 2**-6  # 11 and 8 significant bits


def test_output_is_the_end_of_the_first_sequence_however_the_batch_is_split():
    whole = built(*TINY, "sweep.seq_len=70")
    expected = whole.model(whole._micro_batches[0]).logits[0, 6:].detach()
    torch.testing.assert_close(whole.output(), expected)
    parts = built(*TINY, "sweep.seq_len=70", "sweep.accumulate=3")
    torch.testing.assert_close(parts.output(), expected)


def test_points_start_equal_whichever_is_built_or_trained_first():
    def drift_in_order(*names):
        outputs, starts = {}, []
        for name in names:
            workload = built(*TINY, *DROPOUT, f"precision={name}")
            starts.append((weights_of(workload.model), workload._micro_batches[0]))
            outputs[name] = workload.output()
            stepped(workload, 1)
        assert all(map(torch.equal, *starts))
        return default_drift(outputs["bf16"], outputs["fp32"])

    assert drift_in_order("fp32", "bf16") == drift_in_order("bf16", "fp32")


def test_a_config_against_itself_drifts_by_zero_despite_dropout():
    one, other = built(*TINY, *DROPOUT), built(*TINY, *DROPOUT)
    assert default_drift(one.output(), other.output()) == {"drift_max": 0, "drift_rel": 0}
    assert all(module.training for module in one.model.modules())
    assert default_drift(built(*TINY, *DROPOUT, "seed=1").output(), one.output())["drift_rel"] > 0.5


@pytest.fixture
def tf32_off():
    """As a worker has it under fp32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = composed(*TINY).precision.tf32
    yield
    matmul.allow_tf32, cudnn.allow_tf32 = before


@pytest.mark.parametrize("name", ["adamw", "muon", "sophia_g"])
def test_the_step_leaves_tf32_off_and_stays_in_fp32(tf32_off, name):
    backends, seen = torch.backends, set()

    def note(module, inputs, output):
        settings = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        seen.add((output.dtype, *(setting.fp32_precision == "tf32" for setting in settings)))

    workload = built(*TINY, f"optimizer={name}")
    workload.model.lm_head.register_forward_hook(note)
    stepped(workload, 2).output()
    assert seen == {(torch.float32, False, False, False)}


def test_sequence_may_fill_the_positions_and_the_advice_for_a_longer_one_works():
    decoder = (*TINY, "model=decoder_tiny", "sweep.batch_size=1")
    preflighted(*decoder, "sweep.seq_len=512")
    with pytest.raises(UserError, match="513 is longer than the model's 512 positions") as refusal:
        preflighted(*decoder, "sweep.seq_len=513")
    advice = str(refusal.value).split()[-1].rstrip(".")
    assert stepped(built(*decoder, "sweep.seq_len=513", advice), 1).warnings() == []


def test_other_kinds_of_model_are_refused():
    with pytest.raises(UserError, match="needs a causal language model"):
        preflighted(*TINY, "model=tinyvla_tiny")
    with pytest.raises(UserError, match=r"mlbench\.training"):
        LMTrain(nn.Linear(2, 2), CPU, precision(), optimizer(), False, 2, 8)


def test_experiment_is_three_precisions_at_full_size_against_fp32():
    config = composed("experiment=lm_train")
    assert config.baseline == {"precision": "fp32"}
    assert config.hydra.sweeper.params.precision == "fp32,fp16,bf16"
    assert (config.sweep.batch_size, config.sweep.seq_len, config.optimizer.lr) == (8, 340, 5e-4)
    preflighted("workload=lm_train")
    preflighted("workload=lm_train", *config.rules.cpu)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("mode", ["fp32", "fp16", "bf16"])
def test_a_real_gpu_trains_as_the_cpu_does(device, mode):
    reference = built(*TINY)
    workload = built(*TINY, f"precision={mode}", device=torch.device(device))
    assert default_drift(workload.output(), reference.output())["drift_rel"] < 2**-6
    assert workload.scaler.is_enabled() == (mode == "fp16")
    expected = stepped(reference, 3).facts()["loss"]
    assert stepped(workload, 3).facts()["loss"] == pytest.approx(expected, abs=0.01)
    assert workload.warnings() == []


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_real_gpu_counts_an_overflow_and_then_updates(device, name):
    workload = built(*TINY, "precision=fp16", f"optimizer={name}", device=torch.device(device))
    start = weights_of(workload.model)
    with workload.model.lm_head.weight.register_hook(lambda grad: grad + torch.inf):
        assert torch.equal(weights_of(stepped(workload, 1).model), start)
    assert stepped(workload, 2).facts()["skipped_steps"] == 1
    assert 0 < (weights_of(workload.model) - start).norm() < torch.inf
