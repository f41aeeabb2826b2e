"""Reading saved records, each with its row of the table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import median

from mlbench.core.errors import UserError
from mlbench.results.columns import ColumnNames, Row, bare_row, fact_column, measured_row
from mlbench.results.predictions import predicted_columns
from mlbench.results.reading import (
    ForeignFile,
    Paths,
    manifest_in,
    own_record_files,
    read_record,
    record_files,
)
from mlbench.results.schema import Manifest, MeasuredRecord, PredictedRecord, Record, Timing
from mlbench.results.stats import Estimate


class NoReadableRecord(UserError):
    """Every record that was found is damaged, or of a newer format."""


@dataclass(frozen=True, eq=False)
class Result:
    """A record and its row: `labels` are what ran and `values` the rest, both by column."""

    path: Path
    record: Record
    labels: Row
    values: Row
    unnamed_values: Row = field(repr=False)  # before `name_columns`
    manifest: Manifest | None = field(default=None, repr=False)  # None for a record read alone

    @property
    def mode(self) -> str:
        """The question that was last asked of its folder."""
        return (self.manifest or self.record).sweep.mode

    @property
    def is_measured(self) -> bool:
        """Whether its row has metrics."""
        return isinstance(self, MeasuredResult)

    @property
    def summary_failed(self) -> bool:
        """Whether its record is `ok`, and mlbench failed to compute the row from it."""
        return self.record.status == "ok" and not isinstance(self, MeasuredResult | PredictedResult)

    @property
    def outcome(self) -> str:
        """What the report says in place of the metrics of a row that has none."""
        return "no summary" if self.summary_failed else self.record.status


@dataclass(frozen=True, eq=False)
class MeasuredResult(Result):
    record: MeasuredRecord


@dataclass(frozen=True, eq=False)
class PredictedResult(Result):
    record: PredictedRecord


def only_predicted(results: Iterable[Result]) -> list[PredictedResult]:
    return [result for result in results if isinstance(result, PredictedResult)]


def only_measured(results: Iterable[Result]) -> list[MeasuredResult]:
    return [result for result in results if isinstance(result, MeasuredResult)]


def read(*paths: Paths) -> tuple[list[Result], list[str]]:
    """The results in the order of their sweeps, and a sentence for each problem."""
    records, errors = _read_records(record_files(paths))
    if errors and not records:
        raise NoReadableRecord(" ".join(errors[:3]))
    return _results(records, errors)


def read_folder(folder: Path) -> tuple[list[Result], list[str]]:
    """Like `read`, for one sweep's folder and none inside it. There may be no results."""
    return _results(*_read_records(own_record_files(folder)))


def name_columns(results: Sequence[Result]) -> list[Result]:
    """Copies whose columns are named for a table of just these results."""
    names = ColumnNames([r.record for r in results], [r.unnamed_values for r in results])
    return [
        replace(r, labels=names.labels(r.record), values=names.values(r.record, r.unnamed_values))
        for r in results
    ]


def _read_records(files: Iterable[Path]) -> tuple[dict[Path, Record], list[str]]:
    """The records without their copies, and why each of the other files cannot be read."""
    records, errors = {}, []
    timings: dict[tuple[str, str], list[Timing | None]] = defaultdict(list)
    for path in files:
        try:
            record = read_record(path)
        except ForeignFile:
            raise  # it was given by name: a search passes over such files
        except UserError as error:
            errors.append(str(error))
            continue
        # A copy has the sweep, the point and all the timings of its original.
        seen = timings[record.sweep.id, record.id]
        if record.timing not in seen:
            seen.append(record.timing)
            records[path] = record
    return records, errors


def _results(records: dict[Path, Record], errors: list[str]) -> tuple[list[Result], list[str]]:
    results = _with_manifests([result_of(path, record) for path, record in records.items()])
    results.sort(key=lambda r: (r.values["started"], r.record.sweep.id, r.record.index))
    problems = [f"{error} It is left out." for error in errors]
    problems += [
        f"{result.path} is intact, but {result.values['reason']}. Its row has no metrics."
        for result in results
        if result.summary_failed
    ]
    return name_columns(results), problems


def _with_manifests(results: Sequence[Result]) -> list[Result]:
    """The results, with their folder's manifest and a column for each of its marks."""
    manifest_of, marked = cache(manifest_in), []
    for result in results:
        manifest = manifest_of(result.path.absolute().parent.parent)
        if manifest and manifest.sweep.id == result.record.sweep.id:
            own = result.record.id
            marks = {
                name: own in ids if isinstance(ids, list) else own == ids
                for name, ids in manifest.marks.items()
            }
            row = {fact_column(k) if k in marks else k: v for k, v in result.values.items()} | marks
            result = replace(result, values=row, unnamed_values=row, manifest=manifest)
        marked.append(result)
    return marked


def result_of(path: Path, record: Record) -> Result:
    row = bare_row(record)
    try:
        if isinstance(record, MeasuredRecord):
            row = measured_row(record)
            return MeasuredResult(path, record, record.labels, row, row)
        if isinstance(record, PredictedRecord):
            row |= predicted_columns(record)
            return PredictedResult(path, record, record.labels, row, row)
    except Exception as error:  # the record passed the schema, so the fault is ours
        reason = f"mlbench could not sum it up ({type(error).__name__}: {error})"
        row |= {"reason": reason, "ratio_reason": reason}
    return Result(path, record, record.labels, row, row)


def baseline_id(result: Result) -> str:
    """The id of the point that its ratio is against, which for a baseline is its own."""
    return (result.record.baseline or result.record).id


def ratio(result: Result) -> Estimate:
    return Estimate(*(result.values[f"ratio{end}"] for end in ("", "_low", "_high")))


def have_one_baseline(results: Sequence[Result]) -> bool:
    """Whether their ratios can be compared with each other."""
    have_ratios = all(result.values.get("ratio") for result in results)
    return have_ratios and len(set(map(baseline_id, results))) == 1


def baseline_ms(results: Sequence[Result]) -> float:
    """The step of the one baseline of these results: its row's, or else what their ratios imply.

    Times this, their ratios can be subtracted. Their own `step_ms` may come from different rounds.
    """
    own = [result for result in results if not result.record.baseline]
    return median(result.values["step_ms"] / result.values["ratio"] for result in own or results)


def frame_errors(result: Result) -> list[Row]:
    """One row for each frame, and none for a point that was not compared."""
    listed = result.record.drift.get("per_frame") if isinstance(result, MeasuredResult) else None
    # A user's workload may have another use for the name.
    if not isinstance(listed, list) or not all(isinstance(row, dict) for row in listed):
        return []
    return listed
