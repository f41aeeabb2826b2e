"""A record's row: the columns that every table has, and names that each have one meaning."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from mlbench.core.config import GROUPS, select, show
from mlbench.core.point import short_names
from mlbench.results.metrics import metrics
from mlbench.results.schema import MeasuredRecord, Record

LABELS = dict.fromkeys([*GROUPS, "compile"], "object")
MAIN = {
    **dict.fromkeys(["status", "reason"], "object"),
    **dict.fromkeys(["step_ms", "ratio", "ratio_low", "ratio_high"], "float64"),
    **dict.fromkeys(["verdict", "baseline", "ratio_reason"], "object"),
    **dict.fromkeys(["peak_mib", "memory_ratio"], "float64"),
    **dict.fromkeys(["params", "trainable_params"], "Int64"),
}
DETAILS = {
    **dict.fromkeys(
        ["step_median_ms", "step_q1_ms", "step_q3_ms", "build_s", "compile_s"], "float64"
    ),
    **dict.fromkeys(["startup_peak_mib", "process_mib", "reserved_mib"], "float64"),
    **dict.fromkeys(["flops", "flops_per_s", "utilization_pct"], "float64"),
    **dict.fromkeys(["flops_reason", "utilization_reason"], "object"),
    **dict.fromkeys(["sets", "rounds", "quiet_rounds", "longest_run"], "Int64"),
    **dict.fromkeys(["timed_s", "spent_s"], "float64"),
    "pairing": "object",
    "load_cores": "float64",
    "under_load": "boolean",
    **dict.fromkeys(["warnings", "sweep"], "object"),
    "started": "datetime64[s, UTC]",
    **dict.fromkeys(["machine", "point"], "object"),
}
STANDARD = LABELS | MAIN | DETAILS

# A table that holds an estimate has these too.
PART_COLUMNS = {
    part: f"predicted_{part}_mib"
    for part in ("weights", "gradients", "optimizer_state", "activations", "other")
}
PREDICTED = {
    "predicted": "boolean",
    "predicted_peak_mib": "float64",
    **dict.fromkeys(["fits", "fits_reason"], "object"),
    **dict.fromkeys(["limit_mib", *PART_COLUMNS.values()], "float64"),
    **dict.fromkeys(["predicted_startup_peak_mib", "predicted_safe_mib"], "float64"),
}
Row = dict[str, Any]
_ROUND_COLUMNS = {"set", "round", "pid", "busy"}  # those of `load_timings` that a key might take


def bare_row(record: Record) -> Row:
    """What any record says without arithmetic: how it ended, and where it came from."""
    of_estimate: Row = (
        dict.fromkeys(PREDICTED) | {"predicted": True} if record.sweep.predicted else {}
    )
    return of_estimate | {
        "status": record.status,
        "reason": record.reason,
        "warnings": " ".join(warning.text for warning in record.warnings) or None,
        "sweep": record.sweep.name,
        "started": datetime.fromisoformat(record.sweep.started),
        "machine": record.environment.machine,
        "point": record.id,
    }


def measured_row(record: MeasuredRecord) -> Row:
    """The bare row, the metrics and the workload's own columns."""
    row = bare_row(record) | metrics(record)
    for name, value in workload_columns(record).items():
        if not _fits_a_cell(value):
            continue  # it stays in the record
        is_own_count = name in ("params", "trainable_params") and type(value) is int
        is_taken = name in row or name in STANDARD
        row[fact_column(name) if is_taken and not is_own_count else name] = value
    return row


def workload_columns(record: MeasuredRecord) -> Row:
    """Its facts and drift, with a `name_reason` after each `name` that is unknown."""
    values = record.facts | record.drift
    columns = {}
    for name in values | record.reasons:
        if name in values:
            columns[name] = values[name]
        if name in record.reasons:
            columns[f"{name}_reason"] = record.reasons[name]
    return columns


def fact_column(name: str) -> str:
    """The column of a fact whose own name is taken."""
    return f"fact.{name}"


def _fits_a_cell(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return not isinstance(value, dict)


class ColumnNames:
    """The names for these records and their rows, none of which it changes."""

    def __init__(self, records: Sequence[Record], rows: Sequence[Row]) -> None:
        keys = dict.fromkeys(key for record in records for key in record.labels)
        measured = [record for record in records if isinstance(record, MeasuredRecord)]
        facts = {name for record in measured for name in workload_columns(record)} - STANDARD.keys()
        used = {name for row in rows for name in row} | MAIN.keys() | DETAILS.keys()
        has_estimate = any(record.sweep.predicted for record in records)
        self._predicted = list(PREDICTED) if has_estimate else []
        facts -= set(self._predicted)
        # A fact gives way to a key of the same name.
        self._columns = short_names(keys, taken=(used - facts) | _ROUND_COLUMNS)
        self._sweep_ids: dict[str, set[str]] = defaultdict(set)
        for record in records:
            self._sweep_ids[record.sweep.name].add(record.sweep.id)

    def labels(self, record: Record) -> Row:
        """Its value of every key that any of the records has as a label."""
        return {
            column: record.labels.get(key, select(record.config, key))
            for key, column in self._columns.items()
        }

    def values(self, record: Record, row: Row) -> Row:
        """The row with its clashing facts renamed, and its baseline and sweep named."""
        values = dict(row)
        reserved = [] if record.sweep.predicted else self._predicted
        for column in [*self._columns.values(), *reserved]:
            if column in values:
                values[fact_column(column)] = values.pop(column)
        if record.baseline:
            differences = [
                f"{self._columns.get(key, key)}={show(value)}"
                for key, value in (dict.fromkeys(record.labels) | record.baseline.labels).items()
                if value != record.labels.get(key)
                if key in record.baseline.labels or key.startswith("apply.")
            ]
            values["baseline"] = " ".join(differences) or "its twin"
        if len(self._sweep_ids[record.sweep.name]) > 1:
            values["sweep"] = f"{record.sweep.name}#{record.sweep.id[:6]}"
        return values
