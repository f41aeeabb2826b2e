"""What a worker asks of a device, and how the CPU answers: waiting, time marks and memory."""

import gc
import importlib.metadata
import math
import pkgutil
import platform
import re
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, ClassVar, TypeVar

import torch
from torch.profiler import ProfilerActivity

from mlbench import __version__
from mlbench.core.device_kinds import KINDS, kind_named
from mlbench.core.protocol import Card, DeviceMemory, Machine
from mlbench.worker import processes, torch_private
from mlbench.worker.gloo_frees import frees_on_this_thread
from mlbench.worker.torch_private import has_real_storage, is_fake, record_operators

T = TypeVar("T")

_EVENT_BYTES = 2048  # that the profiler takes to record one allocation
_FLUSH_S = 0.5
_frozen: list[weakref.ref[Any]] = []  # those that the collector does not list for now


@dataclass
class Usage:
    """Bytes in live tensors: the most during a watch, and those left at its end."""

    peak: int = 0
    live: int = 0


class Device(ABC):
    """All that a worker asks of a device. Each subclass is named in `device_kinds.KINDS`."""

    marks_wait = False  # whether a mark synchronises, and so slows the step around it
    profiler_activities: ClassVar = [ProfilerActivity.CPU]
    memory_method: str  # how `watch_memory` gets its figures
    watching_bytes = 0  # the most host memory that a watch has itself taken

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device

    @staticmethod
    @abstractmethod
    def count() -> int:
        """How many devices of this kind the machine has."""

    @staticmethod
    def cards() -> list[Card]:
        """Each of them, for a kind that has its own memory."""
        return []

    @staticmethod
    def was_used() -> bool:
        """Whether this process is known to have used this kind of accelerator."""
        return False

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    @abstractmethod
    def mark(self) -> Any:
        """The moment at which the work queued so far is done."""

    def release_marks(self) -> None:
        """No mark made so far will be read again, so the device may use them anew."""
        return

    def elapsed(self, start: Any, end: Any) -> float:
        """Seconds between two marks. Call it only after `synchronize`."""
        return end - start

    def operator_time_us(self, event: Any) -> float:
        """The time of a profiled operator, without that of the operators that it called."""
        return event.self_cpu_time_total

    @abstractmethod
    def watch_memory(self) -> AbstractContextManager[Usage]:
        """Watch the bytes in live tensors. The `Usage` is filled in when the watch ends."""

    def peak_so_far(self) -> int:
        """The most that tensors have held, where the device counts that with no watch."""
        return 0

    def flush_watch(self) -> None:
        """Called now and then in a long watch, for a device that keeps a list of events."""
        return

    @abstractmethod
    def reset_high_water(self) -> None:
        """It must be cheap, and so must `high_water`: they surround every slice."""

    @abstractmethod
    def high_water(self) -> int:
        """The most bytes since the reset: in a GPU's tensors, or on a CPU in the whole process."""

    @abstractmethod
    def limit(self, size: int) -> None:
        """Cap the allocator's pool at `size` bytes."""

    def share_host(self, cap: int, free: int) -> None:  # noqa: B027
        """Keep within `cap` of the host's `free` bytes, if the parent cannot see what it takes."""

    @abstractmethod
    def memory(self) -> DeviceMemory | None:
        """The size of the allocator's pool and of the device, or None if it has no pool."""


