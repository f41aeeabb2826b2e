"""A worker's predictions, against arithmetic, measurements and published figures."""

import inspect
import json

import predicted_subjects
import pytest

from mlbench.core import protocol
from mlbench.launch.launcher import Launch
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request

MIB = 2**20
CUBLAS = 2 * 8_519_680


def subject(name):
    return f"workload=custom workload._target_=predicted_subjects.{name}"


@pytest.fixture
def config_of(tmp_path):
    def config_of(words):
        grid = Grid(Request(words.split(), output=tmp_path))
        return grid.compose(grid.cells[0])[0]

    return config_of


@pytest.fixture
def predict(server, config_of, tmp_path):
    def predict(words):
        with server.start(Launch(None, {})) as worker:
            prediction = worker.ask(protocol.Predict(config_of(words), None, str(tmp_path)))
        assert sum(prediction.parts.values()) == prediction.peak_bytes
        return prediction

    return predict


@pytest.mark.parametrize(
    "words",
    [
        "workload=bptt model=symbol_tiny sweep.batch_size=2 sweep.n_latent=2 precision=bf16",
        "workload=lm_train model=minimind_tiny sweep.seq_len=32 sweep.checkpointing=true "
        "sweep.accumulate=2 precision=fp16",
        "workload=optimizers model=decoder_tiny sweep.batch_size=2 sweep.seq_len=16 "
        "optimizer=adafactor",
        subject("Convolutions"),
    ],
)
def test_the_cpu_is_predicted_as_it_is_measured(words, predict, server, config_of, tmp_path):
    server.preload(Launch(None, {}), ["mlbench.workloads.causal_lm"])
    words += " device=cpu"
    with server.start(Launch(None, {})) as worker:
        worker.ask(protocol.Configure(config_of(words), None, str(tmp_path)))
        probe = worker.ask(protocol.RunProbe(0))
        flops = worker.ask(protocol.CountFlops(1))
    prediction = predict(words)
    assert prediction.peak_bytes == pytest.approx(probe.peak_bytes, rel=0.03)
    assert (prediction.parameters, prediction.flops) == (probe.parameters, flops)


def test_a_published_gpu_figure_is_met(predict):
    prediction = predict("workload=custom workload._target_=published_steps.WrittenOut device=cuda")
    assert prediction.peak_bytes == pytest.approx(21.898 * 2**30, rel=0.01)


@pytest.mark.parametrize(("fused", "copies"), [("null", 1), ("true", 0)])
def test_foreach_costs_a_copy_of_the_weights_on_cuda(predict, fused, copies):
    size = 4 * 4096**2
    words = f"{subject('Classifier')} +sweep.width=4096 device=cuda optimizer.fused={fused}"
    parts = {name: round(n / size, 1) for name, n in predict(words).parts.items()}
    other = round(copies + CUBLAS / size, 1)
    assert parts == {
        "weights": 1,
        "gradients": 1,
        "optimizer_state": 2,
        "activations": 0,
        "other": other,
    }


@pytest.mark.parametrize("how", ["to", "cuda", "text", "module", "numpy", "context"])
def test_only_what_is_on_the_gpu_counts(predict, how):
    assert predict(f"{subject('Placed')} +sweep.how={how} device=cuda").peak_bytes == 8 * MIB


def test_a_periodic_phase_is_waited_for(predict):
    assert predict(f"{subject('Periodic')} device=cpu").peak_bytes == 5 * MIB


def test_a_checkpoint_is_not_read(predict, tmp_path):
    sizes = {"n_layer": 1, "n_embd": 1024, "n_head": 8, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    prediction = predict(f"{subject('Pretrained')} +sweep.folder={tmp_path} device=cuda")
    assert prediction.parts["weights"] == pytest.approx(2 * prediction.parameters.params, rel=0.02)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("item", "real values"),
        ("mask", "real values"),
        ("collect", "real values"),
        ("compile", "compiles"),
        ("mixed", "on the CPU and on the GPU"),
        ("stream", "a part of CUDA"),
    ],
)
def test_a_refusal_names_the_line(predict, how, cause):
    line = inspect.getsourcelines(getattr(predicted_subjects.Refused, how))[1] + 1
    with pytest.raises(protocol.Failure, match=cause) as caught:
        predict(f"{subject('Refused')} +sweep.how={how} device=cuda")
    assert caught.value.status == "skipped"
    assert caught.value.reason.startswith(f"predicted_subjects.py, line {line} ")


def test_a_step_that_leaves_the_gpu_idle_is_skipped(predict):
    with pytest.raises(protocol.Failure, match="nothing on the GPU") as caught:
        predict(f"{subject('Placed')} +sweep.how=host device=cuda")
    assert caught.value.status == "skipped"
