"""`tune` for a script with no keys: try the changes that may help it, and keep those that do."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec import Struct

from mlbench.core.changes import LOADER_KEYS, OPTIMIZER, PRECISION, as_words
from mlbench.core.point import Point
from mlbench.engine.epochs import has_telling_end
from mlbench.launch import host
from mlbench.modes.tune import advice
from mlbench.modes.tune.advice import Change, Sight, Try
from mlbench.modes.tune.space import Space
from mlbench.modes.tune.trials import Clock
from mlbench.plan.points import Planner
from mlbench.report import text
from mlbench.results import comparison, work
from mlbench.results.metrics import metrics, phase_column
from mlbench.results.reading import state_in
from mlbench.results.schema import Manifest, MeasuredRecord, Record
from mlbench.results.steps import phase_times
from mlbench.run.session import Session

_TRIAL_SHARE, _CONFIRMING_SHARE = 0.025, 0.2  # of tune.seconds


class SpeedUps(Struct, kw_only=True):
    """What the search keeps in `sweep.json`. Points are named by their ids."""

    unchanged: str
    seconds: float
    max_drift: float
    tries: list[Try] = []
    finalists: list[Try] = []  # each round's winners so far, against the unchanged script
    rounds: int = 0  # that are done, with their winners measured again
    untried: list[Change] = []  # in the round that the time ran out in

    @property
    def best(self) -> Try | None:
        """The one with the most changes, unless one with fewer is clearly faster."""
        helping = [one for one in self.finalists if one.helps]
        bound = min((one.estimate.high or 1 for one in helping), default=1)
        return next((one for one in reversed(helping) if (one.estimate.low or 0) <= bound), None)

    def kept(self, finalist: Try) -> list[Try]:
        """The winners that it is made of."""
        winners = advice.winners(self.tries)
        return [one for one in winners if one.change.items() <= finalist.change.items()]

    @property
    def is_finished(self) -> bool:
        return self.rounds == advice.ROUNDS


def speedups_in(manifest: Manifest | None) -> SpeedUps | None:
    return state_in(manifest, "tune", SpeedUps)


class Finder:
    def __init__(self, space: Space, session: Session, planner: Planner, clock: Clock) -> None:
        self._space, self._session, self._planner, self._clock = space, session, planner, clock
        self._folder, self._points = session.folder, dict[str, Point]()
        unchanged, limit = self._point({}), space.tune["max_drift"]
        limit = advice.DEFAULT_DRIFT if limit is None else limit
        self._state = SpeedUps(unchanged=unchanged.id, seconds=clock.seconds, max_drift=limit)
        earlier, record = speedups_in(self._folder.earlier), self._folder.record(unchanged.id)
        is_same = earlier and (earlier.unchanged, earlier.max_drift) == (unchanged.id, limit)
        if earlier and is_same and record and _cap(record) == unchanged.measure["memory_gib"]:
            self._state = msgspec.structs.replace(earlier, seconds=clock.seconds, untried=[])
        self._recorder = session.accept([unchanged], clock)
        self._save()

    def run(self) -> None:
        """Each round's winners are measured again at once, so that a cut search has an answer."""
        state = self._state
        with self._session.on_devices(self._session.points, self._recorder):
            if not self._measured({}):
                self._measure({}, [{}], self._clock.end)
            while self._measured({}) and not state.is_finished:
                self._try_changes()
                is_done = self._confirm() and not state.untried
                state.rounds += is_done
                self._save()
                if not is_done:
                    return

    def _try_changes(self) -> None:
        state, clock = self._state, self._clock
        earlier = [one for one in state.tries if one.round < state.rounds]
        done = [one.change for one in state.tries if one.round == state.rounds]
        base = self._base()
        seen = self._measured(base)
        assert seen is not None
        wave = advice.next_changes(_sight(seen), earlier, self._space.pinned, state.rounds)
        if wave := [change for change in wave if change not in done]:
            clock.say(f"Trying: {'; '.join(map(title_of, wave))}")
        stop = clock.end - _CONFIRMING_SHARE * clock.seconds
        records = self._measure(base, [base | change for change in wave], stop)
        for change, record in zip(wave, records, strict=True):
            if record:
                state.tries.append(self._judged(change, record))
            else:
                state.untried.append(change)
        self._save()

    def _confirm(self) -> bool:
        """The winners together, and if that fails the best alone. False if the time ran out."""
        state = self._state
        winners = [one for one in advice.winners(state.tries) if one.round == state.rounds]
        base = self._base()
        for chosen in (winners, winners[:1]) if winners else ():
            change = base | advice.combined(chosen)
            found = next((one for one in state.finalists if one.change == change), None)
            if found is None:
                self._clock.say(f"Measuring again: {title_of(change)}")
                [record] = self._measure({}, [change], self._clock.end, is_final=True)
                if record is None:
                    return False
                state.finalists.append(found := self._judged(change, record, is_final=True))
            if found is state.best:
                break
        return True

    def _base(self) -> Change:
        """The best of the earlier rounds."""
        earlier = [one for one in self._state.finalists if one.round < self._state.rounds]
        best = msgspec.structs.replace(self._state, finalists=earlier).best
        return best.change if best else {}

    def _measure(
        self, base: Change, wave: Sequence[Change], stop: float, is_final: bool = False
    ) -> list[Record | None]:
        """Beside `base`. None for a point that the time ran out for."""
        if not wave or host.now() >= stop:
            return [None] * len(wave)
        first = self._measured({})
        has_loader_change = any(change.keys() & LOADER_KEYS for change in wave)
        ends_matter = not first or has_loader_change or has_telling_end(first.timing)

        seconds = _TRIAL_SHARE * self._clock.seconds * (2 if is_final else 1)
        if first and first.time_spent:  # a budget also pays for the second start of each point
            seconds += first.time_spent.probe_s

        def planned(change: Change) -> Point:
            point = self._point(change)
            has_cap = is_final and point.measure["memory_gib"] is not None
            return point.brief(
                min(point.measure["seconds"], seconds), has_cap, has_cap or ends_matter
            )

        baseline = planned(base)
        points = [
            replace(planned(one), baseline=baseline) if one != base else baseline for one in wave
        ]
        for point in points:
            self._session.reserve(point, self._recorder)
        records: dict[str, Record] = {}
        self._clock.on_record = lambda record: records.update({record.id: record})
        with self._clock.stopping_at(stop):
            self._recorder.measure(
                points, self._session.launcher, self._folder.records(), afresh=True
            )
        return [records.get(point.id) for point in points]

    def _judged(self, change: Change, record: Record, is_final: bool = False) -> Try:
        found = Try(change=change, round=self._state.rounds, point=record.id)
        row = metrics(record) if isinstance(record, MeasuredRecord) else {}
        if not isinstance(record, MeasuredRecord) or row.get("ratio") is None:
            found.objection = row.get("ratio_reason") or f"{record.status}: {record.reason}"
            return found
        found.ratio = row["ratio"], row["ratio_low"], row["ratio_high"]
        found.memory_ratio, found.drift = row.get("memory_ratio"), record.drift.get("drift_rel")
        if change.keys() == {OPTIMIZER} and not is_final:
            found.phase_gain = _phase_gain(record, "optimizer")
        found.objection = work.why_unlike(record) or self._against_drift(change, record)
        return found

    def _against_drift(self, change: Change, record: MeasuredRecord) -> str | None:
        """Where it is unknown, a change stands if it keeps the precision, or has passed alone."""
        limit, drift = self._state.max_drift, record.drift.get("drift_rel")
        if drift is not None:
            is_within = drift <= limit + (record.drift.get("drift_own") or 0)
            return (
                None
                if is_within
                else f"its drift of {text.number(drift)} is over tune.max_drift={limit:g}"
            )
        why = record.reasons.get("drift", "the script has no loss or output to compare")
        passed = [
            one.change for one in self._state.tries if one.drift is not None and not one.objection
        ]
        is_vetted = PRECISION not in change or {PRECISION: change[PRECISION]} in passed
        return None if is_vetted and "not finite" not in why else f"its drift is unknown: {why}"

    def _point(self, change: Change) -> Point:
        words = as_words(dict(sorted(change.items())))
        if (key := " ".join(words)) not in self._points:
            point = self._planner.point(self._space.cells[0], self._space.parse_all(words))
            keys = [*point.keys, *(key for key in change if key.startswith("apply."))]
            self._points[key] = replace(
                point, keys=keys, keeps_cache=True, index=len(self._points), title=title_of(change)
            )
        return self._points[key]

    def _measured(self, change: Change) -> MeasuredRecord | None:
        record = self._folder.record(self._point(change).id)
        return record if isinstance(record, MeasuredRecord) else None

    def _save(self) -> None:
        state, manifest = self._state, self._folder.manifest
        unchanged = state.unchanged if state.rounds else None
        manifest.marks = {"best": state.best.point if state.best else unchanged}
        manifest.state = msgspec.to_builtins(state)
        self._folder.save_manifest()


