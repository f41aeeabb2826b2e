"""Measuring planned points into a folder, so that whatever happens each has a record."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from mlbench.core.changes import as_words, asked_changes
from mlbench.core.config import select
from mlbench.core.errors import THE_LOG
from mlbench.core.point import Point
from mlbench.core.protocol import Failure
from mlbench.engine.capacity import Capacity
from mlbench.engine.measurement import Measurement
from mlbench.engine.schedule import Scheduler
from mlbench.engine.starting import SourceWatch, Starter
from mlbench.launch.host import describe_environment
from mlbench.launch.launcher import Launcher
from mlbench.results import advice, causes, comparison, schema, work
from mlbench.results.folder import LOG, Folder, shown_path
from mlbench.results.schema import (
    POWER_CAP,
    Advice,
    Baseline,
    Environment,
    Explanation,
    MeasuredRecord,
    Record,
    SweepInfo,
    Timing,
)
from mlbench.run import resume, revisions
from mlbench.run.machines import Machines
from mlbench.run.progress import Progress

Doubts = Callable[[Record], bool]  # says of a point that was just timed whether to explain it
NOT_MEASURED = "the sweep stopped before this point was measured"


class Recorder:
    """`points` are all that it may be asked to record."""

    def __init__(
        self, folder: Folder, machines: Machines, points: Sequence[Point], progress: Progress
    ) -> None:
        machines.survey(points)
        self.folder = folder
        self.explains_if: Doubts | None = None
        self._machines, self._progress = machines, progress
        self._machine = machines.with_most_cards()
        self._environment = describe_environment(self._machine)

    def environment(self, point: Point, modules: Iterable[str] = ()) -> Environment:
        """With the versions of the packages that hold these top-level `modules`."""
        machine, device = self._machines.of(point.config), point.config["device"]
        own = replace(
            self._environment,
            versions=machine.versions,
            packages=self._machines.packages(point.config, modules),
            cpu_has=machine.cpu_has,
        )
        card = machine.card(device["type"], device["index"])
        return replace(own, gpu=card.name, gpu_lacks=card.lacks) if card else own

    def differences(self, saved: resume.Saved, point: Point) -> list[str]:
        """What has changed since those records, in the point's environment or its baseline's."""
        found = set()
        for one in filter(None, (point, point.baseline)):
            now = self.environment(one, self._machines.installed_modules(one.config))
            found.update(resume.differences(saved, one, now))
        return sorted(found)

    def reserve(self, point: Point) -> None:
        """Save the row that stays if this process is killed before it has measured the point."""
        measurement = self._failed(point, Failure("interrupted", NOT_MEASURED))
        self._replace(self._record(measurement), durable=False)

    def fail(self, point: Point, failure: Failure) -> None:
        self._save(self._failed(point, failure))

    def measure(
        self, points: Sequence[Point], launcher: Launcher, saved: resume.Saved, afresh: bool = False
    ) -> None:
        """Measure the points. `saved` are the folder's records from before.

        With `afresh`, their timings are replaced and never added to.
        """
        sources = SourceWatch(resume.known_files(saved, points))
        scheduler = Scheduler(
            Starter(launcher, Capacity(self._machine), sources),
            lambda point: self.folder.of(point.id),
            self._save,
            self._progress.update,
            self._is_explained,
        )
        launcher.while_waiting = self._progress.refresh
        resumed = [] if afresh else points
        earlier = {p.id: record for p in resumed if (record := self._to_add_to(p, saved))}
        unpaired = [p.id for p in resumed if resume.lacks_only_its_ratio(saved.get(p.id), p)]
        try:
            scheduler.measure(points, [*unpaired, *earlier], earlier)
        except KeyboardInterrupt:
            for measurement in scheduler.unfinished():
                self._save_interrupted(measurement)
            raise

    def _is_explained(self, measurement: Measurement) -> bool:
        if measurement.failure or self.explains_if is None:
            return measurement.point.is_explained
        return self.explains_if(self._record(measurement))

    def _to_add_to(self, point: Point, saved: resume.Saved) -> MeasuredRecord | None:
        """The point's record, if new sets can join its own: the machine must be the same."""
        record = resume.record_to_extend(point, saved)
        if record is None:
            return None
        return None if self.differences({point.id: record}, point) else record

    def _save(self, measurement: Measurement) -> None:
        record = self._record(measurement)
        if measurement.earlier and record.status == "ok" and not _lost_its_ratio(record):
            self.folder.save(record)  # it holds all that the earlier one did
        else:
            self._replace(record)
        self._progress.finished(measurement.point.title, record)

    def _save_interrupted(self, measurement: Measurement) -> None:
        """Keep the sets timed so far, unless they would replace whole figures."""
        saved = self.folder.record(measurement.point.id)
        if measurement.timing and measurement.timing.sets and not (saved and saved.status == "ok"):
            measurement.failure = Failure("interrupted", _so_far(measurement.timing))
            self._replace(self._record(measurement))

    def _replace(self, record: Record, durable: bool = True) -> None:
        """Save the record. One that is damaged, or that held figures, is kept beside it."""
        earlier = self.folder.record(record.id)
        if earlier is None:
            self.folder.set_aside(record.id, "damaged")
        elif earlier.status == "ok":
            self.folder.set_aside(record.id, "replaced")
        self.folder.save(record, durable)

    def _failed(self, point: Point, failure: Failure) -> Measurement:
        return Measurement(point, self.folder.of(point.id), failure)

    def _record(self, measurement: Measurement) -> Record:
        environment = self.environment(measurement.point, measurement.modules)
        record = make_record(measurement, self.folder.manifest.sweep, environment)
        if record.reason:
            record.reason = record.reason.replace(THE_LOG, shown_path(measurement.folder / LOG))
        if record.baseline and measurement.baseline:
            theirs = self.environment(measurement.baseline.point, measurement.baseline.modules)
            record.baseline.versions, record.baseline.packages = theirs.versions, theirs.packages
        return record


