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
_OTHER_STREAMS = 1.05  # a block's time by the host's clock, over that by the device's marks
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
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.every: dict[str, int] = {}  # the periodic phases declared or seen so far
        self._device, self._latency, self._clock = device, latency, clock or time.perf_counter
        self._mark = device.mark
        self._log: list[tuple[str | None, int, Any]] = []  # entered phase or None, step, mark
        self._streams: list[tuple[str, list[Any]]] = []  # item, marks of its start and arrivals
        self._index = 0
        self._entering = ""
        self._marks_all = True
        self._has_phases = False
        self._uses_clock = latency or device.marks_wait
        self._epoch_starts: list[int] = []
        self.steps_run = 0
        self.tally: Callable[[], dict[str, float]] = dict  # a script's running totals

    def time(self, steps: int, lead_in: int = 0, split: bool = True) -> Steps[Slice]:
        """One slice. Periodic work is taken out of `step_ms` and listed in `periodic_ms`."""
        headline_marks = split and not self._device.marks_wait
        timed = yield from self._block(steps, lead_in, headline_marks)
        if split and not headline_marks and self._has_phases:
            # Its marks drain the queue, so the host and the device overlap less than in `timed`.
            phased = yield from self._block(steps, 0, marks_all=True)
            timed.phase_pass_ms, timed.phases_ms = phased.step_ms, phased.phases_ms
            timed.streams_ms = phased.streams_ms
            for name, samples in phased.periodic_ms.items():
                timed.periodic_ms.setdefault(name, []).extend(samples)
        return timed

    def note_epoch_start(self) -> None:
        self._epoch_starts.append(self.steps_run + self._index)

    def _block(self, steps: int, lead_in: int, marks_all: bool) -> Steps[Slice]:
        """The lead-in fills a GPU's queue, so the timed steps overlap as they do in a long run."""
        device = self._device
        self._log, self._streams, self._epoch_starts = [], [], []
        self.steps_run += lead_in
        device.release_marks()
        phases.listener, phases.stream_listener = self._phase, self._stream
        try:
            device.synchronize()
            began, self._marks_all = self._clock(), False
            leading = yield from self._run(range(-lead_in, 0))
            before, self._marks_all = self.tally(), marks_all
            stamps = yield from self._run(range(steps))
            if not self._uses_clock:
                device.synchronize()
            whole_ms = 1000 * (self._clock() - began)
        finally:
            phases.listener = phases.stream_listener = None
        times = [*self._milliseconds(leading), *self._milliseconds(stamps)]
        if whole_ms > _OTHER_STREAMS * sum(times) + 1:  # the events missed another stream's work
            times = [whole_ms / len(times)] * len(times)
        calls_ms = times[lead_in:]
        regular, periodic = self._split()
        for by_step in periodic.values():
            for index, ms in by_step.items():
                times[lead_in + index] -= ms
        block = Slice(
            steps,
            step_ms=sum(times[lead_in:]) / steps,
            phases_ms={name: total / steps for name, total in regular.items()},
            periodic_ms={name: list(by_step.values()) for name, by_step in periodic.items()},
            first_step=self.steps_run,
            streams_ms=self._stream_waits(),
            holds={name: total - before.get(name, 0) for name, total in self.tally().items()},
            epoch_starts=self._epoch_starts,
        )
        self.steps_run += steps
        # Where marks wait, a step's own time is only the host's, unless it ends the block.
        is_telling = steps <= _MOST_KEPT and (steps == 1 or not device.marks_wait)
        if self._latency:
            block.lead_in_ms, block.calls_ms = times[:lead_in], calls_ms
        elif is_telling or block.epoch_starts:
            times = [round(ms, 5) for ms in times]
            block.lead_in_ms, block.steps_ms = times[:lead_in], times[lead_in:]
        return block

    def _run(self, indices: range) -> Steps[list[Any]]:
        """A stamp from before the first step, and one from after each."""
        if not indices:
            return []
        stamp = self._clock if self._uses_clock else self._mark
        stamps = [stamp()]
        for self._index in indices:
            yield
            if self._latency:
                self._device.synchronize()
            stamps.append(stamp())
        if self._uses_clock and not self._latency:
            self._device.synchronize()
            stamps[-1] = stamp()
        return stamps

    def _milliseconds(self, stamps: list[Any]) -> list[float]:
        if self._uses_clock:
            return [1000 * (end - start) for start, end in pairwise(stamps)]
        return [1000 * self._device.elapsed(*pair) for pair in pairwise(stamps)]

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
