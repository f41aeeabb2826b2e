"""Running trials into the folder, and reading its records as the search's trials.

Every trial is paired with one anchor, so that scores from different minutes can be compared. That
is the baseline, or if the baseline does not run, the first setting that does.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from mlbench.core.contract import ColumnStyle
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.engine import capacity
from mlbench.launch import host
from mlbench.launch.server import OutOfTime
from mlbench.modes.tune.search import Setting, Trial
from mlbench.modes.tune.space import Candidates, Space
from mlbench.modes.tune.state import Attempt, Drift, Tuning, is_latency, speedup
from mlbench.results.schema import MeasuredRecord, Record
from mlbench.run import resume
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder
from mlbench.run.session import Session

NONE = Drift(value=0)
_DEFAULT_COLUMN = "drift_rel"
_NOTHING = "the workload has no output() to compare, or its drift() gives no number"
_REPORT_S, _REPORT_SHARE = 8, 0.1  # what is kept back for writing the report, at most


class Clock(Progress):
    """The engine's `Progress`, since that is what the parent calls while a worker runs."""

    def __init__(self, seconds: float, shown: Progress) -> None:
        self.seconds, self._shown = seconds, shown
        self.end = host.now() + seconds - min(_REPORT_S, _REPORT_SHARE * seconds)
        self.on_record: Callable[[Record], None] = lambda record: None
        self._stop: float | None = None

    @contextmanager
    def stopping_at(self, moment: float) -> Iterator[None]:
        """Leave the block, and end its workers, if one of them still runs at that moment."""
        self._stop = moment
        try:
            with suppress(OutOfTime):
                yield
        finally:
            self._stop = None

    def refresh(self) -> None:
        self._shown.refresh()
        if self._stop is not None and host.now() > self._stop:
            raise OutOfTime

    def update(self, what: str, seconds_left: float | None) -> None:
        self._shown.update(what, max(0, self.end - host.now()))

    def say(self, text: str) -> None:
        self._shown.say(text)

    def finished(self, title: str, record: Record) -> None:
        self.on_record(record)
        self._shown.finished(title, record)


class Effort(NamedTuple):
    """How a wave of trials is timed."""

    seconds: float  # for each
    stop: float  # the moment at which the unfinished ones are ended
    sets: int | None = None
    is_final: bool = False


