"""Timing a block of steps and its phases, with a clock or with torch's profiler."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import pairwise
from typing import Any, TypeVar

from torch.autograd import DeviceType
from torch.compiler import is_compiling
from torch.profiler import profile, record_function

from mlbench.core import phases
from mlbench.core.protocol import Operator, Slice
from mlbench.worker.devices import Device

_UNMARKED = nullcontext()
_MOST_KEPT = 500  # a slice of more steps keeps only their mean
OPERATORS = 10

T = TypeVar("T")
# Work that needs steps, and yields for each one. A worker calls `step()` at every yield. An agent
# returns to the script, and goes on from there when the script has made the step.
Steps = Generator[None, None, T]


def run_steps(work: Steps[T], step: Callable[[], object]) -> T:
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as done:
                return done.value
            step()


class Timer:
    def __init__(
        self,
        device: Device,
        latency: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.every: dict[str, int] = {}  # the periodic phases declared or seen so far
        self._device, self._latency, self._clock = device, latency, clock
        self._mark = device.mark
        self._log: list[tuple[str | None, int, Any]] = []  # entered phase or None, step, mark
        self._streams: list[tuple[str, list[Any]]] = []  # item, marks of its start and arrivals
        self._index = 0
        self._entering = ""
        self._marks_all = True
        self._has_phases = False
        self.steps_run = 0

    def time(self, steps: int, lead_in: int = 0, split: bool = True) -> Steps[Slice]:
        """One slice. Periodic work is taken out of `step_ms` and listed in `periodic_ms`."""
        headline_marks = split and not self._device.marks_wait
        blocks = [(yield from self._block(lead_in, marks_all=False))] if lead_in else []
        timed = yield from self._block(steps, headline_marks)
        if lead_in:
            timed.lead_in_ms = blocks[0].calls_ms or blocks[0].steps_ms or []
        blocks.append(timed)
        if split and not headline_marks and self._has_phases:
            blocks.append((yield from self._block(steps, marks_all=True)))
            # Its marks drain the queue, so the host and the device overlap less than in `timed`.
            timed.phase_pass_ms = blocks[-1].step_ms
        periodic: dict[str, list[float]] = defaultdict(list)
        for block in blocks:
            for name, samples in block.periodic_ms.items():
                periodic[name] += samples
        timed.phases_ms, timed.periodic_ms = blocks[-1].phases_ms, dict(periodic)
        timed.streams_ms = blocks[-1].streams_ms
        return timed

    def _block(self, steps: int, marks_all: bool) -> Steps[Slice]:
        synchronize, clock = self._device.synchronize, self._clock
        self._log, self._streams, self._marks_all = [], [], marks_all
        ends, mark = [], self._mark
        keeps_steps = not (self._latency or self._device.marks_wait) and 1 < steps <= _MOST_KEPT
        self._device.release_marks()
        phases.listener, phases.stream_listener = self._phase, self._stream
        try:
            synchronize()
            marks = [mark()] if keeps_steps else []
            start = clock()
            for self._index in range(steps):
                yield
                if self._latency:
                    synchronize()
                    ends.append(clock())
                elif keeps_steps:
                    marks.append(mark())
            if not self._latency:
                synchronize()
                ends.append(clock())
        finally:
            phases.listener = phases.stream_listener = None
        regular, periodic = self._split()
        rare = sum(ms for by_step in periodic.values() for ms in by_step.values())
        block = Slice(
            steps,
            step_ms=(1000 * (ends[-1] - start) - rare) / steps,
            phases_ms={name: total / steps for name, total in regular.items()},
            periodic_ms={name: list(by_step.values()) for name, by_step in periodic.items()},
            first_step=self.steps_run,
            streams_ms=self._stream_waits(),
        )
        self.steps_run += steps
        if self._latency:
            block.calls_ms = [1000 * (b - a) for a, b in pairwise([start, *ends])]
        elif keeps_steps:
            block.steps_ms = [1000 * self._device.elapsed(*pair) for pair in pairwise(marks)]
            for by_step in periodic.values():
                for index, ms in by_step.items():
                    block.steps_ms[index] -= ms
            block.steps_ms = [round(ms, 5) for ms in block.steps_ms]
        elif steps == 1:
            block.steps_ms = [block.step_ms]
        return block

    def _phase(self, name: str, every: int) -> AbstractContextManager[object]:
        if is_compiling():  # a mark would break the graph
            return _UNMARKED
        name = str(name)
        if every > 1:
            self.every[name] = every
        elif name not in self.every:
            self._has_phases = True
            if not self._marks_all:
                return _UNMARKED
        self._entering = name
        return self

    def _stream(self, item: str) -> Callable[[], None] | None:
        self._has_phases = True
        if not self._marks_all:
            return None
        marks = [self._mark()]
        self._streams.append((item, marks))
        return lambda: marks.append(self._mark())

    def _stream_waits(self) -> dict[str, list[list[float]]]:
        waits: dict[str, list[list[float]]] = {}
        for item, marks in self._streams:
            each = [round(1000 * self._device.elapsed(*pair), 4) for pair in pairwise(marks)]
            waits.setdefault(item, []).append(each)
        return waits

    def __enter__(self) -> None:
        self._log.append((self._entering, self._index, self._mark()))

    def __exit__(self, *error: object) -> None:
        self._log.append((None, self._index, self._mark()))

    def _split(self) -> tuple[dict[str, float], dict[str, dict[int, float]]]:
        """Milliseconds in each regular phase, and in each periodic one by step."""
        regular: dict[str, float] = defaultdict(float)
        periodic: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        inside: list[str] = []
        previous = None
        for entered, index, mark in self._log:
            if inside:
                spent = 1000 * self._device.elapsed(previous, mark)
                # Whatever runs inside periodic work is as rare as it is.
                if rare := [name for name in inside if name in self.every]:
                    periodic[rare[-1]][index] += spent
                else:
                    regular[inside[-1]] += spent
            inside = inside[:-1] if entered is None else [*inside, entered]
            previous = mark
        return regular, periodic


def trace(device: Device, steps: int, path: str | None) -> Steps[list[Operator]]:
    """Profile `steps` steps, write the trace to any `path`, and list the costliest operators."""
    marked = {"step"}

    def mark(name: str, every: int) -> Any:
        marked.add(name)
        return record_function(name)

    phases.listener = mark
    try:
        with profile(activities=device.profiler_activities) as profiler:
            for _ in range(steps):
                with record_function("step"):
                    yield
            device.synchronize()
    finally:
        phases.listener = None
    if path is not None:
        profiler.export_chrome_trace(path)
    # On a GPU a kernel's time is also its operator's, so list the operators alone.
    costs = [
        (device.operator_time_us(event), event)
        for event in profiler.key_averages()
        if event.key not in marked and event.device_type == DeviceType.CPU
    ]
    total = sum(cost for cost, _ in costs)
    return [
        Operator(event.key, event.count / steps, self_ms=cost / steps / 1000, share=cost / total)
        for cost, event in sorted(costs, key=lambda pair: -pair[0])[:OPERATORS]
        if cost > 0
    ]
