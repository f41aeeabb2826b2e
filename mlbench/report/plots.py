"""The report's plots, for a notebook. Each returns a matplotlib Figure and leaves pyplot alone.

`sweep` is one sweep's folder, or its DataFrame from `mlbench.compare` or `load`, or rows of that.
"""

import os
import warnings
from typing import TypeAlias

import pandas as pd
from matplotlib.figure import Figure

from mlbench.core.errors import UserError
from mlbench.report import charts
from mlbench.report.text import by_sweep
from mlbench.results.rows import Result, read

__all__ = ["costs", "drift", "phases", "predicted_memory", "ratios", "rounds"]

Sweep: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def ratios(sweep: Sweep) -> Figure:
    """Each point's step time over its baseline's, with the 95% interval."""
    return _drawn(charts.ratios(_results(sweep)), "no two points were compared")


def costs(sweep: Sweep, axis: str | None = None) -> Figure:
    """Step time and peak memory along the column `axis`: by default a swept number, else bars."""
    results = _results(sweep)
    if axis is not None and axis not in results[0].labels:
        raise UserError(f"The sweep has no {axis!r}. Give one of {', '.join(results[0].labels)}.")
    return _drawn(charts.costs(results, axis), "no point was measured")


def phases(sweep: Sweep) -> Figure:
    """Each point's phases, stacked."""
    return _drawn(charts.phases(_results(sweep)), "no measured step uses mlbench.phase")


def drift(sweep: Sweep) -> Figure:
    """Step time against how far the output lies from the baseline's."""
    return _drawn(charts.drift(_results(sweep)), "no output differs from its baseline's")


def rounds(sweep: Sweep) -> Figure:
    """Step time in each round, with the rounds marked in which the machine was busy."""
    return _drawn(charts.rounds(_results(sweep)), "no point was measured")


def predicted_memory(sweep: Sweep) -> Figure:
    """The parts of each predicted peak, stacked, with the limit."""
    return _drawn(charts.predicted_memory(_results(sweep)), "no point was predicted")


def _results(sweep: Sweep) -> list[Result]:
    if isinstance(sweep, pd.DataFrame) and not ("folder" in sweep.attrs and "point" in sweep):
        raise UserError(
            "This DataFrame does not say where its records are. Give the sweep's folder, or rows "
            "of one sweep from mlbench.compare or mlbench.load."
        )
    results, problems = read(sweep.attrs["folder"] if isinstance(sweep, pd.DataFrame) else sweep)
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    if isinstance(sweep, pd.DataFrame):
        chosen = set(sweep["point"])
        results = [result for result in results if result.values["point"] in chosen]
    if not results:
        raise UserError("There is nothing to plot: no point was given.")
    if len(sweeps := by_sweep(results)) > 1:
        raise UserError(
            f"{sweep} holds {len(sweeps)} sweeps, whose times were not paired. "
            "Give one sweep's folder."
        )
    return results


def _drawn(figure: Figure | None, reason: str) -> Figure:
    if figure is None:
        raise UserError(f"There is nothing to plot: {reason}.")
    return figure