def title_of(change: Change) -> str:
    return " ".join(as_words(change)) or "the unchanged script"


def _phase_gain(record: MeasuredRecord, phase: str) -> float:
    own, theirs = record.timing, record.paired_timing or record.timing
    ratio = comparison.ratio_of(phase_times(own)[phase], phase_times(theirs)[phase], own, theirs)
    if ratio is None or ratio.high is None:
        return 0
    row = metrics(record)
    before = row[phase_column(phase)] / ratio.value
    return (1 - ratio.high) * before / (row["step_ms"] / row["ratio"])


def _cap(record: Record) -> float | None:
    return record.config["measure"]["memory_gib"]


def _sight(record: MeasuredRecord) -> Sight:
    row, environment, device = metrics(record), record.environment, record.config["device"]["type"]
    times = {name: row[phase_column(name)] for name in phase_times(record.timing)}
    shares = {name: ms / sum(times.values()) for name, ms in times.items()}
    if device == "cuda":
        hardware = {"bf16", "tf32"} - set(environment.gpu_lacks)
    else:
        hardware = {name for name, has in environment.cpu_has.items() if has and device == "cpu"}
    cores = min(environment.cpus, round(environment.cpu_quota or environment.cpus) or 1)
    return Sight(record.ran_with, shares, device, cores, hardware)
