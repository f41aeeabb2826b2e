"""A CUDA card, as a worker measures it."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch.profiler import ProfilerActivity

from mlbench.core.protocol import Card, DeviceMemory
from mlbench.worker.devices import Device, Usage

_AMPERE = 8  # the first compute capability with hardware for bf16 and TF32
_ONE_BLOCK = 512  # bytes. The compiler allocates one element just to create a context
_ORDINARY_POOL = (0, 0)


def ask_the_driver() -> None:
    """Have `torch.cuda.is_available` answer as in a plain script, now that the fork is over.

    The server has it ask NVML, which also counts cards whose driver is too old for this torch.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def hide_cards() -> None:
    """Adam's step and the compiler start CUDA whenever they see a card, even for CPU tensors."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def used_cards() -> list[int]:
    """Those on which this process has held tensors, the fullest first."""
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    peaks = {card: torch.cuda.max_memory_allocated(card) for card in cards}
    return sorted((c for c in cards if peaks[c] > _ONE_BLOCK), key=lambda card: -peaks[card])


class Cuda(Device):
    profiler_activities: ClassVar = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    memory_method = "torch.cuda.max_memory_allocated"

    def __init__(self, index: int = 0) -> None:
        super().__init__(torch.device("cuda", index))
        torch.cuda.set_device(self.torch_device)
        self._events: list[torch.cuda.Event] = []  # kept, as making one would slow the step
        self._events_used = 0

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def cards() -> list[Card]:
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [Card(gpu.name, str(gpu.uuid), gpu.total_memory, _lacks(gpu)) for gpu in gpus]

    @staticmethod
    def was_used() -> bool:
        return bool(used_cards())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def mark(self) -> Any:
        if self._events_used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        event = self._events[self._events_used]
        self._events_used += 1
        event.record()
        return event

    def release_marks(self) -> None:
        self._events_used = 0

    def elapsed(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000

    def operator_time_us(self, event: Any) -> float:
        return event.self_device_time_total

    @contextmanager
    def watch_memory(self) -> Iterator[Usage]:
        usage = Usage()
        # Read first: a graph that is recorded during the watch does pass through the allocator.
        in_graphs = self._unbooked_graph_bytes()
        if in_graphs:
            self.memory_method = f"{Cuda.memory_method}, plus the whole pool of the CUDA graphs"
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        yield usage
        gc.collect()
        usage.peak = torch.cuda.max_memory_allocated(self.torch_device) + in_graphs
        usage.live = torch.cuda.memory_allocated(self.torch_device)

    def peak_so_far(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def reset_high_water(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch_device)

    def high_water(self) -> int:
        return self.peak_so_far()

    def _unbooked_graph_bytes(self) -> int:
        """A replayed graph works in a private pool, which the allocator takes to be free."""
        if torch.cuda.get_allocator_backend() != "native":  # no other has a snapshot
            return 0
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.torch_device.index
            and tuple(segment["segment_pool_id"]) != _ORDINARY_POOL
        )

    def limit(self, size: int) -> None:
        total = torch.cuda.mem_get_info(self.torch_device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total), self.torch_device)

    def memory(self) -> DeviceMemory:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        reserved = torch.cuda.max_memory_reserved(self.torch_device)
        return DeviceMemory(reserved, free, total)


def _lacks(gpu: Any) -> list[str]:
    lacks = ["bf16", "tf32"] if gpu.major < _AMPERE else []
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on its own generation, and PTX on any later card too. ROCm lists neither.
    runs = any(
        (int(major), int(minor)) <= (gpu.major, gpu.minor)
        and (form == "compute" or int(major) == gpu.major)
        for form, major, minor in built_for
    )
    return lacks if runs or not built_for else [*lacks, "kernels"]
