"""Memory: each worker's cap, which points fit together, and what to say when one does not."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mlbench.engine import host
from mlbench.engine.gpu import Gpu
from mlbench.engine.measurement import Measurement
from mlbench.errors import Failure

GIB = 2**30
CAP_SHARE = 0.85  # of what is free: the rest covers the overshoot between two looks
GROUP_SHARE = 0.8  # leaves room for other users
CUDA_CONTEXT = 768 * 2**20  # outside the reserved pool, in every process
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": GIB}


class Capacity:
    def __init__(self, gpus: Sequence[dict[str, Any]]) -> None:
        self._gpus = {f"cuda:{index}": Gpu(gpu["uuid"]) for index, gpu in enumerate(gpus)}
        self._last_free: dict[str, int] = {}  # as workers saw it, for where NVML is silent

    def gpu(self, measurement: Measurement) -> Gpu | None:
        return self._gpus.get(_memory_of(measurement))

    def note_free(self, measurement: Measurement, pool: dict[str, int] | None) -> None:
        if pool:
            self._last_free[_memory_of(measurement)] = pool["free"]

    def fit_together(self, group: Sequence[Measurement]) -> bool:
        needed: Counter[str] = Counter()
        for measurement in group:
            needed.update(measurement.footprint)
        users = Counter(map(_memory_of, group))
        if any(users[name] > 1 and gpu.allows_one_process() for name, gpu in self._gpus.items()):
            return False
        return all(size <= GROUP_SHARE * self._free(name) for name, size in needed.items())

    def _free(self, name: str) -> int:
        if name == "host":
            return host.memory().free
        now = self._gpus[name].free_bytes() if name in self._gpus else None
        return self._last_free[name] if now is None else now


def host_cap(measurement: Measurement, memory: host.Memory) -> int:
    cap = int(CAP_SHARE * memory.free)
    asked = asked_cap(measurement)
    return min(cap, asked) if asked and measurement.device["type"] == "cpu" else cap


def asked_cap(measurement: Measurement) -> int | None:
    gib = measurement.settings["memory_gib"]
    return gib and int(gib * GIB)


def footprint(measurement: Measurement, process_bytes: int) -> dict[str, int]:
    reserved = (measurement.probe["pool"] or {}).get("reserved", 0)
    if measurement.device["type"] == "cuda":
        return {"host": process_bytes, _memory_of(measurement): reserved + CUDA_CONTEXT}
    return {"host": process_bytes + reserved}  # MPS shares the host's


def explain_oom(
    failure: Failure, measurement: Measurement, memory: host.Memory, pool: dict[str, int] | None
) -> Failure:
    """`memory` and `pool` are the host's and the device's, from when the worker started."""
    on_host = pool is None or failure.oom is not None or "DefaultCPUAllocator" in failure.reason
    free, total = memory if on_host or pool is None else (pool["free"], pool["total"])
    cap = asked_cap(measurement) if pool is None or not on_host else None
    request = re.search(r"tried to allocate ([\d.]+) (bytes|[KMG]iB)", failure.reason, re.I)
    wanted = float(request[1]) * _UNITS[request[2]] if request else 0
    others = max(0, total - free - GIB)  # about 1 GiB is the system's, the context's and ours
    capped = cap is not None and cap <= CAP_SHARE * free
    retry = not capped and wanted < total and others > max(GIB, total / 10)
    where = "the host" if on_host else measurement.device["type"]
    reason = f"out of memory on {where}, with {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    if capped:
        reason = f"needs more than measure.memory_gib={measurement.settings['memory_gib']:g}"
        reason += f" ({free / GIB:.1f} GiB were free)"
    elif retry:
        reason += (
            f". Other processes held {others / GIB:.1f} GiB, enough to have caused it, so "
            "resuming tries it again"
        )
    details = {"free_bytes": free, "total_bytes": total, "others_bytes": others, "retry": retry}
    return Failure("oom", reason, failure.traceback, oom=details | {"capped": capped})


def _memory_of(measurement: Measurement) -> str:
    device = measurement.device
    return f"cuda:{device['index']}" if device["type"] == "cuda" else "host"
