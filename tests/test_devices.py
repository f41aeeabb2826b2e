"""CUDA, MPS and NVML against fakes, and against the real device where there is one."""

import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from conftest import custom

import mlbench
from mlbench.device import open_device
from mlbench.engine import capacity, host
from mlbench.engine.gpu import Gpu
from mlbench.engine.measurement import Measurement
from mlbench.engine.timing import Timer
from mlbench.engine.worker import failure_from

GIB = 2**30


class Accelerator:
    """A queue and an allocator, behind the names that torch gives them."""

    def __init__(self):
        self.now = self.queued = self.live = self.peak = 0
        self.fraction = None

    def synchronize(self, device=None):
        self.now, self.queued = self.now + self.queued, 0

    def allocate(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def reset(self, device=None):
        self.peak = self.live

    def event(fake, enable_timing):
        class Event:
            def record(self):
                self.at = fake.now + fake.queued

            def elapsed_time(self, end):
                assert enable_timing and end.at <= fake.now, "the event has not happened yet"
                return 1000 * (end.at - self.at)

        return Event()

    def install(self, monkeypatch, tracks_peak=True):
        def unsupported():
            raise RuntimeError("not supported on MPS")

        shared = {
            "synchronize": self.synchronize,
            "set_per_process_memory_fraction": lambda share, *_: setattr(self, "fraction", share),
        }
        peak = {"reset_peak_memory_stats": self.reset, "max_memory_allocated": lambda *_: self.peak}
        cuda = {"set_device": id, "Event": self.event, "memory_allocated": lambda _: self.live}
        cuda |= {"mem_get_info": lambda _: (6 * GIB, 8 * GIB), "max_memory_reserved": lambda _: GIB}
        mps = {
            "current_allocated_memory": lambda: self.live,
            "driver_allocated_memory": lambda: GIB,
        }
        mps |= {"recommended_max_memory": lambda: 8 * GIB}
        for module, functions in (
            (torch.cuda, shared | peak | cuda),
            (torch.mps, shared | mps),
            (torch.accelerator, peak if tracks_peak else {"reset_peak_memory_stats": unsupported}),
        ):
            for name, function in functions.items():
                monkeypatch.setattr(module, name, function)
        return self


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_pitfall_08_queued_work_is_waited_for(monkeypatch, kind):
    fake = Accelerator().install(monkeypatch)
    monkeypatch.setattr("mlbench.device.time", SimpleNamespace(perf_counter=lambda: fake.now))

    def step():
        for name, seconds in (("forward", 1), ("backward", 2)):
            with mlbench.phase(name):
                fake.queued += seconds

    timed = Timer(step, open_device(kind, 0), clock=lambda: fake.now).time(3)
    assert (timed["step_ms"], timed["phases_ms"]) == (3000, {"forward": 1000, "backward": 2000})


@pytest.mark.parametrize(("kind", "tracks_peak"), [("cuda", True), ("mps", True), ("mps", False)])
def test_pitfall_21_the_peak_is_of_tensors_and_not_of_the_pool(monkeypatch, kind, tracks_peak):
    fake = Accelerator().install(monkeypatch, tracks_peak)
    device = open_device(kind, 0)
    for size in (900, -800):  # an earlier, higher peak
        fake.allocate(size)
    with device.watch_memory() as usage:
        fake.allocate(64)
        time.sleep(0.2)
        fake.allocate(-64)
    assert (usage.peak, usage.live, device.pool()["reserved"]) == (164, 100, GIB)
    assert ("lower bound" in device.memory_method) != tracks_peak
    device.limit(2 * GIB)
    assert fake.fraction == 0.25


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("MPS backend out of memory (…)")],
)
def test_out_of_memory_on_a_device_names_that_device(error):
    failure = failure_from(error)
    assert failure.status == "oom"
    pool = {"free": 10 * GIB, "total": 80 * GIB}
    explained = capacity.explain_oom(failure, on_cuda(0), host.Memory(GIB, GIB), pool)
    assert "10.0 of 80.0 GiB free" in explained.reason and explained.oom["retry"]


def fake_nvml(monkeypatch, **answers):
    def query(name):
        def ask(handle):
            assert handle == "GPU-abc"
            if name not in answers:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answers[name]

        return ask

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    for name in (
        "ComputeMode",
        "MemoryInfo",
        "ComputeRunningProcesses",
        "CurrentClocksEventReasons",
    ):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query(name))


@pytest.mark.parametrize(
    ("listed", "others"),
    [([], None), ([900, 901], None), ([900, 901, 902], 1), ([1, 2], 0), ([1, 2, 3], 1)],
)
def test_pitfall_23_hidden_processes_are_not_taken_for_an_empty_gpu(monkeypatch, listed, others):
    fake_nvml(monkeypatch, ComputeRunningProcesses=[SimpleNamespace(pid=pid) for pid in listed])
    assert Gpu("abc").observe([1, 2]) == {"other_processes": others, "throttled": None}


@pytest.mark.parametrize(("mask", "causes"), [(0x1, []), (0x25, ["heat", "power cap"])])
def test_only_slowdowns_count_as_throttling(monkeypatch, mask, causes):
    fake_nvml(monkeypatch, CurrentClocksEventReasons=mask)
    assert Gpu("abc").observe([1])["throttled"] == causes


def on_cuda(reserved):
    config = {"device": {"type": "cuda", "index": 0}, "measure": {"memory_gib": None}}
    measurement = Measurement(SimpleNamespace(config=config), Path())
    measurement.probe = {"pool": {"reserved": reserved}}
    measurement.footprint = capacity.footprint(measurement, 1000)
    return measurement


def test_groups_count_each_workers_pool_and_context(monkeypatch):
    fake_nvml(monkeypatch, MemoryInfo=SimpleNamespace(free=10 * GIB))
    memory = capacity.Capacity([{"uuid": "abc"}])
    assert memory.fit_together([on_cuda(3 * GIB)] * 2)
    assert not memory.fit_together([on_cuda(2 * GIB)] * 3)  # 6 GiB, but three contexts
    fake_nvml(monkeypatch, MemoryInfo=SimpleNamespace(free=10 * GIB), ComputeMode=3)
    assert memory.fit_together([on_cuda(0)]) and not memory.fit_together([on_cuda(0)] * 2)


def test_pitfall_02_each_record_has_the_threads_that_its_worker_used(run):
    results = run(*custom("Spin"), "device.threads=1,2")
    assert [result.record["environment"]["threads"] for result in results] == [1, 2]
    assert [result.labels["threads"] for result in results] == [1, 2]


def test_pitfall_18_fp32_turns_tf32_off_everywhere(run):
    fp32, bf16, tf32 = run(*custom("Linear"), "precision=fp32,bf16,tf32")
    assert fp32.record["environment"]["tf32"] == {"matmul": False, "conv": False, "rnn": False}
    assert bf16.record["environment"]["tf32"] == {"matmul": True, "conv": True, "rnn": True}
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