def _lost_its_ratio(record: Record) -> bool:
    return record.baseline is not None and record.baseline.timing is None


def _so_far(timing: Timing) -> str:
    reason = f"stopped after {len(timing.sets)} sets"
    if step := comparison.mean_step(timing):
        reason += f", at about {step.value:.3g} ms a step"
    return reason


def shared_fields(
    measurement: Measurement, sweep: SweepInfo, environment: Environment
) -> dict[str, Any]:
    """What every kind of record has, apart from its outcome."""
    point, findings = measurement.point, measurement.findings
    notes, config = list(point.notes), point.config
    if findings:
        if findings.probe.ranks != point.placement.ranks:  # a command started its own
            config = copy.deepcopy(config)
            config["device"]["count"] = findings.probe.ranks
        environment = replace(environment, versions=environment.versions | findings.probe.versions)
        notes += [*findings.probe.notes, *device_notes(measurement)]
        environment = replace(environment, threads=findings.probe.threads, tf32=findings.probe.tf32)
    if commit := select(point.config, "env.commit"):
        environment = replace(environment, git_commit=commit, git_dirty=False)
    baseline_imports = measurement.baseline.imports if measurement.baseline else {}
    return {
        "id": point.id,
        "index": point.index,
        "sweep": sweep,
        "labels": point.labels,
        "config": config,
        "source": point.code.digest,
        "imports": baseline_imports | point.code.imports | measurement.imports,
        "environment": environment,
        "notes": notes,
        "baseline": _baseline(measurement),
        "timing": measurement.timing,
    }


def make_record(measurement: Measurement, sweep: SweepInfo, environment: Environment) -> Record:
    shared = shared_fields(measurement, sweep, environment)
    if failure := measurement.failure:
        return Record(
            status=failure.status,
            reason=failure.reason,
            traceback=failure.traceback,
            oom=failure.oom,
            **shared,
        )
    record = _measured(measurement, shared)
    record.warnings += revisions.warnings(measurement)
    if measurement.earlier:
        _add_earlier_sets(record, measurement, measurement.earlier)
    record.interval = schema.Interval(comparison.level(record.timing), "a set of fresh processes")
    record.counts = work.counts(record.timing)
    if record.baseline and record.baseline.timing:
        record.baseline.counts = work.counts(record.baseline.timing)
    try:
        record.warnings += advice.advise(record)
    except Exception as error:  # a bug in a warning must not cost the timings
        text = f"mlbench could not work out its warnings: {type(error).__name__}: {error}"
        record.warnings.append(Advice("internal", text))
    if measurement.point.is_explained or measurement.watched:
        record.explanation = _explanation(record, measurement)
    return record


