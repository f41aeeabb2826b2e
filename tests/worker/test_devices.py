"""What all devices share, and known answers on a real device where there is one."""

import threading
from types import SimpleNamespace

import pytest
import torch
from conftest import ONCE, custom
from fake_cuda import FakeCuda
from stepping import Timer

import mlbench
from mlbench.core.device_kinds import KINDS
from mlbench.core.errors import UserError
from mlbench.worker.devices import Device, describe_machine, device_class, open_device

GIB = 2**30


class Accelerator:
    """A queue and an allocator, behind the names that torch gives them."""

    def __init__(self):
        self.now = self.queued = self.live = self.peak = 0
        self.fraction = None
        self.sampled = threading.Event()

    def synchronize(self, device=None):
        self.now, self.queued = self.now + self.queued, 0

    def allocate(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def sample(self):
        live = self.live
        self.sampled.set()
        return live

    def reset(self, device=None):
        self.peak = self.live

    def install(self, monkeypatch, tracks_peak=True):
        def unsupported():
            raise RuntimeError("not supported on MPS")

        shared = {
            "synchronize": self.synchronize,
            "set_per_process_memory_fraction": lambda share, *_: setattr(self, "fraction", share),
        }
        peak = {"reset_peak_memory_stats": self.reset, "max_memory_allocated": lambda *_: self.peak}
        mps = {
            "current_allocated_memory": self.sample,
            "driver_allocated_memory": lambda: GIB,
        }
        mps |= {"recommended_max_memory": lambda: 8 * GIB}
        for module, functions in (
            (torch.mps, shared | mps),
            (torch.accelerator, peak if tracks_peak else {"reset_peak_memory_stats": unsupported}),
        ):
            for name, function in functions.items():
                monkeypatch.setattr(module, name, function)
        return self


def test_queued_work_is_waited_for(monkeypatch):
    fake = Accelerator().install(monkeypatch)
    monkeypatch.setattr("mlbench.worker.mps.time", SimpleNamespace(perf_counter=lambda: fake.now))

    def step():
        for name, seconds in (("forward", 1), ("backward", 2)):
            with mlbench.phase(name):
                fake.queued += seconds

    timed = Timer(step, open_device("mps", 0), clock=lambda: fake.now).time(3)
    assert (timed.step_ms, timed.phases_ms) == (3000, {"forward": 1000, "backward": 2000})


@pytest.mark.parametrize("tracks_peak", [True, False])
def test_the_peak_is_of_tensors_and_not_of_the_pool(monkeypatch, tracks_peak):
    fake = Accelerator().install(monkeypatch, tracks_peak)
    device = open_device("mps", 0)
    for size in (900, -800):  # an earlier, higher peak
        fake.allocate(size)
    with device.watch_memory() as usage:
        fake.allocate(64)
        for _ in range(0 if tracks_peak else 2):  # the first sample may have begun too early
            fake.sampled.clear()
            assert fake.sampled.wait(timeout=60)
        fake.allocate(-64)
    assert (usage.peak, usage.live, device.memory().reserved) == (164, 100, GIB)
    assert ("lower bound" in device.memory_method) != tracks_peak
    device.limit(2 * GIB)
    assert fake.fraction == 0.5  # with two heaps of 1 GiB, of 8 GiB


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_a_class_that_lacks_nothing(kind):
    assert issubclass(device_class(kind), Device) and not device_class(kind).__abstractmethods__


def test_an_unknown_kind_is_an_error_and_not_the_cpu():
    with pytest.raises(UserError, match="no kind of device named 'xpu'"):
        open_device("xpu", 0)


def test_the_machine_counts_every_kind(monkeypatch):
    FakeCuda(monkeypatch)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    machine = describe_machine()
    assert machine.device_counts == {"cuda": 1, "mps": 0, "cpu": 1}
    assert list(machine.versions) == ["python", "mlbench", "torch", "transformers", "cuda"]


def test_each_record_has_the_threads_that_its_worker_used(run):
    results = run(*custom("Spin"), "device.threads=1,2")
    assert [result.record.environment.threads for result in results] == [1, 2]
    assert [result.labels["threads"] for result in results] == [1, 2]


def test_fp32_turns_tf32_off_everywhere(run):
    fp32, bf16, tf32 = run(*custom("Linear"), "precision=fp32,bf16,tf32")
    assert fp32.record.environment.tf32 == {"matmul": False, "conv": False, "rnn": False}
    assert bf16.record.environment.tf32 == {"matmul": True, "conv": True, "rnn": True}
    assert tf32.values["status"] == "skipped"


REAL = [
    pytest.param(kind, marks=pytest.mark.skipif(not present, reason=f"no {kind} device"))
    for kind, present in (("cuda", torch.cuda.is_available()), ("mps", torch.mps.is_available()))
]


@pytest.mark.parametrize("kind", REAL)
def test_known_answers_on_a_real_device(run, kind):
    target = "workload._target_=mlbench.workloads.known.MatrixProduct"
    small, large = run("workload=custom", target, f"device={kind}", "+sweep.size=2048,4096")
    assert 192 <= large.values["peak_mib"] <= 192 + 64  # cuBLAS holds a workspace
    assert large.values["ratio"] > 3 and small.values["flops"] == 2 * 2048**3


@pytest.mark.parametrize("kind", REAL)
def test_training_in_every_precision_on_a_real_device(run, kind):
    grid = ["workload=lm_train", "model=minimind_tiny", "precision=fp32,fp16,bf16"]
    for result in run(*grid, f"device={kind}"):
        assert result.values["status"] == "ok" and result.values["drift_rel"] < 0.05


NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
TINY_LM = ["workload=lm_train", "model=minimind_tiny", "precision=fp32", *ONCE]


@NEEDS_CUDA
def test_the_cpu_can_be_measured_beside_a_real_device(run):
    results = run(*TINY_LM, "compile=false,true")
    assert [result.values["status"] for result in results] == ["ok", "ok"]


@pytest.mark.parametrize("kind", REAL)
def test_a_class_that_picks_a_real_device_is_not_timed_as_the_cpu(run, kind):
    [result] = run(*custom("PicksItsDevice"), f"+sweep.kind={kind}", *ONCE)
    assert f"used {kind.upper()} while the CPU was measured" in result.values["reason"]


@NEEDS_CUDA
def test_cuda_graphs_accumulate_and_save_no_memory_on_a_real_device(run):
    sizes = ["sweep.batch_size=64", "sweep.seq_len=128", "sweep.accumulate=2"]
    plain, graphed = run(*TINY_LM, *sizes, "device=cuda", "compile=true,reduce-overhead")
    assert graphed.values["loss"] == pytest.approx(plain.values["loss"], rel=1e-3)
    assert graphed.values["peak_mib"] > 0.9 * plain.values["peak_mib"]
