"""Apple's GPU behind torch's names, after MPSAllocator.h and MPSAllocator.mm."""

from types import SimpleNamespace

import torch

MIB, GIB = 2**20, 2**30


class FakeMps:
    """A queue that runs behind the host, and an allocator that takes whole heaps."""

    def __init__(self, monkeypatch, recommended):
        self.now = self.done_at = 0.0
        self.recommended, self.watermark = recommended, 1.7
        self.heaps = []
        self.live = 0
        functions = {
            "synchronize": self.synchronize,
            "current_allocated_memory": lambda: self.live,
            "driver_allocated_memory": self.driver_bytes,
            "recommended_max_memory": lambda: recommended,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.mps, name, function)
        # Below torch.mps.set_per_process_memory_fraction, so that its own checks run.
        monkeypatch.setattr(torch._C, "_mps_setMemoryFraction", self.set_watermark, raising=False)
        monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda: None)
        clock = SimpleNamespace(perf_counter=lambda: self.now)
        monkeypatch.setattr("mlbench.worker.mps.time", clock)

    def launch(self, host_ms, gpu_ms):
        """The host prepares work and goes on. The GPU starts it when it is free."""
        self.now += host_ms / 1000
        self.done_at = max(self.done_at, self.now) + gpu_ms / 1000

    def synchronize(self):
        self.now = max(self.now, self.done_at)

    def set_watermark(self, ratio):
        self.watermark = ratio

    def driver_bytes(self):
        return sum(heap.size for heap in self.heaps)

    def allocate(self, size):
        """The request is added to all the heaps, even if it fits inside one. 0 is no limit."""
        allowed = self.watermark * self.recommended
        if self.watermark and self.driver_bytes() + size > allowed:
            raise RuntimeError(
                f"MPS backend out of memory (MPS allocated: {self.driver_bytes() / GIB:.2f} GiB, "
                f"other allocations: 0 bytes, max allowed: {allowed / GIB:.2f} GiB). "
                f"Tried to allocate {size / MIB:.2f} MiB on private pool."
            )
        is_small = size <= MIB
        fitting = [heap for heap in self.heaps if heap.is_small == is_small and heap.free >= size]
        if not fitting:
            whole = _heap_size(size)
            fitting = [SimpleNamespace(size=whole, free=whole, is_small=is_small)]
            self.heaps += fitting
        min(fitting, key=lambda heap: heap.free).free -= size
        self.live += size


def _heap_size(request):
    if request <= MIB:
        return 8 * MIB
    if request < 10 * MIB:
        return 32 * MIB
    return GIB if request < GIB // 2 else request
