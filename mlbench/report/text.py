"""Numbers, points' names and users' text, as people read them."""

import math
from collections.abc import Sequence
from typing import Any

from mlbench.core.config import show
from mlbench.results import stats
from mlbench.results.columns import Row
from mlbench.results.rows import MeasuredResult, Result

WIDTH = 100
UNKNOWN = "–"
INTERVAL = f"{stats.LEVEL:.0%} interval"
_NAMED = 3  # points that a sentence lists

Titles = dict[Result, str]


def printable(text: str) -> str:
    """The text with escape codes and line breaks spelled out, so that they cannot act."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: Any, digits: int = 3) -> str:
    if value is None:
        return UNKNOWN
    if isinstance(value, list):
        return ", ".join(map(show, value))
    if type(value) is int:
        return f"{value:,}"
    if not isinstance(value, float):
        return show(value)
    if value == 0 or not 1e-3 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}g}"
    rounded = float(f"{value:.{digits}g}")
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def rounded(value: float) -> str:
    """To two digits, for a figure that is only roughly known."""
    return number(float(f"{value:.2g}"), 2 if value >= 1e-3 else 3)


def ratio(value: float | None, low: float | None, high: float | None) -> tuple[str, str]:
    """A ratio and its interval, with as many digits as show the interval's width."""
    if value is None:
        return UNKNOWN, ""
    digits = 4 if 1 <= value < 10 else 3
    if low is None or high is None:
        return number(value, digits), "no interval"
    if digits == 4 and high - low > 0.1:
        digits = 3
    # An end on the other side of 1 keeps the ratio's number of decimals.
    low_digits = digits - 1 if low < 1 <= value else digits
    high_digits = digits + 1 if value < 1 <= high else digits
    return number(value, digits), f"{number(low, low_digits)}–{number(high, high_digits)}"


def size(mib: float) -> str:
    """Memory in a sentence: "24 GiB", "21.9 GiB" or "350 MiB"."""
    amount, unit = (mib / 1024, "GiB") if mib >= 1024 else (mib, "MiB")
    return f"{number(int(amount) if amount == int(amount) else amount)} {unit}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listed(results: Sequence[Result], names: Titles) -> str:
    more = f" and {len(results) - _NAMED} more" if len(results) > _NAMED else ""
    return ", ".join(names[result] for result in results[:_NAMED]) + more


def with_total(result: Result, row: Row, name: str) -> str:
    """The value in `row`, which is the result's own or one of its frames': "5 of 200"."""
    value = row.get(name)
    style = result.record.column_styles.get(name) if isinstance(result, MeasuredResult) else None
    total = row.get(style.out_of) if style and style.out_of else None
    if value is None or total is None:
        return number(value)
    return f"{number(value)} of {number(total)}"