class Cpu(Device):
    memory_method = "the profiler's allocation events; misses NumPy and other threads"

    def __init__(self, index: int = 0) -> None:
        super().__init__(torch.device("cpu"))
        self._allocated = self._peak = self._unseen = 0
        self._recording = ExitStack()
        self._flush_at = math.inf

    @staticmethod
    def count() -> int:
        return 1

    def synchronize(self) -> None:
        pass

    def mark(self) -> float:
        return time.perf_counter()

    @contextmanager
    def watch_memory(self) -> Iterator[Usage]:
        """Watches must follow one another from before the build: what is freed between is lost."""
        usage, self._peak = Usage(), self._allocated
        with self._recording:
            self._recording.enter_context(self._record())
            yield usage
            gc.collect()
        # Tensors over a mapped file or a NumPy array never pass through the allocator.
        unseen = max(0, _reachable_bytes() - self._allocated)
        usage.peak = self._peak + max(unseen, self._unseen)
        usage.live = self._allocated + unseen
        self._unseen = unseen

    @contextmanager
    def _record(self) -> Iterator[None]:
        with allocations() as changes:
            record_operators(False)  # memory events alone are cheap
            self._flush_at = time.monotonic() + _FLUSH_S
            try:
                with frees_on_this_thread():
                    yield
            finally:
                self._flush_at = math.inf
                record_operators(True)
        self.watching_bytes = max(self.watching_bytes, _EVENT_BYTES * len(changes))
        self._peak = max(self._peak, *accumulate(changes, initial=self._allocated))
        self._allocated += sum(changes)

    def flush_watch(self) -> None:
        if time.monotonic() > self._flush_at:
            self._recording.close()
            self._recording.enter_context(self._record())

    def reset_high_water(self) -> None:
        processes.reset_high_water()

    def high_water(self) -> int:
        return processes.high_water()

    def limit(self, size: int) -> None:
        """Nothing to do: the parent watches the host's memory from outside the worker."""

    def memory(self) -> None:
        return None


def device_class(kind: str) -> Any:
    """The subclass of `Device` for a kind. Its constructor takes the device's index."""
    return pkgutil.resolve_name(kind_named(kind).worker_class)


def open_device(kind: str, index: int) -> Device:
    return device_class(kind)(index)


@contextmanager
def allocations() -> Iterator[list[int]]:
    """On leaving, the list has the bytes of each allocation in turn, negative for a free."""
    changes: list[int] = []
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield changes
    assert profile.kineto_results is not None
    changes.extend(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]")


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """A probe collects garbage and looks for tensors often, and the libraries are most objects."""
    kinds = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    _frozen[:] = [weakref.ref(item) for item in gc.get_objects() if issubclass(type(item), kinds)]
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _frozen.clear()


def live_objects(kind: type[T]) -> list[T]:
    # Not isinstance, which would wake a lazy proxy by asking for its __class__.
    every: Iterator[Any] = chain(gc.get_objects(), (reference() for reference in _frozen))
    return [item for item in every if issubclass(type(item), kind)]


def live_tensors() -> list[torch.Tensor]:
    """The tensors that Python holds, without the stand-ins that the compiler leaves."""
    found = live_objects(torch.Tensor)
    return [t for t in found if not (torch.nn.parameter.is_lazy(t) or t.is_meta or is_fake(t))]


def _reachable_bytes() -> int:
    tensors = [t for t in live_tensors() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = [
        t.untyped_storage()
        for t in tensors
        if t.is_cpu and t.layout == torch.strided and has_real_storage(t)
    ]
    # Storages over one array may overlap, so count the union of their addresses.
    total = end = 0
    for start, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total += max(0, start + size - max(start, end))
        end = max(end, start + size)
    return total


def versions() -> dict[str, str | None]:
    packages = {"mlbench": __version__} | {n: _version(n) for n in ("torch", "transformers")}
    return {"python": platform.python_version(), **packages, "cuda": torch.version.cuda}


def describe_machine() -> Machine:
    counts = {name: device_class(name).count() for name in KINDS}
    cards, start_errors = {}, {}
    for name in (name for name, kind in KINDS.items() if kind.own_memory):
        try:
            cards[name] = device_class(name).cards()
        except RuntimeError as error:  # cards are counted without the driver, but not described
            counts[name], cards[name] = 0, []
            start_errors[name] = " ".join(str(error).split()).partition(". ")[0]
    return Machine(
        versions=versions(),
        device_counts=counts,
        cards=cards,
        cpu_has={dtype: torch_private.cpu_has(dtype) for dtype in ("bf16", "fp16")},
        start_errors=start_errors,
    )


def list_packages() -> dict[str, dict[str, str]]:
    by_module = importlib.metadata.packages_distributions()
    known = {name: _version(name) for names in by_module.values() for name in names if name}
    return {
        module: {_normalized(name): version for name in names if (version := known.get(name))}
        for module, names in by_module.items()
    }


def _normalized(package: str) -> str:
    """Releases of one package spell its name differently."""
    return re.sub(r"[-_.]+", "-", package).lower()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
