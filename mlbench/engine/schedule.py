"""The order of work: each baseline's points are probed, grouped and timed a handful at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from mlbench.engine import budget
from mlbench.engine.alone import Runner, task_difference
from mlbench.engine.capacity import Capacity
from mlbench.engine.measurement import Measurement
from mlbench.engine.pool import Pool
from mlbench.engine.rounds import Crowded, Group
from mlbench.errors import Failure
from mlbench.point import Point

MOST_BESIDE_BASELINE = 5
_SHARED_SETTINGS = ("seconds", "interval", "sets", "steps")  # a group has one of each


class Scheduler:
    """`on_done` gets each point once. `on_progress` gets what is running and the seconds left."""

    def __init__(
        self,
        pool: Pool,
        gpus: Sequence[dict[str, Any]],
        folder_of: Callable[[Point], Path],
        on_done: Callable[[Measurement], None],
        on_progress: Callable[[str, float | None], None],
    ) -> None:
        self._capacity = Capacity(gpus)
        self._runner = Runner(pool, self._capacity)
        self._folder_of, self._on_done, self._on_progress = folder_of, on_done, on_progress
        self._open: dict[Point, Measurement] = {}
        self._total = 0
        self._start = time.monotonic()

    def measure(self, points: Sequence[Point]) -> None:
        """A baseline that is not among `points` is timed beside them, and not reported."""
        families: dict[Point, list[Measurement]] = defaultdict(list)
        for point in points:
            measurement = Measurement(point, self._folder_of(point), point.failure)
            if point.failure:
                self._on_done(measurement)
                continue
            self._open[point] = measurement
            families[point.baseline or point].extend([measurement] if point.baseline else [])
        self._total, self._start = len(self._open), time.monotonic()
        for point, members in families.items():
            baseline = self._open.get(point)
            baseline = baseline or Measurement(point, members[0].folder, point.failure)
            self._measure_family(baseline, members)

    def unfinished(self) -> list[Measurement]:
        return list(self._open.values())

    def _measure_family(self, baseline: Measurement, members: list[Measurement]) -> None:
        with self._alone(baseline):
            if not baseline.failure:
                self._runner.probe(baseline)
                compared = any(not task_difference(baseline, member) for member in members)
                if "output" in baseline.probe["offers"] and (
                    compared or baseline.probe["always_drift"]
                ):
                    self._runner.save_output(baseline)
        for handful in _handfuls(members):
            for member in handful:
                member.baseline = baseline
                with self._alone(member):
                    self._runner.probe(member)
                    self._runner.compare_output(member, baseline)
            for group in self._groups(baseline, [m for m in handful if not m.failure]):
                self._time(baseline, group)
        if baseline.point in self._open:
            self._time(baseline, [])
        self._runner.forget(baseline)

    @contextmanager
    def _alone(self, measurement: Measurement) -> Iterator[None]:
        self._report(f"probing {measurement.point.title}")
        began = time.monotonic()
        try:
            yield
        except Failure as failure:
            measurement.failure = failure
            self._finish(measurement)
        measurement.spent_s = time.monotonic() - began

    def _groups(self, baseline: Measurement, members: list[Measurement]) -> list[list[Measurement]]:
        def slow(measurement: Measurement) -> bool:
            """Whether it would use up the rounds of the others."""
            limit = max(measurement.settings["seconds"], 0 if base is None else base.floor_s)
            return measurement.pace.floor_s > 3 * limit

        base = None if baseline.failure else baseline.pace
        beside = [] if baseline.failure else [baseline]
        groups: list[list[Measurement]] = []
        for member in members:
            for group in groups:
                if slow(group[0]) == slow(member) and self._capacity.fit_together(
                    [*beside, *group, member]
                ):
                    group.append(member)
                    break
            else:
                groups.append([member])
        return groups

    def _time(self, baseline: Measurement, members: list[Measurement], loose: bool = False) -> None:
        everyone = [m for m in (baseline, *members) if not m.failure]
        if not everyone:
            return
        new = [m for m in everyone if m.point in self._open]
        titles = everyone[-1].point.title if len(new) == 1 else f"{len(new)} points"
        group = Group(
            everyone,
            loose or not self._capacity.fit_together(everyone),
            self._runner,
            self._capacity,
            self._finish,
            lambda what, seconds: self._report(f"timing {titles}, {what}", new, seconds),
        )
        for measurement in new:
            measurement.timing = group.timings[measurement]
            measurement.baseline_timing = group.timings.get(baseline)
        try:
            group.measure(sum(m.settings["seconds"] - m.spent_s for m in new))
        except Crowded:
            half = len(members) // 2
            for part in filter(None, (members[:half], members[half:])):
                self._time(baseline, part, loose=not half)
        self._report("saving", new)
        for measurement in new:
            self._finish(measurement)

    def _finish(self, measurement: Measurement) -> None:
        if measurement.point in self._open:
            self._on_done(measurement)
            del self._open[measurement.point]
            if measurement.baseline:
                self._runner.forget(measurement)

    def _report(self, what: str, timing: Sequence[Measurement] = (), seconds: float = 0) -> None:
        """Points not yet probed are expected to take as long as the others have."""
        waiting = 0
        for measurement in self._open.values():
            if not measurement.probe:
                waiting += 1
            elif measurement not in timing:
                allowed = measurement.settings["seconds"] - measurement.spent_s
                seconds += max(allowed, measurement.pace.floor_s)
        if known := self._total - waiting:
            seconds += waiting * (time.monotonic() - self._start + seconds) / known
        self._on_progress(what, seconds if known else None)


def _handfuls(members: list[Measurement]) -> Iterator[list[Measurement]]:
    alike = defaultdict(list)
    for member in members:
        alike[tuple(member.settings[key] for key in _SHARED_SETTINGS)].append(member)
    for kind in alike.values():
        rest = iter(kind)
        for size in budget.spread(len(kind), math.ceil(len(kind) / MOST_BESIDE_BASELINE)):
            yield list(islice(rest, size))
