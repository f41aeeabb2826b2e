"""What is left to measure in a folder that already holds records."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from mlbench.core.config import environment_key, select
from mlbench.core.errors import UserError
from mlbench.core.point import Point, hub_commit
from mlbench.core.protocol import SourceFile
from mlbench.engine.capacity import asked_cap
from mlbench.results.folder import Folder
from mlbench.results.schema import ANSWERS, Baseline, Environment, MeasuredRecord, Record
from mlbench.run.revisions import are_unchanged, is_of_a_commit

Saved = Mapping[str, Record]  # by id


def is_finished(point: Point, saved: Saved) -> bool:
    """Whether the point's record answers the question that the point now asks."""
    record = saved.get(point.id)
    if record is None or not describes(record, point) or record_to_extend(point, saved):
        return False
    if point.baseline is None or not lacks_only_its_ratio(record, point):
        return True
    # No ratio is an answer too, once the baseline is known to be skipped or not to fit.
    baseline = saved.get(point.baseline.id)
    return baseline is not None and baseline.status != "ok" and describes(baseline, point.baseline)


def record_to_extend(point: Point, saved: Saved) -> MeasuredRecord | None:
    """The point's record, if a larger budget asks for a narrower interval than it has."""
    record, asked = saved.get(point.id), point.measure
    if not isinstance(record, MeasuredRecord) or not describes(record, point):
        return None
    before = record.config["measure"]
    if (
        asked["sets"]
        or asked["seconds"] <= before["seconds"]
        or lacks_only_its_ratio(record, point)
    ):
        return None
    was_narrow = record.timing.stopped_by == "interval" and asked["interval"] >= before["interval"]
    return None if was_narrow else record


def lacks_only_its_ratio(record: Record | None, point: Point) -> bool:
    """Whether the point was measured as planned, but its baseline failed."""
    is_unpaired = isinstance(record, MeasuredRecord) and record.paired_timing is None
    return bool(record and is_unpaired and point.baseline and describes(record, point))


def describes(record: Record, point: Point) -> bool:
    """Whether the record's outcome holds for the point, with or without its ratio."""
    if record.status not in ANSWERS:
        return False
    if record.source != point.code.digest or not are_unchanged(record, point):
        return False
    commit, earlier_commit = hub_commit(point.config), hub_commit(record.config)
    if commit and earlier_commit and commit != earlier_commit:
        return False
    cap, earlier_cap = point.measure["memory_gib"], record.config["measure"]["memory_gib"]
    if record.oom:
        cap_was_raised = cap is None or cap > (earlier_cap or 0)
        return not record.oom.retry and not (record.oom.capped and cap_was_raised)
    if not isinstance(record, MeasuredRecord):
        return True
    if point.measure["profile"] and record.profile is None:
        return False
    if point.is_explained and record.explanation is None:
        return False
    if (limit := asked_cap(point)) and max(
        record.memory.startup_peak_bytes, record.memory.peak_bytes
    ) > limit:
        return False
    planned = point.baseline.id if point.baseline else None
    return planned == (record.baseline.id if record.baseline else None)


def refuse_changed_code(saved: Saved, points: Sequence[Point]) -> None:
    """Refuse to add to rows that another version of the user's code gave."""
    digest_of = cache(_digest)
    for record, point in _answers_of_same_class(saved, points):
        changed = []
        for module, file in record.imports.items():
            if is_of_a_commit(file):
                continue
            imported = point.code.imports.get(module)
            if imported and is_of_a_commit(imported):
                imported = None
            if file.digest != (imported.digest if imported else digest_of(file.path)):
                changed.append(file.path)
        if changed:
            where = f" ({', '.join(changed[:3])})"
            raise UserError(
                f"The source of {point.target} has changed{where} since this folder's points were "
                "measured, and old and new rows would not be comparable. Use a new folder, or "
                "undo the change."
            )


def known_files(saved: Saved, points: Sequence[Point]) -> Iterator[SourceFile]:
    """The user's files as the plan and the saved answers had them."""
    for record, _ in _answers_of_same_class(saved, points):
        yield from record.imports.values()
    for point in _with_baselines(points):
        yield from point.code.imports.values()


def notes(saved: Saved, points: Sequence[Point]) -> Iterator[str]:
    """What the user should know of the rows that are kept, and of those that are replaced."""
    pairs = [(point, saved[point.id]) for point in points if point.id in saved]
    kept = [record for point, record in pairs if is_finished(point, saved)]
    if kept:
        yield f"{len(kept)} of {len(points)} points are already finished."
    if extended := sum(record_to_extend(point, saved) is not None for point in points):
        yield (
            f"{extended} points get more time. Their new rounds are added to the saved ones, "
            "unless those are from another machine or version."
        )
    if replaced := sum(r.status == "ok" and not describes(r, point) for point, r in pairs):
        yield (
            f"{replaced} points are measured again, because they had other files or another "
            "baseline, memory cap or commit, no profile or causes, or their class was defined "
            "anew. Each earlier record is kept as result.replaced-*."
        )


def differences(saved: Saved, point: Point, now: Environment) -> list[str]:
    """How this machine and the point's software differ from those of the measured records.

    Software is compared only with what ran in the same environment, as a point or as a baseline.
    """
    changes: list[tuple[str, object, object]] = []
    for record in saved.values():
        if record.status != "ok":
            continue
        before, baseline = record.environment, record.baseline
        is_same_environment = environment_key(record.config) == environment_key(point.config)
        if record.config["device"] == point.config["device"]:
            names = ["machine", "cpu", "cpus", *(["gpu"] if is_same_environment else [])]
            changes += [(name, getattr(before, name), getattr(now, name)) for name in names]
            if is_same_environment:
                changes += _software(point, before, now)
        if baseline and baseline.id == point.id and baseline.versions:
            changes += _software(point, baseline, now)
    return sorted({f"{key} was {old} and is {new}" for key, old, new in changes if old != new})


def _software(
    point: Point, before: Environment | Baseline, now: Environment
) -> Iterator[tuple[str, object, object]]:
    """Each package's name, and its version before and now."""
    python = select(point.config, "env.python")
    where = f" in {python}" if python else ""
    for name, version in now.versions.items():
        yield name + where, before.versions.get(name), version
    if now.packages:
        for name in before.packages.keys() - now.versions.keys():
            yield name + where, before.packages[name], now.packages.get(name)


def delete_unplanned(folder: Folder, saved: Saved, points: Sequence[Point]) -> None:
    """Delete the empty rows that an earlier grid reserved, and that this one does not have."""
    for point_id in saved.keys() - {point.id for point in points}:
        if saved[point_id].status == "interrupted" and not saved[point_id].timing:
            folder.delete(point_id)


def _with_baselines(points: Sequence[Point]) -> list[Point]:
    return [*points, *(point.baseline for point in points if point.baseline)]


def _answers_of_same_class(saved: Saved, points: Sequence[Point]) -> Iterator[tuple[Record, Point]]:
    """Each saved answer whose class is planned again, with a point of that class.

    That of a revision is left out: it is measured again if its files have changed.
    """
    by_target = {point.target: point for point in _with_baselines(points)}
    for record in saved.values():
        point = by_target.get(str(record.config["workload"].get("_target_")))
        is_answer = record.status in ANSWERS and not (record.oom and record.oom.retry)
        if point and is_answer and select(record.config, "env.revision") is None:
            yield record, point


def _digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None
