"""What every medium says alike: numbers, the names of points and sweeps, and what a row shows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mlbench.core import point
from mlbench.core.changes import asked_changes
from mlbench.core.config import show
from mlbench.core.contract import ColumnStyle
from mlbench.core.device_kinds import MIB
from mlbench.results import stats, work
from mlbench.results.columns import Row
from mlbench.results.rows import MeasuredResult, Result, name_columns, only_measured

WIDTH = 100
UNKNOWN = "–"
UNPAIRED = (
    "These sweeps ran at different times, so their times were not paired and there is no verdict "
    "between them. Each ratio is against a baseline of its own sweep."
)
LEAST_PEAK_BYTES = MIB // 10  # below this, a peak is a few stray scalars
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


def interval_name(*results: Result) -> str:
    """With its level, which is higher for rows that were given more time."""
    levels = {result.values.get("interval_level") for result in results}
    named = [f"{level:.0%}" for level in sorted(filter(None, levels)) or [stats.LEVEL]]
    return f"{'/'.join(named)} interval"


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


def by_sweep(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Each sweep's results, with no column of another's, by the name that `read` made unique."""
    sweeps = defaultdict(list)
    for result in results:
        sweeps[result.record.sweep.id].append(result)
    return {own[0].values["sweep"]: name_columns(own) for own in sweeps.values()}


def titles(results: Sequence[Result]) -> Titles:
    """What tells each point from the others."""
    labels = [result.labels for result in results]
    if not has_mixed_changes(results):
        return dict(zip(results, point.titles(labels), strict=True))
    keys = point.varying(labels)
    words = ([f"{k}={show(own[k])}" for k in keys if own.get(k) is not None] for own in labels)
    return {
        result: " ".join(own) or "unchanged" for result, own in zip(results, words, strict=True)
    }


def has_mixed_changes(results: Sequence[Result]) -> bool:
    """Whether a script's points ask for different keys, and leave the rest as it has them."""
    return len({tuple(asked_changes(result.record.config)) for result in results}) > 1


def throughput_unit(results: Sequence[Result]) -> str | None:
    """The unit in which to compare throughput, if the points' steps do unequal work."""
    counts = [result.record.counts for result in only_measured(results)]
    counts += filter(None, (result.record.baseline_counts for result in results))
    if not counts:
        return None
    shared = [unit for unit in counts[0] if all(unit in own for own in counts)]
    sizes = [{unit: own[unit] for unit in shared} for own in counts]
    return shared[0] if any(work.differ(sizes[0], own) for own in sizes) else None


def baseline_ids(results: Sequence[Result]) -> set[str]:
    return {result.record.baseline.id for result in results if result.record.baseline}


def does_other_work(result: MeasuredResult) -> bool:
    """Whether its step handles more or less than its baseline's."""
    theirs = result.record.baseline_counts
    return bool(theirs) and work.differ(theirs, result.record.counts)


def has_telling_memory_ratio(result: MeasuredResult) -> bool:
    baseline = result.record.baseline
    peaks = (baseline and baseline.peak_bytes) or 0, result.record.memory.peak_bytes
    if result.record.memory.untracked_bytes or (baseline and baseline.untracked_bytes):
        return False
    return "memory_ratio" in result.values and min(peaks) >= LEAST_PEAK_BYTES


def style(result: MeasuredResult, name: str) -> ColumnStyle:
    return result.record.column_styles.get(name, ColumnStyle())


def shown_facts(result: MeasuredResult) -> list[str]:
    return [name for name in result.record.facts if _is_shown(result, name)]


def shown_drift(result: MeasuredResult) -> list[str]:
    return [name for name in result.record.drift if _is_shown(result, name)]


def ideals(result: MeasuredResult) -> dict[str, float]:
    """The columns that measure a loss against the baseline, each with its value for no loss."""
    found = {name: style(result, name).ideal or 0 for name in shown_drift(result)}
    for name in shown_facts(result):
        if (ideal := style(result, name).ideal) is not None:
            found[name] = ideal
    return found


def _is_shown(result: MeasuredResult, name: str) -> bool:
    return name in result.values and style(result, name).shown
