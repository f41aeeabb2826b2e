"""The parent's view of a card. The real pynvml runs here, over a fake of the driver's library."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from mlbench.core.device_kinds import Placement, kind_named
from mlbench.core.protocol import Card, DeviceMemory, Machine
from mlbench.engine import capacity
from mlbench.engine.measurement import Measurement
from mlbench.engine.nvml import Gpu
from mlbench.results.schema import GpuState

GIB = 2**30
POWER, HEAT = pynvml.NVML_FI_DEV_PERF_POLICY_POWER, pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL
BRAKE = pynvml.NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN
ON_CUDA = SimpleNamespace(
    placement=Placement(kind_named("cuda"), 0, 1), device_kind=kind_named("cuda")
)
MACHINE = Machine({}, {"cuda": 1}, {"cuda": [Card("A card", "abc", 10 * GIB)]}, {})


class OldDriver:
    """It has no list of processes, and gives no figure for memory, as under MIG."""

    def __init__(self):
        self.slowed_ns = {}

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        return pynvml.NVML_ERROR_NO_PERMISSION

    def nvmlDeviceGetFieldValues(self, handle, count, fields):
        for field in fields._obj:
            known = field.fieldId in self.slowed_ns
            field.nvmlReturn = pynvml.NVML_SUCCESS if known else pynvml.NVML_ERROR_NOT_SUPPORTED
            field.value.ullVal = self.slowed_ns.get(field.fieldId, 0)
        return pynvml.NVML_SUCCESS


@pytest.fixture
def driver(monkeypatch):
    library = OldDriver()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    return library


def test_what_an_old_driver_cannot_tell_is_unknown(driver):
    with pytest.raises(pynvml.NVMLLibraryMismatchError):
        pynvml.nvmlDeviceGetComputeRunningProcesses("GPU-abc")
    gpu = Gpu("abc")
    assert gpu.observe([1], gpu.slowed_ns(), seconds=2) == GpuState(None, None)


@pytest.mark.parametrize(
    ("field", "ms", "causes"),
    [(HEAT, 0, []), (HEAT, 10, []), (HEAT, 30, ["heat"]), (BRAKE, 900, ["power brake"])],
)
def test_only_a_slowdown_during_the_rounds_counts(driver, field, ms, causes):
    driver.slowed_ns = dict.fromkeys([POWER, HEAT, BRAKE], 3600 * 10**9)  # since the boot
    gpu = Gpu("abc")
    before = gpu.slowed_ns()
    driver.slowed_ns[field] += ms * 10**6
    assert gpu.observe([1], before, seconds=2).throttled == causes


@pytest.mark.parametrize("field", [POWER, HEAT], ids=["power", "heat"])
def test_a_sweep_warns_of_heat_and_only_notes_the_power_limit(
    driver, field, fake, simulate, monkeypatch
):
    def slow_down(worker, command):
        if type(command).__name__ == "TimeSlice":
            driver.slowed_ns[field] += 10**8

    driver.slowed_ns = {POWER: 0, HEAT: 0}
    gpu = Gpu("abc")
    monkeypatch.setattr(capacity.Capacity, "gpus", lambda self, point: [gpu])
    fake.before = slow_down
    record = simulate("measure.seconds=2").results[0].record
    assert ("gpu_throttled" in [advice.kind for advice in record.warnings]) == (field == HEAT)
    assert any("power limit" in note for note in record.notes) == (field == POWER)


def taking(gib):
    findings = SimpleNamespace(footprint={"cuda:0": gib * GIB})
    return Measurement(ON_CUDA, Path(), findings=findings)


def seeing(free_gib):
    return DeviceMemory(0, free_gib * GIB, 10 * GIB)


def test_what_our_own_workers_took_is_free_once_they_end(driver):
    memory = capacity.Capacity(MACHINE)
    with memory.occupied(ON_CUDA, seeing(10)), memory.occupied(ON_CUDA, seeing(7)):
        pass
    assert memory.fit_together([taking(3), taking(4)])
    with memory.occupied(ON_CUDA, seeing(7)):  # alone, so the rest is someone else's
        pass
    assert not memory.fit_together([taking(3), taking(4)])


def test_a_kept_worker_is_counted_once(driver):
    memory, kept = capacity.Capacity(MACHINE), taking(4)
    with memory.occupied(ON_CUDA, seeing(10)):
        assert memory.fit_together([kept, taking(4)], alive=[kept])
        assert not memory.fit_together([kept, taking(5)], alive=[kept])
        assert not memory.fit_together([taking(5)], alive=[kept])
