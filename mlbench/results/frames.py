"""Results as DataFrames."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec.structs import asdict

from mlbench.core.config import show
from mlbench.results.columns import DETAILS, LABELS, MAIN, PREDICTED, STANDARD, Row
from mlbench.results.metrics import busy_rounds, phase_column
from mlbench.results.reading import Paths
from mlbench.results.rows import Result, frame_errors, only_measured, read
from mlbench.results.schema import CAUSE_KINDS
from mlbench.results.steps import phase_times, step_times


def load(*paths: Paths) -> pd.DataFrame:
    """One row per point, from sweeps' folders, folders of sweeps or single records.

    With no path it reads `outputs/`. A damaged record is named in a warning and left out.
    """
    return frame(_read_and_warn(paths))


def load_timings(*paths: Paths) -> pd.DataFrame:
    """The raw timings: one row for each round of each point, with its baseline's in that round."""
    results = _read_and_warn(paths)
    rows = []
    for result in results:
        try:
            rows += list(_rounds(result))
        except Exception as error:  # our fault in one record must not cost the others
            cause = f"{type(error).__name__}: {error}"
            message = f"{result.path} is intact, but mlbench could not list its rounds ({cause})."
            warnings.warn(message, stacklevel=2)
    first = {"sweep": "object", "point": "object", **_label_types(results)}
    first |= {"set": "Int64", "round": "Int64", "pid": "Int64", "steps": "Int64", "busy": "boolean"}
    first |= dict.fromkeys(["at_s", "step_ms", "baseline_step_ms", "load_cores"], "float64")
    return _typed(rows, first | {key: None for row in rows for key in row if key not in first})


def load_frame_errors(*paths: Paths) -> pd.DataFrame:
    """How far a policy's actions lie from the baseline's: one row for each frame of each point."""
    results = _read_and_warn(paths)
    rows = [
        errors | result.labels | {name: result.values[name] for name in ("sweep", "point")}
        for result in results
        for errors in frame_errors(result)
    ]
    first = {"sweep": "object", "point": "object", **_label_types(results)}
    return _typed(rows, first | {key: None for row in rows for key in row if key not in first})


def load_causes(*paths: Paths) -> pd.DataFrame:
    """What `why` and `bisect` found: one row for each cause of each point."""
    rows = [
        {**asdict(cause), "rank": rank, "point": result.record.id, "sweep": result.values["sweep"]}
        for result in only_measured(_read_and_warn(paths))
        if (found := result.record.explanation)
        for kind in CAUSE_KINDS
        for rank, cause in enumerate(found.of(kind), 1)
    ]
    types = {**dict.fromkeys(["point", "kind", "file"], "object"), "line": "Int64"}
    types["function"] = "object"
    types |= dict.fromkeys(["baseline", "value", "change", "change_low", "change_high"], "float64")
    types["rank"] = "Int64"
    return _typed(
        rows, types | dict.fromkeys(["source", "caller", "inside", "note", "sweep"], "object")
    )


def frame(results: Sequence[Result]) -> pd.DataFrame:
    """One row for each result."""
    rows = [result.labels | result.values for result in results]
    own: dict[str, str | None] = {
        key: None for result in results for key in result.values if key not in STANDARD
    }
    if any(result.record.sweep.predicted for result in results):
        own |= PREDICTED
        rows = [{"predicted": False} | row for row in rows]
    table = _typed(rows, _label_types(results) | MAIN | own | DETAILS)
    if len(folders := {result.path.absolute().parent.parent for result in results}) == 1:
        table.attrs["folder"] = str(folders.pop())  # where the plots find the raw timings
    return table


def _read_and_warn(paths: Sequence[Paths]) -> list[Result]:
    results, problems = read(*(paths or ["outputs"]))
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return results


def _rounds(result: Result) -> Iterator[Row]:
    record = result.record
    if (timing := record.timing) is None:
        return
    times, phases, busy = step_times(timing), phase_times(timing), busy_rounds(record, timing)
    paired = record.baseline.timing if record.baseline else None
    baseline = step_times(paired) if paired else []
    for i, one in enumerate(timing.sets):
        for j, timed in enumerate(one.rounds):
            yield {
                **{phase_column(name): sets[i][j] for name, sets in phases.items()},
                **result.labels,
                "sweep": result.values["sweep"],
                "point": record.id,
                "set": i,
                "round": j,
                "pid": one.pid,
                "steps": timed.steps,
                "at_s": timed.at_s,
                "step_ms": times[i][j],
                "baseline_step_ms": baseline[i][j] if i < len(baseline) else None,
                "load_cores": max(0.0, timed.load),
                "busy": busy[i][j],
            }


def _label_types(results: Sequence[Result]) -> dict[str, Any]:
    own = {key: None for result in results for key in result.labels if key not in LABELS}
    unset = {key for key in own if all(result.labels[key] is None for result in results)}
    return LABELS | {key: "object" if key in unset else None for key in own}


def _typed(rows: Sequence[Row], types: dict[str, Any]) -> pd.DataFrame:
    """The columns in `types`. One whose type is None gets that of its cells."""
    columns = {}
    for name, dtype in types.items():
        cells = [_cell(row.get(name)) for row in rows]
        columns[name] = pd.Series(cells, dtype=dtype or _dtype(cells))
    return pd.DataFrame(columns)


def _cell(value: Any) -> Any:
    return show(value) if isinstance(value, list | dict) else value


def _dtype(cells: list[Any]) -> str:
    """The type in which whole numbers and flags stay so, even where some rows have none."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds == {bool}:
        return "boolean"
    if kinds == {int}:
        return "Int64" if all(abs(cell or 0) < 2**63 for cell in cells) else "object"
    return "float64" if kinds <= {int, float} else "object"
