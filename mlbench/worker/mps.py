"""Apple's GPU, as a worker measures it."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlbench.core.protocol import DeviceMemory
from mlbench.worker.devices import Device, Usage

# MPSAllocator.h, kXLargeHeap: a tensor of 10 to 512 MiB opens a heap of this size, and all of it
# counts against the limit. So limits have slack, and the parent holds the tensors' peak to the cap.
_HEAP_BYTES = 2**30


class Mps(Device):
    marks_wait = True

    def __init__(self, index: int = 0) -> None:
        super().__init__(torch.device("mps"))
        self._fraction = 1.0  # of Metal's recommended working set
        self._host_free: int | None = None
        try:
            torch.accelerator.reset_peak_memory_stats()
            self._tracks_peak = True
            self.memory_method = "torch.accelerator.max_memory_allocated"
        except (RuntimeError, AttributeError):  # before torch 2.13
            self._tracks_peak = False
            self.memory_method = "sampled every millisecond: a lower bound"

    @staticmethod
    def count() -> int:
        return int(torch.backends.mps.is_available())

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def mark(self) -> float:
        self.synchronize()
        return time.perf_counter()

    @contextmanager
    def watch_memory(self) -> Iterator[Usage]:
        usage = Usage()
        with self._tracked(usage) if self._tracks_peak else self._sampled(usage):
            yield usage
        gc.collect()
        usage.live = torch.mps.current_allocated_memory()
        usage.peak = max(usage.peak, usage.live)

    @contextmanager
    def _tracked(self, usage: Usage) -> Iterator[None]:
        torch.accelerator.reset_peak_memory_stats()
        yield
        usage.peak = torch.accelerator.max_memory_allocated()

    @contextmanager
    def _sampled(self, usage: Usage) -> Iterator[None]:
        over = threading.Event()

        def sample() -> None:
            while not over.wait(0.001):
                usage.peak = max(usage.peak, torch.mps.current_allocated_memory())

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        try:
            yield
        finally:
            over.set()
            sampler.join()

    def reset_high_water(self) -> None:
        if self._tracks_peak:
            torch.accelerator.reset_peak_memory_stats()

    def high_water(self) -> int:
        if self._tracks_peak:
            return torch.accelerator.max_memory_allocated()
        return torch.mps.current_allocated_memory()

    def limit(self, size: int) -> None:
        """Tensors of `size` may spill into a further heap, and a request counts on top of that."""
        self._lower_limit(size + 2 * _HEAP_BYTES)

    def share_host(self, cap: int, free: int) -> None:
        self._host_free = free
        self._lower_limit(cap + _HEAP_BYTES)

    def _lower_limit(self, size: int) -> None:
        """Torch's own limit is 1.7 times the recommended size: past the RAM, and into swap."""
        self._fraction = min(self._fraction, size / torch.mps.recommended_max_memory())
        torch.mps.set_per_process_memory_fraction(self._fraction)

    def memory(self) -> DeviceMemory:
        reserved, total = torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
        # Metal counts this process alone, so only the host knows what others have taken.
        usable = total if self._host_free is None else min(total, self._host_free)
        return DeviceMemory(reserved, max(0, usable - reserved), total)
