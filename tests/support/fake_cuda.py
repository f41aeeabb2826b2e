"""A CUDA machine for a torch that has none, written from torch's sources and not from ours.

Mostly it stands in for the C++ layer, so torch's own Python decides when CUDA starts, what
`is_available` asks, and which cards are visible.
"""

import os
from types import SimpleNamespace

import torch

MIB, GIB = 2**20, 2**30
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU "
    "driver by downloading and installing a new version."
)


class FakeCuda:
    """One card. `now` is the host's clock, and `queued` the seconds that the card is behind it."""

    def __init__(self, monkeypatch, old_driver=False, major=8, allocator="native"):
        self.now = self.queued = self.live = self.peak = self.events_made = 0
        self.fraction, self.segments = None, []
        self._old_driver, self._major, self._allocator = old_driver, major, allocator
        # As the fork server leaves them.
        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        for owner, names in ((torch._C, self._bindings()), (torch.cuda, self._module())):
            for name, value in names.items():
                monkeypatch.setattr(owner, name, value, raising=False)

    def launch(self, seconds):
        torch.cuda.init()
        self.queued += seconds

    def allocate(self, size):
        """A negative size frees."""
        torch.cuda.init()
        self.live += size
        self.peak = max(self.peak, self.live)

    def record_graph(self, activations, output):
        """Only the recording allocates. The pool outlives it, and replays leave the books alone."""
        self.allocate(activations + output)
        self.allocate(-activations)
        self.segments.append(_segment((0, 1), activations + output, output))

    def _bindings(self):
        def starting(value):
            def call(*_):
                torch.cuda.init()  # device_lazy_init.cpp
                return value

            return call

        return {
            "_cuda_getDeviceCount": self._driver_count,
            "_cuda_init": self._start,
            "_cuda_getDevice": lambda: 0,
            "_cuda_setDevice": starting(None),
            "_cuda_memoryStats": self._statistics,
            "_cuda_resetPeakMemoryStats": lambda _: setattr(self, "peak", self.live),
            "_cuda_getAllocatorBackend": lambda: self._allocator,
            "_accelerator_getAccelerator": lambda: torch.device("cuda"),
            "_accelerator_getDeviceIndex": starting(0),
            "_accelerator_getStream": starting(SimpleNamespace(is_capturing=lambda: False)),
        }

    def _module(self):
        card = SimpleNamespace(
            name="A card", uuid="abc", total_memory=8 * GIB, major=self._major, minor=0
        )
        return {
            "_initialized": False,
            "_cached_device_count": None,
            "_cudart": object(),
            "_queued_calls": [],
            "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)(),
            "_raw_device_count_nvml": lambda: 1,  # whatever the driver's age
            "_get_device_properties": lambda _: card,
            "get_arch_list": lambda: ["sm_70", "sm_80", "compute_90"],
            "default_generators": (torch.Generator(),),
            "synchronize": self._synchronize,
            "Event": self._event,
            "memory_snapshot": self._snapshot,
            "mem_get_info": lambda _: (6 * GIB, 8 * GIB),
            "set_per_process_memory_fraction": lambda share, _: setattr(self, "fraction", share),
        }

    def _driver_count(self):
        return int(not self._old_driver and os.environ["CUDA_VISIBLE_DEVICES"] != "")

    def _start(self):
        if not self._driver_count():
            raise RuntimeError(OLD_DRIVER if self._old_driver else "No CUDA GPUs are available")

    def _synchronize(self, device=None):
        self.now, self.queued = self.now + self.queued, 0

    def _statistics(self, device):
        return {
            "allocated_bytes": {"all": {"current": self.live, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": GIB, "peak": GIB}},
        }

    def _snapshot(self):
        if self._allocator != "native":
            raise RuntimeError("Calling snapshot with backend:cudaMallocAsync is not meaningful.")
        return [_segment((0, 0), GIB, self.live), *self.segments]

    def _event(fake, enable_timing=False):
        fake.events_made += 1

        class Event:
            def record(self):
                self.at = fake.now + fake.queued

            def elapsed_time(self, end):
                if not enable_timing or max(self.at, end.at) > fake.now:
                    raise RuntimeError("CUDA error: device not ready")
                return 1000 * (end.at - self.at)

        return Event()


def _segment(pool, size, allocated):
    return {"device": 0, "segment_pool_id": pool, "total_size": size, "allocated_size": allocated}


def graphed_product(weight):
    """`x @ weight` as a CUDA graph runs it: each forward pass overwrites the last gradient."""
    returned = []

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            while returned:
                returned.pop().fill_(torch.nan)
            context.save_for_backward(x)
            return x @ weight

        @staticmethod
        def backward(context, gradient):
            returned.append(context.saved_tensors[0].T @ gradient)
            return None, returned[-1].detach()

    return lambda x: Replay.apply(x, weight)


class JITFunction:
    """Triton's kernel object: `kernel[grid](...)` calls `run`, and torch sees nothing."""

    def __init__(self, fn):
        self.fn = fn

    def __getitem__(self, grid):
        return lambda *args: self.run(*args, grid=grid, warmup=False)

    def run(self, *args, grid, warmup):
        self.fn(*args)
