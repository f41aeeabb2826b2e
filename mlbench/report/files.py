"""The summaries that stand beside a sweep's records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlbench.folder import SUMMARY, write
from mlbench.results import Result, frame

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_summaries(folder: Path, results: Sequence[Result], problems: Sequence[str]) -> None:
    write(folder / SUMMARY, csv(results))


def csv(results: Sequence[Result]) -> str:
    table = frame(results)
    texts = table.select_dtypes("object", exclude="str").columns
    table[texts] = table[texts].map(_never_a_formula).astype("object")
    return table.rename(columns=_never_a_formula).to_csv(index=False, lineterminator="\r\n")


def _never_a_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
