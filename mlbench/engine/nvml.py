"""What NVML says of a GPU. It only observes, and any query may be unsupported."""

import contextlib
from collections.abc import Collection
from typing import Any

import pynvml

from mlbench.core.protocol import DeviceMemory
from mlbench.results.schema import POWER_CAP, GpuState

# nvml.h: the fields that count the nanoseconds for which the clocks were held down. The first two
# are NVML_FI_DEV_PERF_POLICY_*. The rest, NVML_FI_DEV_CLOCKS_EVENT_REASON_*, need a recent driver.
_SLOWDOWNS = {74: POWER_CAP, 75: "heat", 269: "heat", 270: "heat", 271: "power brake"}
_SLOWED_SHARE = 0.01  # of the rounds' time: less cannot change a verdict


class Gpu:
    def __init__(self, uuid: str) -> None:
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # By UUID, since NVML's order need not be torch's.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")

    def allows_one_process(self) -> bool:
        return self._ask("ComputeMode") == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS

    def free_bytes(self) -> int | None:
        return getattr(self._ask("MemoryInfo"), "free", None)

    def memory(self) -> DeviceMemory | None:
        found = self._ask("MemoryInfo")
        return found and DeviceMemory(0, found.free, found.total)

    def slowed_ns(self) -> dict[int, int]:
        """The running totals, by field, of the slowdowns that this card counts."""
        fields = self._ask("FieldValues", list(_SLOWDOWNS)) or []
        answered = [field for field in fields if field.nvmlReturn == pynvml.NVML_SUCCESS]
        return {field.fieldId: field.value.ullVal for field in answered}

    def observe(self, own: Collection[int], before: dict[int, int], seconds: float) -> GpuState:
        """Who else is on it, and what slowed it in the `seconds` since `slowed_ns` gave `before`.

        `other_processes` is None where it cannot be told, as in most containers.
        """
        listed = [process.pid for process in self._ask("ComputeRunningProcesses") or []]
        others: int | None
        if set(own) <= set(listed):
            others = len(set(listed) - set(own))
        else:
            others = len(listed) - len(own) if len(listed) > len(own) else None
        after = self.slowed_ns()
        slowed_s = {field: (after[field] - before[field]) / 1e9 for field in before.keys() & after}
        causes = {_SLOWDOWNS[field] for field, s in slowed_s.items() if s > _SLOWED_SHARE * seconds}
        return GpuState(others, sorted(causes) if slowed_s else None)

    def _ask(self, query: str, *arguments: Any) -> Any:
        if self._handle is not None:
            # The second comes from a driver that lacks the query, and is no kind of the first.
            with contextlib.suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
                return getattr(pynvml, f"nvmlDeviceGet{query}")(self._handle, *arguments)
        return None


def worst_state(states: Collection[GpuState]) -> GpuState:
    """For a group's cards, any of which holds up the rest. All clear needs word from each."""
    others = [state.other_processes for state in states]
    most = max(count or 0 for count in others)
    causes = sorted({cause for state in states for cause in state.throttled or []})
    is_known = all(state.throttled is not None for state in states)
    return GpuState(
        most if most or None not in others else None, causes if causes or is_known else None
    )
