"""The drawings of one sweep's results. Each is None where there is nothing to draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import Any, TypeGuard

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator, NullLocator

from mlbench.core.config import show
from mlbench.core.point import varying
from mlbench.report import text
from mlbench.report.canvas import (
    GREY,
    NAMED_ROWS,
    PALETTE,
    RED,
    RING,
    STYLE,
    Canvas,
    label,
    number_rows,
    scale,
)
from mlbench.report.causes import explained, place_of
from mlbench.report.ranks import has_scaling
from mlbench.report.text import baseline_ids, ideals, style, titles
from mlbench.results.columns import PART_COLUMNS
from mlbench.results.metrics import busy_rounds, phase_column
from mlbench.results.rows import (
    MeasuredResult,
    PredictedResult,
    Result,
    only_measured,
    only_predicted,
)
from mlbench.results.scaling import is_against_one_rank
from mlbench.results.steps import flat, phase_times, step_times

_VERDICTS = {
    "faster": ("#00795a", "<"),
    "slower": (RED, ">"),
    "same": (PALETTE[0], "o"),
    "unclear": ("#b87800", "D"),
    "baseline": (GREY, "s"),
}
_COSTS = {"step_ms": "step time (ms)", "peak_mib": "peak memory (MiB)"}
_UNMARKED = "#cbd0d8"
_MARKERS = "osD^vPX<>p"  # one for each colour, so that a point shows from behind another
_TICKS = 8
_EXPLAINED = 4  # points


@rc_context(STYLE)
def ratios(results: Sequence[Result]) -> Canvas | None:
    if not any(r.record.baseline and _is_number(r.values.get("ratio")) for r in results):
        return None
    return _ratios(results, "", "step time ÷ the baseline's")


@rc_context(STYLE)
def causes(results: Sequence[Result]) -> Canvas | None:
    """A panel for the time and one for the memory of each of the first points that have causes."""
    canvas, names = Canvas(), titles(results)
    for result, found in explained(results)[:_EXPLAINED]:
        for kind, unit in (("time", "ms a step"), ("memory", "peak MiB")):
            if not (own := found.of(kind)):
                continue
            meaning = f"change in {unit} at {names[result]}" if result.record.baseline else unit
            axes = canvas.rows([label(f"{place_of(c)}  {c.source}") for c in own], meaning)
            for row, cause in enumerate(own, 1):
                amount = (cause.value if cause.change is None else cause.change) or 0
                is_worse = cause.change is not None and amount > 0
                axes.barh(row, amount, height=0.3, color=RED if is_worse else PALETTE[0])
                if cause.change_low is not None and cause.change_high is not None:
                    axes.hlines(row, cause.change_low, cause.change_high, color="black", lw=1)
    return canvas if canvas.axes else None


@rc_context(STYLE)
def scaling(results: Sequence[Result]) -> Canvas | None:
    if not any(map(has_scaling, results)):
        return None
    ones = baseline_ids(list(filter(has_scaling, results)))
    shown = [r for r in results if is_against_one_rank(r.record) or r.record.id in ones]
    return _ratios(shown, "throughput_", "throughput ÷ that of one rank", among=results)


def _ratios(
    results: Sequence[Result], prefix: str, meaning: str, among: Sequence[Result] = ()
) -> Canvas:
    canvas, titled = Canvas(), _names(among or results)
    axes = canvas.rows([f"{titled[r]}{_ratio_note(r, prefix)}" for r in results], meaning)
    axes.axvline(1, color=GREY, lw=1)
    few, key, reach = len(results) <= NAMED_ROWS, [], [0.95, 1.05]
    for verdict, (colour, marker) in _VERDICTS.items():
        rows = {
            n: r.values
            for n, r in enumerate(results, 1)
            if r.values.get(f"{prefix}verdict") == verdict
        }
        if not rows:
            continue
        if prefix:  # more throughput lies to the right
            marker = {"<": ">", ">": "<"}.get(marker, marker)
        value, low, high = (
            [values[prefix + name] or values[f"{prefix}ratio"] for values in rows.values()]
            for name in ("ratio", "ratio_low", "ratio_high")
        )
        axes.hlines(list(rows), low, high, color=colour, lw=2 if few else 0.8)
        axes.plot(value, list(rows), marker, color=colour, ms=6 if few else 2.5)
        key.append((verdict, colour, marker))
        reach += filter(_is_number, low + high)
    axes.update_datalim([(0.95, 1), (1.05, 1)])
    axes.autoscale(axis="x")
    scale(axes.xaxis, reach, from_zero=False)
    canvas.key(key + _mark_missing(axes, results, "ratio"))
    return canvas


@rc_context(STYLE)
def costs(results: Sequence[Result], axis: str | None = None) -> Canvas | None:
    """Lines along a numeric key, or bars if none was swept."""
    if not only_measured(results):
        return None
    canvas = Canvas()
    if axis := axis or _numeric_axis(results):
        _lines(canvas, results, axis)
        return canvas
    for colour, (column, meaning) in zip(PALETTE, _COSTS.items(), strict=False):
        names = [
            f"{name}: {text.number(r.values[column])}" if column in r.values else name
            for r, name in _names(results).items()
        ]
        axes = canvas.rows(names, meaning)
        _bars(axes, [[r.values.get(column) or 0 for r in results]], [colour])
        missing = _mark_missing(axes, results, column)
    canvas.key(missing)
    return canvas


@rc_context(STYLE)
def phases(results: Sequence[Result]) -> Canvas | None:
    spent: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(results))
    for row, result in enumerate(results):
        if isinstance(result, MeasuredResult):
            for name in phase_times(result.record.timing):
                spent[name][row] = result.values[phase_column(name)]
    if not spent:
        return None
    largest = sorted(spent, key=lambda name: -sum(spent[name]))[: len(PALETTE)]
    names = [name for name in spent if name in largest]
    parts = [spent[name] for name in names]
    steps = [result.values.get("step_ms", 0) for result in results]
    parts.append(np.maximum(0, steps - np.sum(parts, axis=0)).tolist())
    colours = [*PALETTE[: len(names)], _UNMARKED]
    canvas = Canvas()
    axes = canvas.rows(list(_names(results).values()), "ms per step")
    _bars(axes, parts, colours)
    key = [(n, c, "s") for n, c in zip([*names, "rest of the step"], colours, strict=True)]
    canvas.key(key + _mark_missing(axes, results, "step_ms"))
    return canvas


@rc_context(STYLE)
def predicted_memory(results: Sequence[Result]) -> Canvas | None:
    if not (predicted := only_predicted(results)):
        return None
    limits = {n: r.values["limit_mib"] for n, r in enumerate(results, 1) if r.values["limit_mib"]}
    most = max([*limits.values(), *(result.values["predicted_peak_mib"] for result in predicted)])
    unit, mib = ("GiB", 1024) if most >= 1024 else ("MiB", 1)
    canvas = Canvas()
    names = [f"{name}: {_fit_note(result)}" for result, name in titles(results).items()]
    axes = canvas.rows(names, f"predicted peak ({unit})")
    parts = [[(r.values[name] or 0) / mib for r in results] for name in PART_COLUMNS.values()]
    colours = [*PALETTE[: len(parts) - 1], _UNMARKED]
    _bars(axes, parts, colours)
    key = [(n.replace("_", " "), c, "s") for n, c in zip(PART_COLUMNS, colours, strict=True)]
    if limits:
        rows, sizes = np.array(list(limits)), np.array(list(limits.values()))
        axes.vlines(sizes / mib, rows - 0.75, rows + 0.25, color=RED, lw=1.5, zorder=2)
        scale(axes.xaxis, [0, most / mib])
        key.append(("limit" if len(set(sizes)) > 1 else f"limit: {text.size(sizes[0])}", RED, "|"))
    missing = _mark_missing(axes, results, "predicted_peak_mib")
    canvas.key(key + [("not predicted", colour, mark) for _, colour, mark in missing])
    return canvas


def _fit_note(result: Result) -> str:
    if not isinstance(result, PredictedResult):
        return result.outcome
    words = {"yes": ", fits", "close": ", close", "no": ", does not fit", None: ""}
    return text.size(result.values["predicted_peak_mib"]) + words[result.values["fits"]]


@rc_context(STYLE)
def drift(results: Sequence[Result]) -> Canvas | None:
    names, measured = _names(results), only_measured(results)
    if not (axis := _drift_axis(measured)):
        return None
    column, meaning = axis
    shown = [result for result in measured if _is_number(result.values.get(column))]
    x, y = ([result.values[name] for result in shown] for name in (column, "step_ms"))
    canvas = Canvas()
    axes = canvas.panel(2.4)
    axes.set(xlabel=label(f"{column} ({meaning})"), ylabel=_COSTS["step_ms"])
    axes.grid()
    key = []
    if len(measured) <= len(PALETTE):
        styles = zip(measured, PALETTE, _MARKERS, strict=False)  # the colours of `rounds`
        key = [(names[r], colour, marker) for r, colour, marker in styles if r in shown]
        for across, up, (_, colour, marker) in zip(x, y, key, strict=True):
            axes.plot(across, up, marker, color=colour, ms=7, alpha=0.85)
    else:
        axes.plot(x, y, "o", color=PALETTE[0], ms=3.5, alpha=0.6)
        ends = {values.index(end(values)) for values in (x, y) for end in (min, max)}
        for i, colour in zip(sorted(ends), PALETTE[1:], strict=False):
            axes.plot(x[i], y[i], "D", color=colour, ms=6)
            key.append((names[shown[i]], colour, "D"))
    scale(axes.xaxis, x, from_zero=False)
    scale(axes.yaxis, y)
    if absent := len(results) - len(shown):
        key.append((f"not drawn: {text.count(absent, 'point')} with no {column}", GREY, ""))
    canvas.key(key)
    return canvas


@rc_context(STYLE)
def rounds(results: Sequence[Result]) -> Canvas | None:
    """A line for each point, or a row of colours if there are many."""
    if not (measured := only_measured(results)):
        return None
    canvas = Canvas()
    if len(measured) <= len(PALETTE):
        axes, key, busy = _round_lines(canvas, results)
    else:
        axes, key, busy = _round_map(canvas, results)
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(_TICKS, integer=True, min_n_ticks=1))
    if busy:
        size = 6.5 if key else 2
        axes.plot(*zip(*busy, strict=True), "o", color="black", ms=size, mfc="none", mew=0.7)
        key.append(("busy: other processes took the cores", "black", RING))
    canvas.key(key)
    return canvas


Key = list[tuple[str, str, str]]
Rounds = tuple[Axes, Key, list[tuple[float, float]]]  # with the places of the busy ones


def _round_lines(canvas: Canvas, results: Sequence[Result]) -> Rounds:
    axes, names = canvas.panel(2.4), _names(results)
    key: Key = []
    busy = []
    every: list[float] = []
    for result, colour in zip(only_measured(results), PALETTE, strict=False):
        sets = step_times(result.record.timing)
        times = flat(sets)
        gaps = list(accumulate(map(len, sets)))
        line = np.insert(np.array(list(enumerate(times, 1)), float), gaps, np.nan, axis=0)
        axes.plot(*line.T, "o-", color=colour, ms=2.5, lw=1)
        busy += [(float(n), times[n - 1]) for n in _busy(result)]
        every += filter(_is_number, times)
        key.append((names[result], colour, "o"))
    axes.set_ylabel(_COSTS["step_ms"])
    axes.grid(axis="y")
    scale(axes.yaxis, every)
    return axes, key, busy


def _round_map(canvas: Canvas, results: Sequence[Result]) -> Rounds:
    cells = np.full((len(results), max(r.values.get("rounds", 0) for r in results)), np.nan)
    busy = []
    for row, result in enumerate(results):
        if isinstance(result, MeasuredResult) and result.values["step_ms"]:
            times = flat(step_times(result.record.timing))
            cells[row, : len(times)] = np.divide(times, median(times) or np.nan)
            busy += [(float(n), row + 1.0) for n in _busy(result)]
    axes = canvas.panel(min(5, 2 + 0.02 * len(results)))
    extent = (0.5, cells.shape[1] + 0.5, len(results) + 0.5, 0.5)
    image = axes.imshow(
        cells,
        cmap="coolwarm",
        norm=LogNorm(0.5, 2),
        aspect="auto",
        extent=extent,
        interpolation="none",
    )
    number_rows(axes, len(results))
    bar = canvas.colorbar(image, cax=canvas.panel(0.1), orientation="horizontal")
    bar.set_ticks([0.5, 0.7, 1, 1.4, 2], labels=["≤ 0.5", "0.7", "1", "1.4", "≥ 2"])
    bar.ax.xaxis.set_minor_locator(NullLocator())
    bar.set_label("step time ÷ the point's median; white is not measured")
    return axes, [], busy


def _busy(result: MeasuredResult) -> list[int]:
    flags = flat(busy_rounds(result.record, result.record.timing))
    return [number for number, flag in enumerate(flags, 1) if flag]


def _lines(canvas: Canvas, results: Sequence[Result], axis: str) -> None:
    values = {show(result.labels[axis]): result.labels[axis] for result in results}
    numbers = sorted((name for name in values if _is_number(values[name])), key=values.__getitem__)
    order = numbers + [name for name in values if name not in numbers]
    at = {name: values[name] if order == numbers else i for i, name in enumerate(order)}
    others = [key for key in varying([result.labels for result in results]) if key != axis]
    series = defaultdict(list)
    for result in sorted(results, key=lambda result: at[show(result.labels[axis])]):
        series[_described(result, others)].append(result)
    # Too many lines for a colour each share colours by their first keys.
    while len({_described(result, others) for result in results}) > len(PALETTE):
        others.pop()
    names = dict.fromkeys(_described(result, others) for result in results)
    styles = dict(zip(names, zip(PALETTE, _MARKERS, strict=True), strict=False))
    for column, meaning in _COSTS.items():
        axes = canvas.panel(1.6, below=0.58)
        for line in series.values():
            x = [at[show(result.labels[axis])] for result in line]
            y = np.array([result.values.get(column) for result in line], float)
            colour, marker = styles[_described(line[0], others)]
            size = 6 if len(results) <= NAMED_ROWS else 2
            axes.plot(x, y, color=colour, marker=marker, ms=size, mfc="none")
        missing = [at[show(r.labels[axis])] for r in results if column not in r.values]
        edge = axes.get_xaxis_transform()
        axes.plot(missing, [1] * len(missing), "x", color="black", transform=edge, clip_on=False)
        axes.update_datalim([(place, 1) for place in at.values()], updatey=False)
        axes.autoscale(axis="x")
        scale(axes.yaxis, [r.values[column] for r in results if _is_number(r.values.get(column))])
        scale(axes.xaxis, list(at.values()), from_zero=False)
        if order != numbers or _have_room_as_ticks(axes, list(at.values())):
            ticks = order[:: math.ceil(len(order) / _TICKS)]
            axes.set_xticks([at[n] for n in ticks], [label(n, 48 // len(ticks)) for n in ticks])
        axes.set(xlabel=label(axis), ylabel=meaning)
        axes.grid(axis="y")
    key = [(name, *look) for name, look in styles.items() if name]
    canvas.key(key + ([("not measured", "black", "x")] if missing else []))


def _have_room_as_ticks(axes: Axes, values: Sequence[float]) -> bool:
    """A search's values crowd around its answers, where their labels would overlap."""
    places = axes.xaxis.get_transform().transform(np.array(values, float))
    return len(values) <= _TICKS and bool(all(np.diff(places) >= np.ptp(places) / (2 * _TICKS)))


