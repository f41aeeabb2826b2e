"""Which commit made the step slower, or larger? Halve the range, and end with `why`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.engine.epochs import has_telling_end
from mlbench.modes.bisect.answer import bisect_table
from mlbench.modes.bisect.history import EXAMPLE, Bisection, History, bisection_in
from mlbench.modes.bisect.search import Comparison, Level
from mlbench.plan.points import Planner
from mlbench.plan.request import Override, Request
from mlbench.report.table import Table, table
from mlbench.results.metrics import metrics
from mlbench.results.rows import Result
from mlbench.results.schema import MeasuredRecord
from mlbench.run.session import Mode, Session

_HELP = f"""\
Find the commits that made the step slower, and name the lines that did it.

usage: python -m mlbench bisect GOOD..BAD [key=value ...] [-- train.py arguments]

The keys are a sweep's (see python -m mlbench --help), each with one value.

  bisect.metric=memory  look for a larger peak, and not for a longer step
  measure.seconds=20    the budget of the last comparison. The others start with less

Example:
  {EXAMPLE}"""
_PEAKS_AGREE = 0.005  # a peak has no interval, and repeats to within this share


class Bisect(Mode):
    name, help, needs_words = "bisect", _HELP, True
    grid: History

    def make_grid(self, request: Request) -> History:
        return History(request)

    def run(self, session: Session) -> None:
        # It stays open, since each commit is planned only once the search has chosen it.
        with session.planner() as planner:
            _Bisector(self.grid, session, planner).run()

    def conclude(self, session: Session, results: list[Result]) -> tuple[list[Result], bool]:
        if (state := bisection_in(session.folder.manifest)) is None:
            return [], False
        search = state.search()
        return results, search.whole is not None and not (search.next() or search.unclear())

    @staticmethod
    def table(results: Sequence[Result]) -> Table:
        state = bisection_in(results[0].manifest)
        return table(results) if state is None else bisect_table(results, state)


class _Bisector:
    def __init__(self, history: History, session: Session, planner: Planner) -> None:
        self._history, self._session, self._planner = history, session, planner
        self._commits, self._folder = history.commits, session.folder
        self._points: dict[int, Point] = {}
        self._refused: dict[str, str] = {}
        ends = [point for at in (0, len(self._commits) - 1) if (point := self._point(at))]
        if not ends:
            raise UserError(self._refused[self._commits[-1].hash])
        state = self._state = Bisection(
            metric=history.metric,
            seconds=ends[0].measure["seconds"],
            commits=self._commits,
            first_point=ends[0].id,
        )
        if earlier := bisection_in(self._folder.earlier):
            if (earlier.first_point, earlier.metric) != (state.first_point, state.metric):
                raise UserError(
                    f"{self._folder.path} holds a search from another commit, or with other keys. "
                    "Give another hydra.sweep.dir."
                )
            if earlier.levels:  # or else what broke may be the environment, and mended by now
                self._state = msgspec.structs.replace(
                    earlier, seconds=state.seconds, commits=state.commits
                )
        self._recorder = session.accept(ends)
        self._save()

    def run(self) -> None:
        with self._session.on_devices(self._session.points, self._recorder):
            while wanted := self._state.search().next():
                self._compare(wanted)
                self._save()

    def _compare(self, wanted: Comparison) -> None:
        baseline, point = self._point(wanted.against), self._point(wanted.commit)
        if baseline is None or point is None:
            return
        commit, against = self._commits[wanted.commit], self._commits[wanted.against]
        self._session.progress.say(f"{commit.title} against {against.short}")
        baseline, point = self._brief(baseline, wanted), self._brief(point, wanted)
        point = replace(point, baseline=baseline, is_explained=wanted.is_pair)
        saved = self._folder.records()
        has_row = baseline.id in saved and saved[baseline.id].status == "ok"
        points = [point] if has_row else [baseline, point]
        for one in points:
            self._session.reserve(one, self._recorder)
        self._recorder.measure(points, self._session.launcher, saved, afresh=True)

        record, state = self._folder.record(point.id), self._state
        assert record is not None and record.baseline is not None
        if record.baseline.reason:
            state.broken[against.hash] = record.baseline.reason
            if wanted.against == 0 or not wanted.is_pair:
                state.levels.clear()
        if not isinstance(record, MeasuredRecord):
            state.broken[commit.hash] = f"{record.status}: {record.reason}"
        elif not record.baseline.reason:
            if not state.levels and record.paired_timing:  # these are the ends of the range
                timings = record.timing, record.paired_timing
                state.has_telling_ends = any(t.unseen or has_telling_end(t) for t in timings)
            known = state.pairs if wanted.is_pair else state.levels
            known[commit.hash] = self._level(record, wanted.seconds)

    def _brief(self, point: Point, wanted: Comparison) -> Point:
        is_memory = self._state.metric == "memory"
        point = point.brief(wanted.seconds, is_memory, is_memory or self._state.has_telling_ends)
        return replace(point, drift_reference=point)  # so that it is compared with nothing

    def _level(self, record: MeasuredRecord, seconds: float) -> Level:
        row = metrics(record)
        if self._state.metric == "memory":
            ratio = row.get("memory_ratio")
            return Level(ratio or 1, _PEAKS_AGREE if ratio else None, seconds)
        ratio, low, high = (row.get(name) for name in ("ratio", "ratio_low", "ratio_high"))
        if low is None or high is None:
            return Level(ratio or 1, None, seconds)
        return Level(math.sqrt(low * high), math.log(high / low) / 2, seconds)

    def _point(self, at: int) -> Point | None:
        """None for a commit that the planner refuses, as when it lacks the class."""
        commit = self._commits[at]
        if at not in self._points and commit.hash not in self._refused:
            try:
                revision = Override("env.revision", commit.hash)
                point = self._planner.point(self._history.cells[0], [revision])
                self._points[at] = replace(point, index=at, title=commit.short)
            except UserError as error:
                self._refused[commit.hash] = str(error)
        return self._points.get(at)

    def _save(self) -> None:
        state, manifest = self._state, self._folder.manifest
        state.broken |= self._refused
        culprits = (self._point(stretch.end) for stretch in state.search().culprits())
        manifest.marks = {"culprit": [point.id for point in culprits if point]}
        manifest.state = msgspec.to_builtins(state)
        self._folder.save_manifest()


MODE = Bisect
