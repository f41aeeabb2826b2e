"""Memory on a GPU as the parent sees it, against a fake NVML."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from mlbench.core.device_kinds import Placement, kind_named
from mlbench.core.errors import UserError
from mlbench.core.protocol import Card, DeviceMemory, Failure, Machine, RunProbe
from mlbench.engine import capacity
from mlbench.engine.measurement import Measurement
from mlbench.engine.nvml import Gpu
from mlbench.launch import host
from mlbench.results.schema import GpuState
from mlbench.worker.link import failure_from

GIB = 2**30
ON_CUDA = SimpleNamespace(
    placement=Placement(kind_named("cuda"), 0, 1),
    measure={"memory_gib": None},
    device_kind=kind_named("cuda"),
)
QUERIES = ["ComputeMode", "MemoryInfo", "ComputeRunningProcesses", "FieldValues"]


def fake_nvml(monkeypatch, **answers):
    def query(name):
        def ask(handle, *arguments):
            assert handle == "GPU-abc"
            if name not in answers:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answers[name]

        return ask

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    for name in QUERIES:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query(name))


def reserving(size):
    footprint = capacity.footprint(ON_CUDA, DeviceMemory(size, 0, 0), 1000)
    return Measurement(ON_CUDA, Path(), findings=SimpleNamespace(footprint=footprint))


def test_out_of_memory_on_a_device_names_that_device():
    device = DeviceMemory(0, 10 * GIB, 80 * GIB)
    explained = capacity.explain_oom(Failure("oom", ""), ON_CUDA, host.Memory(GIB, GIB), device)
    assert "on cuda, with 10.0 of 80.0 GiB free" in explained.reason and explained.oom.retry


@pytest.mark.parametrize(
    ("listed", "others"),
    [([], None), ([900, 901], None), ([900, 901, 902], 1), ([1, 2], 0), ([1, 2, 3], 1)],
)
def test_hidden_processes_are_not_taken_for_an_empty_gpu(monkeypatch, listed, others):
    fake_nvml(monkeypatch, ComputeRunningProcesses=[SimpleNamespace(pid=pid) for pid in listed])
    assert Gpu("abc").observe([1, 2], {}, 1) == GpuState(others, None)


def test_groups_count_each_workers_pool_and_context(monkeypatch):
    fake_nvml(monkeypatch, MemoryInfo=SimpleNamespace(free=10 * GIB))
    memory = capacity.Capacity(Machine({}, {}, {"cuda": [Card("A card", "abc", 10 * GIB)]}, {}))
    assert memory.fit_together([reserving(3 * GIB)] * 2)
    assert not memory.fit_together([reserving(2 * GIB)] * 3)  # 6 GiB, but three contexts
    fake_nvml(monkeypatch, MemoryInfo=SimpleNamespace(free=10 * GIB), ComputeMode=3)
    assert memory.fit_together([reserving(0)]) and not memory.fit_together([reserving(0)] * 2)


def test_an_unknown_kind_of_device_is_an_error():
    with pytest.raises(UserError, match="no kind of device named 'xpu'"):
        kind_named("xpu")


def test_a_full_dev_shm_is_named(simulate, fake):
    def before(worker, command):
        if isinstance(command, RunProbe):
            raise failure_from(RuntimeError("unable to allocate shared memory(shm) for file"))

    fake.before = before
    assert "--shm-size" in simulate().results[0].values["reason"]