def _bars(axes: Axes, parts: Sequence[Sequence[float]], colours: Sequence[str]) -> None:
    """Draw stacked bars. A collection for each part is far quicker than a patch for each bar."""
    left = np.zeros(len(parts[0]))
    half = 0.16 if len(left) <= NAMED_ROWS else 0.42
    for part, colour in zip(parts, colours, strict=True):
        boxes = [
            [(a, y - half), (b, y - half), (b, y + half), (a, y + half)]
            for y, (a, b) in enumerate(zip(left, left + part, strict=True), 1)
        ]
        axes.add_collection(PolyCollection(boxes, facecolors=colour, linewidths=0), autolim=False)
        left = left + part
    scale(axes.xaxis, [0, *filter(_is_number, left.tolist())])


def _mark_missing(axes: Axes, results: Sequence[Result], column: str) -> Key:
    rows = [row for row, result in enumerate(results, 1) if result.values.get(column) is None]
    at, size = axes.get_yaxis_transform(), 5 if len(results) <= NAMED_ROWS else 3
    axes.plot([0.012] * len(rows), rows, "x", color="black", ms=size, transform=at)
    return [("no ratio" if column == "ratio" else "not measured", "black", "x")] if rows else []


def _numeric_axis(results: Sequence[Result]) -> str | None:
    """The swept key with the most numbers."""
    numbers = {
        key: len({result.labels[key] for result in results if _is_number(result.labels[key])})
        for key in varying([result.labels for result in results])
    }
    keys = [key for key in numbers if numbers[key] > 1 and key not in ("repeat", "seed")]
    return max(keys, key=numbers.__getitem__, default=None)


def _drift_axis(measured: Sequence[MeasuredResult]) -> tuple[str, str] | None:
    """The first column by which any point departs from its baseline, and how to read it."""
    compared = [result for result in measured if result.record.baseline]
    for name in dict.fromkeys(name for result in measured for name in ideals(result)):
        for result in compared:
            value, ideal = result.values.get(name), ideals(result).get(name)
            if ideal is None or not _is_number(value):
                continue
            if not math.isclose(value, ideal, rel_tol=1e-6):
                return name, style(result, name).ideal_means or "from the baseline"
    return None


def _ratio_note(result: Result, prefix: str) -> str:
    value, low, high = (result.values.get(f"{prefix}ratio{end}") for end in ("", "_low", "_high"))
    if value is None or not result.record.baseline:
        return ""
    return f": {text.ratio(value, low, high)[0]}×" + (", no interval" if low is None else "")


def _names(results: Sequence[Result]) -> dict[Result, str]:
    return {
        result: name if result.is_measured else f"{name}: {result.outcome}"
        for result, name in titles(results).items()
    }


def _described(result: Result, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={show(result.labels[key])}" for key in keys)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < 1e300