class Trials:
    """`cap_bytes` is the memory that a trial is expected to have, which only guides the guesses."""

    def __init__(
        self,
        space: Space,
        candidates: Candidates,
        session: Session,
        recorder: Recorder,
        clock: Clock,
        tuning: Tuning,
        cap_bytes: float,
    ) -> None:
        self._space, self._candidates, self._tuning = space, candidates, tuning
        self._recorder, self._folder, self._session = recorder, recorder.folder, session
        self._clock, self._cap_bytes = clock, cap_bytes
        self.records: dict[Setting, Record] = {}
        self.baseline_record: Record | None = None
        self.anchor: Point | None = None
        self._refused: set[Setting] = set()
        self._running: dict[str, tuple[Setting | None, Point, Effort]] = {}
        self._saved = self._folder.records()
        resume.delete_unplanned(self._folder, self._saved, [])
        self._take_up_earlier()

    @property
    def is_batch(self) -> bool:
        """Whether the size is a batch's. Unless its name says so, the counts must show it."""
        if self._space.is_named_batch or not self._space.sizes:
            return self._space.is_named_batch
        first: dict[tuple[int, ...], MeasuredRecord] = {}
        verdicts = []
        for setting, record in self.measured().items():
            other = first.setdefault(setting.variant, record)
            if other is not record or not record.counts or is_latency(record):
                verdicts.append(other.counts != record.counts)
        return any(verdicts) or not verdicts

    @property
    def batch_key(self) -> str | None:
        return self._space.size_key if self._space.is_named_batch else None

    def measured(self) -> dict[Setting, MeasuredRecord]:
        return {
            s: record for s, record in self.records.items() if isinstance(record, MeasuredRecord)
        }

    def all(self) -> dict[Setting, Trial]:
        """Without those whose drift was not taken as the limit now needs it."""
        trials = dict.fromkeys(self._refused, Trial("failed"))
        has_limit, is_batch = self._tuning.max_drift is not None, self.is_batch
        for setting, record in self.records.items():
            attempt = self._tuning.attempts[record.id]
            if not isinstance(record, MeasuredRecord) or not attempt.scores:
                trials[setting] = Trial("oom" if record.status == "oom" else "failed")
            elif (
                not has_limit
                or attempt.reference == self._candidates.reference(setting, is_batch).id
            ):
                allowed = not has_limit or is_within(self.drift(setting), self._tuning.max_drift)
                trials[setting] = Trial(
                    "ok" if allowed else "drifts",
                    fmean(attempt.scores[1:] or attempt.scores),  # the first chose it, and flatters
                    self._used_bytes(setting) / self._cap_bytes,
                    has_raced=len(attempt.scores) > 1,
                )
        return trials

    def _used_bytes(self, setting: Setting) -> int:
        """What the cap is held against: on a CPU, all that the process added."""
        record = self.records[setting]
        assert isinstance(record, MeasuredRecord)
        memory, is_host = record.memory, self._candidates.point(setting).device_kind.is_host
        in_process = (memory.process_bytes or 0) if is_host else 0
        return max(memory.startup_peak_bytes, memory.peak_bytes, in_process)

    def is_final(self, setting: Setting) -> bool:
        return self._tuning.attempts[self.records[setting].id].is_final

    def drift(self, setting: Setting) -> Drift:
        """At its own size, or if the outputs did not fit there, at the nearest size below."""
        measured = self.measured()
        if self._candidates.reference(setting, self.is_batch).id == measured[setting].id:
            return NONE
        own = drift_of(measured[setting], self._space.tune["drift"])
        if self.is_batch and capacity.blames_memory(own.reason or ""):
            for other in sorted(measured, reverse=True):
                if other.variant == setting.variant and other.position < setting.position:
                    found = drift_of(measured[other], self._space.tune["drift"])
                    if found.value is not None:
                        size = self._space.title(self._candidates.values(other)[:1])
                        return msgspec.structs.replace(found, at=size)
        return own

    def run_baseline(self, effort: Effort) -> None:
        if self.baseline_record is None:
            baseline = self._candidates.baseline
            self._measure([(self._candidates.baseline_setting, baseline)], effort)
            self._take_up_earlier()  # which setting is the anchor was open until now

    def run(self, settings: Sequence[Setting], effort: Effort) -> None:
        """Time them side by side with the anchor. Until there is one, only the first is run."""
        planned = []
        for setting in settings if self.anchor else settings[:1]:
            try:
                planned.append((setting, self._candidates.point(setting)))
            except UserError as error:
                self._refused.add(setting)
                self._tuning.refused[self._candidates.title(setting)] = str(error)
        known = self.all()
        for setting, point in list(planned):
            is_anchor = self.anchor and point.id == self.anchor.id and setting in known
            if is_anchor and len(planned) > 1:  # the others' records will hold its timings
                planned.remove((setting, point))
                self._note(self._tuning.attempts[point.id], 1, effort)
        self._measure(planned, effort)

    def take(self, record: Record) -> None:
        """Enter a record that the engine has just saved."""
        setting, point, effort = self._running[record.id]
        self._saved[record.id] = record
        self._enter(setting, record)
        if setting is None:
            return
        assert point.drift_reference
        attempt = self._tuning.attempts.setdefault(record.id, Attempt(values=[], reference=""))
        attempt.values, attempt.reference = (
            self._candidates.typed(setting),
            point.drift_reference.id,
        )
        found = speedup(record, self.batch_key) if isinstance(record, MeasuredRecord) else None
        if found:
            self._note(attempt, found.value, effort)
        else:
            attempt.scores, attempt.is_final = [], False
        self.save_state()

    def save_state(self) -> None:
        self._tuning.enter_in(self._folder.manifest)
        self._folder.save_manifest()

    def _note(self, attempt: Attempt, score: float, effort: Effort) -> None:
        attempt.is_final = effort.is_final
        if not effort.is_final:
            attempt.scores.append(score)

    def _measure(self, planned: Sequence[tuple[Setting | None, Point]], effort: Effort) -> None:
        known, self._running = self.all(), {}
        anchor = self.anchor and _with_effort(self.anchor, effort)
        for setting, point in planned:
            reference = point
            if setting and (effort.is_final or self._tuning.max_drift is not None):
                reference = self._candidates.reference(setting, self.is_batch)
            if setting not in known and point.id in self._tuning.attempts:
                self._tuning.attempts[point.id].scores = []
            baseline = anchor if anchor and anchor.id != point.id else None
            point = replace(
                _with_effort(point, effort), baseline=baseline, drift_reference=reference
            )
            self._running[point.id] = setting, point, effort
            self._session.reserve(point, self._recorder)
        points = [point for _, point, _ in self._running.values()]
        with self._clock.stopping_at(effort.stop):
            self._recorder.measure(points, self._session.launcher, self._saved, afresh=True)

    def _enter(self, setting: Setting | None, record: Record) -> None:
        if setting:
            self.records[setting] = record
        if record.id == self._candidates.baseline.id:
            self.baseline_record = record
        if self.anchor is None and isinstance(record, MeasuredRecord):
            self.anchor = self._candidates.point(setting) if setting else self._candidates.baseline

    def _take_up_earlier(self) -> None:
        """Enter the folder's trials that hold for this command, the anchor first."""
        baseline = self._candidates.baseline
        earlier: list[tuple[Setting | None, Point]] = []
        for key, attempt in self._tuning.attempts.items():
            try:
                setting = self._candidates.setting_of(attempt.values)
                if setting and self._candidates.point(setting).id == key:
                    earlier.append((setting, self._candidates.point(setting)))
            except UserError:
                continue
        if self._candidates.baseline_setting is None:
            earlier.append((None, baseline))
        earlier = [(s, p) for s, p in earlier if p.id in self._saved and s not in self.records]
        earlier.sort(
            key=lambda one: (one[1].id != baseline.id, bool(self._saved[one[1].id].baseline))
        )
        for setting, point in earlier:
            record = self._saved[point.id]
            if isinstance(record, MeasuredRecord):
                is_scored = setting is None or self._tuning.attempts[point.id].scores
                awaits_baseline = self.baseline_record is None and point.id != baseline.id
                if awaits_baseline or not is_scored:
                    continue
            if _still_holds(record, replace(point, baseline=self.anchor)):
                self._enter(setting, record)


