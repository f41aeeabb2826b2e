"""Time by line, from a timer's signal.

Python runs a handler only once the operation that it interrupted has returned. The waits between
signals are exponential, so the mean wait plus that delay is an unbiased share of the time.
"""

import atexit
import json
import random
import signal
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

from mlbench.core.protocol import LOADER_WAIT, Lines
from mlbench.worker import torch_private
from mlbench.worker.devices import Device
from mlbench.worker.lines.places import Place, Places
from mlbench.worker.lines.watch import Watch

_MEAN_WAIT_S, _LEAST_WAIT_S = 1e-3, 1e-6
_REPORT_S = 0.05  # how often a loader's worker reports
# A sample in one of these is the watch's own cost.
_BOOKKEEPING = {
    f.__code__ for f in (Places.of, Places.owner, Watch.note_new_nodes, Watch.tag_nodes)
}


class Sampler(Watch):
    def __init__(self, places: Places, loaders_file: Path) -> None:
        super().__init__(places)
        self._spent_ms: dict[Place, float] = defaultdict(float)
        self._random = random.Random()
        self._due = 0.0
        self._report_at: float | None = None  # in a loader's worker
        loaders_file.parent.mkdir(parents=True, exist_ok=True)
        self._to_main = loaders_file.open("ab", buffering=0)
        self._from_loaders = loaders_file.open("rb")
        atexit.register(self._stop)  # or the signal would kill a script that is ending

    def begin(self, device: Device) -> None:
        # A mode would have compiled code compile again. Samples then say who made which node.
        if not torch_private.compiled_graphs():
            self.turn_mode_on()
        torch_private.never_compile("mlbench.worker")
        self._from_loaders.read()
        self._start()

    def end(self, steps: int) -> Lines:
        self._stop()
        spent_ms, in_loaders = self._take_spent(), defaultdict[Place, float](float)
        for line in self._from_loaders.readlines():
            for stack, inside, ms in json.loads(line) if line.endswith(b"]\n") else ():
                in_loaders[Place(tuple(map(tuple, stack)), inside)] += ms
        lines = Lines(steps)
        lines.time_ms = self.places.charges(spent_ms)
        lines.loader_ms = self.places.charges(in_loaders)
        lines.sources = self.places.sources()
        return lines

    def become_loader(self) -> None:
        self._report_at = time.perf_counter()
        self._random.seed()
        self.turn_mode_on()
        self._start()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Python looks for signals after a call, and would not after an operator such as `@`."""
        result = func(*args, **(kwargs or {}))
        if self.is_watching:
            self.note_new_nodes(sys._getframe(1))
        return result

    def _start(self) -> None:
        self._spent_ms.clear()
        self.is_watching = True
        signal.signal(signal.SIGALRM, self._on_signal)
        signal.siginterrupt(signal.SIGALRM, False)
        self._wait(self._random.expovariate(1 / _MEAN_WAIT_S))

    def _stop(self) -> None:
        self.is_watching = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _wait(self, seconds: float) -> None:
        self._due = time.perf_counter() + seconds
        signal.setitimer(signal.ITIMER_REAL, max(seconds, _LEAST_WAIT_S))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.is_watching or frame is None:
            return
        late_s = time.perf_counter() - self._due
        # A signal is early if it came while the process, and so its clock, was stopped.
        if late_s >= 0 and frame.f_code not in _BOOKKEEPING:
            self._sample(frame, 1000 * (_MEAN_WAIT_S + late_s))
            self.note_new_nodes(frame)
        if self._report_at is not None and self._due > self._report_at:
            self._report_at = self._due + _REPORT_S
            spent = [(p.stack, p.inside, ms) for p, ms in self._take_spent().items() if p.is_users]
            self._to_main.write(f"{json.dumps(spent)}\n".encode())
        self._wait(self._random.expovariate(1 / _MEAN_WAIT_S))

    def _sample(self, frame: FrameType, ms: float) -> None:
        self._spent_ms[self._where_or_waiting(frame)] += ms

    def _where_or_waiting(self, frame: FrameType) -> Place:
        place, outer = self.where(frame), frame
        while outer.f_back and outer.f_code.co_qualname != torch_private.NEXT_FROM_WORKERS:
            outer = outer.f_back
        return place._replace(inside=LOADER_WAIT) if outer.f_back else place

    def _take_spent(self) -> dict[Place, float]:
        spent, self._spent_ms = self._spent_ms, defaultdict(float)
        return spent


class QueueSampler(Sampler):
    """For a GPU, whose work lags the host's. A mark in its queue follows each call and node."""

    def begin(self, device: Device) -> None:
        self._device = device
        self._marks: list[tuple[Place, Any]] = []
        self._is_marking = False
        super().begin(device)

    def end(self, steps: int) -> Lines:
        self.is_watching = False
        self._device.synchronize()
        for (_, start), (place, end) in pairwise(self._marks):
            self._spent_ms[place] += 1000 * self._device.elapsed(start, end)
        return super().end(steps)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if self.is_watching and self._report_at is None:
            self._mark(sys._getframe())
        return result

    def before_node(self) -> None:
        if self._report_at is None:
            self._mark(sys._getframe())

    def _sample(self, frame: FrameType, ms: float) -> None:
        if self._report_at is None:
            self._mark(frame)
        else:
            super()._sample(frame, ms)

    def _mark(self, frame: FrameType) -> None:
        if not self._is_marking:  # the signal may come in the middle of one
            self._is_marking = True
            self._marks.append((self._where_or_waiting(frame), self._device.mark()))
            self._is_marking = False
