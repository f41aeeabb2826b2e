"""The order of work: each baseline's points are probed, grouped and timed, a few at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from mlbench.core.point import Point
from mlbench.core.protocol import Failure
from mlbench.engine import budget
from mlbench.engine.group import Group, GroupOutOfMemory
from mlbench.engine.measurement import Measurement
from mlbench.engine.probing import Prober, differing_task_key
from mlbench.engine.script_drift import ScriptDrift
from mlbench.engine.starting import Starter
from mlbench.engine.watching import watch_lines
from mlbench.engine.whole_run import WholeRun
from mlbench.launch import host
from mlbench.results.schema import MeasuredRecord

MAX_GROUP_SIZE = 5  # beside the baseline


class Scheduler:
    """`on_done` gets each point once. `on_progress` gets what is running and the seconds left."""

    def __init__(
        self,
        starter: Starter,
        folder_of: Callable[[Point], Path],
        on_done: Callable[[Measurement], None],
        on_progress: Callable[[str, float | None], None],
        is_explained: Callable[[Measurement], bool],
    ) -> None:
        self._is_explained = is_explained
        self._starter, self._prober = starter, Prober(starter)
        self._drift = ScriptDrift(starter)
        self._folder_of, self._on_done, self._on_progress = folder_of, on_done, on_progress
        self._open: dict[str, Measurement] = {}
        self._total = 0
        self._start = host.now()

    def measure(
        self,
        points: Sequence[Point],
        only_if_paired: Collection[str],
        earlier: Mapping[str, MeasuredRecord],
    ) -> None:
        """Measure the points. A baseline that is not among them is timed too, and not reported.

        The ids in `only_if_paired` have times already, and are dropped if their baseline fails.
        New sets are added to those of the `earlier` records, by id.
        """
        baselines: dict[str, Point] = {}
        members: dict[str, list[Measurement]] = defaultdict(list)
        for point in points:
            measurement = Measurement(point, self._folder_of(point), point.failure)
            if point.failure:
                self._on_done(measurement)
                continue
            measurement.earlier = earlier.get(point.id)
            self._open[point.id] = measurement
            baseline = point.baseline or point
            baselines[baseline.id] = baseline
            if point.baseline:
                members[baseline.id].append(measurement)
        self._total, self._start = len(self._open), host.now()
        for key, point in baselines.items():
            own = self._open.get(key) or Measurement(point, members[key][0].folder, point.failure)
            try:
                self._measure_against(own, members[key], only_if_paired)
            finally:
                self._starter.end_kept()

    def unfinished(self) -> list[Measurement]:
        return list(self._open.values())

    def _measure_against(
        self, baseline: Measurement, members: list[Measurement], only_if_paired: Collection[str]
    ) -> None:
        if not baseline.failure:
            self._probe_baseline(baseline, members)
        if baseline.failure:
            dropped = [member for member in members if member.point.id in only_if_paired]
            members = [member for member in members if member not in dropped]
            for member in dropped:
                del self._open[member.point.id]
        for batch in _batches(members):
            for member in batch:
                member.baseline = baseline
                with self._probing(member):
                    self._prober.probe(member)
                    self._prober.examine_member(member, baseline)
            probed = [m for m in (baseline, *batch) if not m.failure]
            if not self._fit(probed):
                self._starter.end_kept()
            for group in self._groups(baseline, [m for m in batch if not m.failure]):
                self._time(baseline, group)
        if baseline.point.id in self._open:
            self._time(baseline, [])
        self._prober.clear_scratch(baseline)

    def _probe_baseline(self, baseline: Measurement, members: list[Measurement]) -> None:
        with self._probing(baseline):
            self._prober.probe(baseline)
            if reference := baseline.point.drift_reference:
                self._prober.examine_against(baseline, reference)
                return
            probe = baseline.probed.probe
            compared = any(
                not (member.point.drift_reference or differing_task_key(baseline, member))
                for member in members
            )
            wanted = probe.has_output and (compared or probe.always_drift)
            self._prober.examine_baseline(baseline, save_output=wanted)

    @contextmanager
    def _probing(self, measurement: Measurement) -> Iterator[None]:
        """Show that the point is being probed, and end it if that fails."""
        self._show_progress(f"probing {measurement.point.title}")
        try:
            yield
        except Failure as failure:
            measurement.failure = failure
            self._starter.end_kept(measurement)
            self._finish(measurement)

    def _groups(self, baseline: Measurement, members: list[Measurement]) -> list[list[Measurement]]:
        """Those that fit together. Slow points keep apart, or they would use up all the rounds."""
        beside = [] if baseline.failure else [baseline]
        baseline_s = sum(m.probed.pace.floor_s for m in beside)

        def is_slow(member: Measurement) -> bool:
            return member.probed.pace.floor_s > 3 * max(member.budget_s, baseline_s)

        groups: list[list[Measurement]] = []
        for member in members:
            for group in groups:
                fits = self._fit([*beside, *group, member])
                if fits and is_slow(group[0]) == is_slow(member):
                    group.append(member)
                    break
            else:
                groups.append([member])
        return groups

    def _time(self, baseline: Measurement, members: list[Measurement], loose: bool = False) -> None:
        everyone = [m for m in (baseline, *members) if not m.failure]
        new = [m for m in everyone if m.point.id in self._open]
        if not new:
            return
        titles = everyone[-1].point.title if len(new) == 1 else f"{len(new)} points"
        group = Group(
            everyone,
            loose or not self._fit(everyone),
            self._starter,
            self._finish,
            lambda what, seconds: self._show_progress(f"timing {titles}, {what}", new, seconds),
        )
        for measurement in new:
            measurement.timing = group.timings[measurement]
            measurement.baseline_timing = group.timings.get(baseline)
        try:
            began = host.now()
            group.measure(sum(m.budget_s for m in new), sum(m.probing_s for m in new))
            spent_s = min(host.now() - began, sum(m.budget_s for m in new))
            self._show_progress(f"checking the later steps of {titles}", new)
            whole = WholeRun(
                self._starter, self._prober, group.timings, group.in_step, self._finish
            )
            whole.complete(group.turns)
            for measurement in new:
                if measurement.first_steps and not measurement.failure:
                    self._drift.find(measurement, is_compared=bool(members))
            compared = [m for m in new if m.baseline and not m.failure]
            if (compared or not members) and any(map(self._is_explained, new)):
                self._show_progress(f"watching the lines of {titles}", new)
                watch_lines(self._starter, group.timings, group.in_step, spent_s)
        except GroupOutOfMemory:
            self._starter.end_kept()
            half = len(members) // 2
            for part in filter(None, (members[:half], members[half:])):
                self._time(baseline, part, loose=not half)
        self._show_progress("saving", new)
        for measurement in new:
            self._finish(measurement)

    def _fit(self, group: list[Measurement]) -> bool:
        return self._starter.capacity.fit_together(group, alive=self._starter.kept)

    def _finish(self, measurement: Measurement) -> None:
        if measurement.point.id in self._open:
            self._on_done(measurement)
            del self._open[measurement.point.id]
            if measurement.baseline:
                self._prober.clear_scratch(measurement)

    def _show_progress(
        self, what: str, being_timed: Sequence[Measurement] = (), seconds: float = 0
    ) -> None:
        """Say what runs, and the time left. Unprobed points should take as long as the others."""
        waiting = 0
        for measurement in self._open.values():
            if not measurement.findings:
                waiting += 1
            elif measurement not in being_timed:
                allowed = measurement.budget_s - measurement.probing_s
                seconds += max(allowed, measurement.findings.pace.floor_s)
        if known := self._total - waiting:
            seconds += waiting * (host.now() - self._start + seconds) / known
        self._on_progress(what, seconds if known else None)


def _batches(members: list[Measurement]) -> Iterator[list[Measurement]]:
    """Even lots of at most MAX_GROUP_SIZE points that agree on how long to measure."""
    alike = defaultdict(list)
    for member in members:
        asked = member.point.measure
        alike[asked["seconds"], asked["interval"], asked["sets"], asked["steps"]].append(member)
    for kind in alike.values():
        rest = iter(kind)
        for size in budget.spread(len(kind), math.ceil(len(kind) / MAX_GROUP_SIZE)):
            yield list(islice(rest, size))