def _still_holds(record: Record, point: Point) -> bool:
    """Under a lower cap, only a trial shows whether the whole process still fits."""
    cap, earlier = (
        c["measure"]["memory_gib"] or float("inf") for c in (point.config, record.config)
    )
    return resume.describes(record, point) and not (record.status == "ok" and cap < earlier)


def _with_effort(point: Point, effort: Effort) -> Point:
    config = copy.deepcopy(point.config)
    config["measure"]["seconds"] = min(point.measure["seconds"], effort.seconds)
    config["measure"]["sets"] = point.measure["sets"] or effort.sets
    return replace(point, config=config)


def drift_of(record: MeasuredRecord, column: str | None) -> Drift:
    """The column's distance from its ideal. By default it is drift_rel, or else the first."""
    columns = [name for name, value in record.drift.items() if value is None or _is_number(value)]
    if not columns:
        return Drift(value=None, reason=record.reasons.get("drift", _NOTHING))
    column = column or (_DEFAULT_COLUMN if _DEFAULT_COLUMN in columns else columns[0])
    if column not in columns:
        reason = f"it has no number called {column}. Give tune.drift one of: {', '.join(columns)}"
        return Drift(value=None, column=column, reason=reason)
    if (value := record.drift[column]) is None:
        reason = record.reasons.get(column) or record.reasons.get("drift", "no reason was given")
        return Drift(value=None, column=column, reason=reason)
    ideal = record.column_styles.get(column, ColumnStyle()).ideal or 0
    return Drift(value=abs(value - ideal), column=column)


def is_within(drift: Drift, limit: float | None) -> bool:
    return limit is None or (drift.value is not None and drift.value <= limit)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
