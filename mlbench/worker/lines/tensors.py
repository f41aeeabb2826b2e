"""Memory, host reads and switches by line, from seeing every call to torch."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from mlbench.core.protocol import Charge, Lines
from mlbench.worker import ledger, torch_private
from mlbench.worker.devices import Device
from mlbench.worker.lines import switches
from mlbench.worker.lines.host_reads import HostReads, tensors_in
from mlbench.worker.lines.places import BUILT_IN, USERS, Place, Places
from mlbench.worker.lines.watch import Watch


class TensorWatch(Watch):
    """It starts before the build, so that the weights have a line too."""

    def __init__(self, places: Places, device_kind: str) -> None:
        super().__init__(places)
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # a compiled region has no lines
        self._kind, self._ledger = device_kind, ledger.Ledger(ledger.Allocator())
        self._reads, self._read_at = HostReads(device_kind), Counter[Place]()
        self._readers = switches.readers(device_kind)
        self._settings: dict[str, set[object]] = defaultdict(set)
        self._labelling: ExitStack | None = None
        self._is_loader = False
        _Operators(self._book).__enter__()
        self.turn_mode_on()

    def begin(self, device: Device) -> None:
        if self._labelling is None:
            self._labelling = ExitStack()
            self._labelling.enter_context(ledger.telling_updates_apart(self._ledger))
            ledger.label_gradients(self._ledger)
        self._ledger.restart_peak()
        self._read_at.clear()
        self.is_watching = True

    def end(self, steps: int) -> Lines:
        self.is_watching = False
        ledger.label_lasting(self._ledger)
        lines = Lines(steps, parts=self._ledger.parts_at_peak())
        lines.peak_bytes = self._by_origin(self._ledger.at_peak())
        self._ledger.restart_peak()
        lines.live_bytes = self._by_origin(self._ledger.at_peak())
        lines.host_reads = self.places.charges(self._read_at)
        lines.settings = switches.package_versions()
        for name, values in self._settings.items():
            lines.settings[name] = sorted(map(switches.shown, values))
        lines.sources = self.places.sources()
        return lines

    def become_loader(self) -> None:
        self._is_loader, self.is_watching = True, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, caller = func(*args, **(kwargs or {})), sys._getframe(1)
        if self._is_loader:
            return result
        is_users = self.places.owner(caller) in (USERS, BUILT_IN)
        name = getattr(func, "__name__", "")
        reads, result = self._reads.after_call(
            name, args, kwargs or {}, result, caller if is_users else None
        )
        if self.is_watching:
            self.note_new_nodes(caller)
            if reads:
                self._read_at[self.where(caller)] += 1
            if isinstance(result, Tensor):
                for switch, read in self._readers.items():
                    self._settings[switch.title].add(read())
        return result

    def _book(self, tensors: Iterable[Tensor]) -> None:
        for tensor in () if self._is_loader else tensors:
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            is_counted = is_plain and tensor.device.type == self._kind
            if (
                is_counted
                and torch_private.has_real_storage(tensor)
                and not self._ledger.find(tensor)
            ):
                entry = self._ledger.follow(tensor, on_device=True, known=True)
                entry.origin = self.where(sys._getframe())
                self._ledger.book(entry)

    def _by_origin(self, entries: Iterable[ledger.Entry]) -> list[Charge]:
        sizes = Counter[Any]()
        for entry in entries:
            sizes[entry.origin] += entry.size
        return self.places.charges(sizes)


class _Operators(torch_private.TorchDispatchMode):
    """A tensor that no operator made, such as a loaded weight, is booked where it is first used."""

    def __init__(self, book: Callable[[Iterable[Tensor]], None]) -> None:
        super().__init__()
        self._book = book

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_function_modes():
            result = func(*args, **(kwargs or {}))
            self._book(tensors_in([*args, result]))
        return result
