"""How time and memory change along a numeric key, in words."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlbench.core.config import rank_count, show
from mlbench.core.point import varying
from mlbench.report import text
from mlbench.results import rows, stats
from mlbench.results.rows import MeasuredResult

_FEWEST_VALUES = 3  # any two lie on a line
_MOST_SENTENCES = 3
_LEAST_MIB = 1
_NO_QUANTITY = ("seed", "index", "tag")
# However narrow its interval, a value may miss a line by the smaller of these shares.
_SLACK_OF_RISE = 0.02
_SLACK_OF_VALUE = 0.05


class Sample(NamedTuple):
    at: float
    value: float
    low: float
    high: float


class Piece(NamedTuple):
    """The slope between two samples, and the least and most that their intervals allow."""

    start: float
    end: float
    slope: float
    low: float
    high: float


class Series(NamedTuple):
    """Points that differ only in `key`, in its order. `fixed` names the other keys' values."""

    key: str
    fixed: str
    points: list[MeasuredResult]

    @property
    def places(self) -> list[float]:
        return [point.labels[self.key] for point in self.points]


class Trends(NamedTuple):
    sentences: list[str]
    points: list[MeasuredResult]  # of the series that have a trend


def of_time(measured: Sequence[MeasuredResult]) -> Trends:
    return _trends(measured, _time_trend)


def of_memory(measured: Sequence[MeasuredResult]) -> Trends:
    return _trends(measured, _memory_trend)


def _trends(measured: Sequence[MeasuredResult], describe: Callable[[Series], str | None]) -> Trends:
    """Along the numeric key with the longest series, of those keys that show a trend."""
    keys = varying([result.labels for result in measured])
    by_key = [list(_along(key, keys, measured)) for key in keys if key not in _NO_QUANTITY]
    by_key.sort(key=lambda series: -max((len(along.points) for along in series), default=0))
    for series in by_key:
        if found := [(along, said) for along in series if (said := describe(along))]:
            points = [point for along, _ in found for point in along.points]
            return Trends(_sentences(found, is_every_point=len(points) == len(measured)), points)
    return Trends([], [])


def _sentences(found: Sequence[tuple[Series, str]], is_every_point: bool) -> list[str]:
    """One for all the series if they agree. Of many that differ, the first and the last."""
    along, said = found[0]
    if not along.fixed or (is_every_point and all(other == said for _, other in found)):
        return [f"{said[0].upper()}{said[1:]}."]
    sentences = [f"With {along.fixed}, {said}." for along, said in found]
    if len(sentences) <= _MOST_SENTENCES:
        return sentences
    return [sentences[0], f"{sentences[-1]} The table has {len(found) - 2} more such series."]


def _time_trend(along: Series) -> str | None:
    """None unless the points were paired with one baseline, and their intervals show a change."""
    if not rows.have_one_baseline(along.points):
        return None
    ratios = [rows.ratio(point) for point in along.points]
    step_ms = rows.baseline_ms(along.points)
    samples = []
    for at, (value, low, high) in zip(along.places, ratios, strict=True):
        if low is None or high is None:
            return None
        samples.append(Sample(at, value * step_ms, low * step_ms, high * step_ms))
    if not any(stats.differ(a, b) for a in ratios for b in ratios):
        return None
    is_loaded = any(point.values["under_load"] for point in along.points)
    return _clause(along, samples, "step time" + " under load" * is_loaded, "ms")


def _memory_trend(along: Series) -> str | None:
    sizes = [point.values["peak_mib"] for point in along.points]
    if max(sizes) - min(sizes) < max(_LEAST_MIB, stats.SAME_WITHIN * min(sizes)):
        return None
    samples = [Sample(at, mib, mib, mib) for at, mib in zip(along.places, sizes, strict=True)]
    return _clause(along, samples, "peak memory", "MiB")