def _explanation(record: MeasuredRecord, measurement: Measurement) -> Explanation:
    """Empty for the baseline of other points, whose own records have the causes."""
    own, baseline = measurement.watched, measurement.baseline
    if own is None or (baseline is None and record.timing.pairing != "none"):
        return Explanation()
    if baseline and (baseline.failure or baseline.watched is None):
        return Explanation(reasons={"time": "the baseline did not run"})
    try:
        return causes.explain(record, own, baseline.watched if baseline else None)
    except Exception as error:  # nor must one in an explanation
        return Explanation(reasons={"time": f"mlbench failed: {type(error).__name__}: {error}"})


def _baseline(measurement: Measurement) -> Baseline | None:
    point, measured = measurement.point.baseline, measurement.baseline
    if point is None:
        return None
    commit, files = revisions.identity(point.config)
    entry = Baseline(id=point.id, labels=point.labels, commit=commit, files=files)
    if measured and measured.failure:
        entry.reason = f"{measured.failure.status}: {measured.failure.reason}"
    elif measured:
        entry.peak_bytes = measured.peak_bytes
        entry.untracked_bytes = measured.untracked_bytes
        entry.timing = measurement.baseline_timing
    return entry


def _measured(measurement: Measurement, shared: dict[str, Any]) -> MeasuredRecord:
    findings = measurement.probed
    probe, device = findings.probe, findings.probe.device_memory
    warnings = [*measurement.precision_warnings, *measurement.warnings]
    if measurement.first_steps:
        first, asked = measurement.first_steps[0], asked_changes(measurement.point.config)
        shared |= {"ran_with": first.ran_with, "edits": first.edits}
        if same := {k: v for k, v in asked.items() if k not in first.changed}:
            shared["notes"].append(f"the script already runs with {' '.join(as_words(same))}")
    return MeasuredRecord(
        status="ok",
        warnings=[Advice("workload", text) for text in warnings],
        facts=measurement.facts.values,
        drift=measurement.drift.values,
        reasons=measurement.facts.reasons | measurement.drift.reasons,
        other_task=measurement.other_task,
        column_styles=probe.column_styles,
        parameters=probe.parameters,
        flops=measurement.flops,
        profile=findings.profile,
        memory=schema.Memory(
            peak_bytes=measurement.peak_bytes,
            startup_peak_bytes=probe.startup_peak_bytes,
            early_peak_bytes=probe.peak_bytes,
            growth_bytes=probe.growth_bytes,
            method=probe.memory_method,
            process_bytes=findings.process_bytes,
            process_method="resident memory added by the worker and its children, as polled",
            untracked_bytes=measurement.untracked_bytes,
            reserved_bytes=device.reserved if device else None,
            reserved_method="the allocator's pool" if device else "a CPU has no pool",
        ),
        startup=schema.Startup(
            build_s=probe.build_s,
            first_step_ms=probe.first_step_ms,
            compile_s=probe.compile_s,
            compile_cache=None if probe.compile_s is None else "cold",
            probe_steps_ms=probe.steps_ms,
        ),
        time_spent=replace(measurement.time_spent),
        **shared,
    )


def _add_earlier_sets(
    record: MeasuredRecord, measurement: Measurement, earlier: MeasuredRecord
) -> None:
    record.timing = measurement.with_earlier(record.timing)
    if record.baseline and record.baseline.timing:
        record.baseline.timing = measurement.baseline_with_earlier(record.baseline.timing)
        earlier_peak = earlier.baseline.peak_bytes if earlier.baseline else None
        record.baseline.peak_bytes = max(record.baseline.peak_bytes or 0, earlier_peak or 0)
    record.memory.peak_bytes = max(record.memory.peak_bytes, earlier.memory.peak_bytes)
    before, now = asdict(earlier.time_spent or schema.TimeSpent()), asdict(measurement.time_spent)
    record.time_spent = schema.TimeSpent(**{name: before[name] + now[name] for name in now})


def device_notes(measurement: Measurement) -> Iterator[str]:
    own, baseline = _attention(measurement), _attention(measurement.baseline)
    if own and baseline and own != baseline:
        yield (
            f"torch chose {own} here and {baseline} for the baseline, "
            "so part of the difference is that of the kernel"
        )
    sets = measurement.timing.sets if measurement.timing else []
    if any(POWER_CAP in (one.gpu.throttled or []) for one in sets if one.gpu):
        yield "the GPU reached its power limit, as a busy one does, so times depend on that limit"


def _attention(measurement: Measurement | None) -> str:
    if measurement is None or measurement.findings is None:
        return ""
    return " with ".join(measurement.findings.flops.attention)