def _along(key: str, keys: Sequence[str], measured: Sequence[MeasuredResult]) -> Iterator[Series]:
    groups = defaultdict(list)
    for result in measured:
        own = result.labels
        if type(own.get(key)) in (int, float) and math.isfinite(own[key]):
            groups[" ".join(f"{k}={show(own.get(k))}" for k in keys if k != key)].append(result)
    for fixed, points in groups.items():
        found = Series(key, fixed, sorted(points, key=lambda point: point.labels[key]))
        if found.places == [rank_count(point.record.config) for point in found.points]:
            continue  # a step does more work on more ranks, and report/ranks.py has the answer
        if len(set(found.places)) == len(points) >= _FEWEST_VALUES:
            yield found


def _clause(along: Series, samples: Sequence[Sample], what: str, unit: str) -> str | None:
    key, places = along.key, along.places
    # A whole unit of a key such as a dropout rate would lie far outside what was measured.
    is_whole = all(type(place) is int for place in places)
    stride = 1 if is_whole else min(b - a for a, b in pairwise(places))
    each = f"each +{stride:g}"
    match pieces(samples):
        case [line] if not line.low <= 0 <= line.high:
            return f"{each} in {key} {_change(line, stride, unit, f' of {what}')} {_span(line)}"
        case [first, second]:
            return (
                f"{what} is not a line in {key}: {each} {_change(first, stride, unit)} "
                f"{_span(first)}, and {_change(second, stride, unit)} {_span(second)}"
            )
    return None


def _change(piece: Piece, stride: float, unit: str, of_what: str = "") -> str:
    if piece.low <= 0 <= piece.high:
        return "makes no clear change"
    low, slope, high = (
        text.rounded(size)
        for size in sorted(abs(stride * s) for s in (piece.low, piece.slope, piece.high))
    )
    interval = f" ({low}–{high})" if low != high else ""
    return f"{'adds' if piece.slope > 0 else 'saves'} about {slope} {unit}{interval}{of_what}"


def _span(piece: Piece) -> str:
    return f"from {show(piece.start)} to {show(piece.end)}"


def pieces(samples: Sequence[Sample]) -> list[Piece]:
    """One piece if a line fits, else two that meet at a sample, else none. `at` must ascend."""
    values = [sample.value for sample in samples]
    wide = [_widened(sample, max(values) - min(values)) for sample in samples]
    first, last = samples[0], samples[-1]
    if _is_line(wide):
        return [_between(first, last)]
    knees = [
        knee
        for knee in range(1, len(samples) - 1)
        if _is_line(wide[: knee + 1]) and _is_line(wide[knee:])
    ]
    if not knees:
        return []
    best = min(knees, key=lambda k: max(_worst_miss(samples[: k + 1]), _worst_miss(samples[k:])))
    return [_between(first, samples[best]), _between(samples[best], last)]


def _widened(sample: Sample, rise: float) -> Sample:
    slack = min(_SLACK_OF_RISE * rise, _SLACK_OF_VALUE * sample.value)
    low, high = min(sample.low, sample.value - slack), max(sample.high, sample.value + slack)
    return sample._replace(low=low, high=high)


def _between(first: Sample, last: Sample) -> Piece:
    run = last.at - first.at
    rises = (last.value - first.value, last.low - first.high, last.high - first.low)
    return Piece(first.at, last.at, *(rise / run for rise in rises))


def _is_line(samples: Sequence[Sample]) -> bool:
    """A line passes through every interval exactly if one slope suits every pair of them."""
    at, _, low, high = np.array(samples, dtype=float).T
    first, last = np.triu_indices(len(samples), k=1)
    run = at[last] - at[first]
    least_slopes, most_slopes = (low[last] - high[first]) / run, (high[last] - low[first]) / run
    return bool(least_slopes.max() <= most_slopes.min())


def _worst_miss(samples: Sequence[Sample]) -> float:
    first, slope = samples[0], _between(samples[0], samples[-1]).slope
    return max(abs(first.value + slope * (s.at - first.at) - s.value) for s in samples)
