"""One sweep's table as text, for any medium: constants in the heading, and the rest in columns."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from mlbench.core.config import has_own_setup, select, show
from mlbench.core.point import varying
from mlbench.report import ranks, text
from mlbench.report.answer import answer
from mlbench.report.text import (
    Titles,
    baseline_ids,
    does_other_work,
    has_telling_memory_ratio,
    ideals,
    shown_drift,
    shown_facts,
    throughput_unit,
    titles,
    with_total,
)
from mlbench.results.metrics import main_stream_columns, phase_column, rate_column
from mlbench.results.rows import MeasuredResult, Result, only_measured
from mlbench.results.scaling import EFFICIENCY, EFFICIENCY_COLUMNS
from mlbench.results.steps import phase_times

LOAD_MARK = "*"
_NAMED = 4  # points that a note lists
_KINDS_LISTED_BY_TEXT = ("workload", "slow_half")  # each of their texts is a warning of its own
_TELLING_MOVE = 0.03
_MEANINGS = {
    "drift_rel": "drift rel: how far its output has moved, as a share of that output's size",
    "drift_max": "drift max: the most that one number of its output has moved",
    "drift_own": "drift own: the drift rel between two runs with no change",
    "compile_s": "compile s: once, from an empty cache. It is not part of the step",
}
_FIRST = ("python", "torch", "cuda")

Versions = dict[str, str]  # by package


class Rank(IntEnum):
    """The order in which columns get room in a terminal."""

    MAIN = auto()
    LOSS = auto()  # what a point gives up for its speed
    MOVED = auto()  # a part of the step that differs between the rows
    CHOSEN = auto()  # by the workload
    SECOND_VERDICT = auto()  # of the ratio just before it
    CONTEXT = auto()
    DETAIL = auto()


@dataclass
class Column:
    header: str  # it may be broken at its spaces
    cells: list[str]
    numeric: bool = True
    rank: Rank = Rank.MAIN
    constant: str | None = None  # what can stand for all its cells; empty if they mean nothing
    full_name: str | None = None  # for a note, if the header is clear only beside its neighbours
    meaning: str | None = None  # for the legend
    moves: float = 0  # how much of a step the difference between its rows is


@dataclass
class Table:
    question: str | None
    heading: list[str]
    labels: list[Column]
    columns: list[list[Column]]  # in runs that belong side by side, each ranked by its first
    legend: list[str]
    failures: list[str]
    warnings: list[str]
    answer: list[str]
    to_paste: Sequence[str] = ()  # lines after the answer, which must not be wrapped

    @property
    def whole_legend(self) -> list[str]:
        """For where every column is shown."""
        meanings = [column.meaning for run in self.columns for column in run]
        return [*self.legend, *filter(None, meanings)]


Tabulate = Callable[[Sequence[Result]], Table]  # for the results of one sweep


def table(results: Sequence[Result]) -> Table:
    labels = [result.labels for result in results]
    keys = varying(labels)
    questions = {result.record.config["rules"]["question"] for result in results}
    against, note = _baselines(results)
    legend = [note] if note else []
    legend += ranks.legend(results)
    return Table(
        question=questions.pop() if len(questions) == 1 else None,
        heading=list(heading(results, keys)),
        labels=label_columns(results),
        columns=[*_main_columns(results), *against, *([c] for c in _other_columns(results))],
        legend=legend,
        failures=by_text(results, _reasons),
        warnings=_warnings(results),
        answer=answer(results),
    )


def label_columns(results: Sequence[Result]) -> list[Column]:
    if text.has_mixed_changes(results):
        return [Column("change", list(titles(results).values()), numeric=False)]
    labels = [result.labels for result in results]
    return [
        Column(key, [show(own[key]) for own in labels], numeric=False) for key in varying(labels)
    ]


def heading(results: Sequence[Result], varied: Sequence[str]) -> Iterator[str]:
    constant = {k: v for k, v in results[0].labels.items() if k not in varied}
    optional = ("model", "optimizer", "compile", "precision")
    hidden = {key for key in optional if not constant.get(key)}
    config = results[0].record.config
    if has_own_setup(config) and "command" not in varied:
        hidden |= {"workload", "command"}
        yield shlex.join(map(show, config["workload"]["command"]))
    yield "  ".join(f"{key}={show(value)}" for key, value in constant.items() if key not in hidden)
    yield from machines(results)
    yield from differing_versions(results)
    yield from ranks.heading(results)
    if counts := _constant_counts(results):
        yield "  ".join(f"{name}={count:,}" for name, count in counts.items())
    measured = only_measured(results) or results
    notes = _grouped(measured, lambda result: result.record.notes)
    if shared := [note for note, whose in notes.items() if len(whose) == len(measured)]:
        yield "; ".join(shared)
    names = titles(results)
    for note, whose in notes.items():
        if note not in shared:
            yield f"{_who(whose, names)}: {note}"


def machines(results: Sequence[Result]) -> list[str]:
    found, versions = [], differing_versions(results)
    torches = {r.record.environment.versions.get("torch") for r in only_measured(results)}
    for result in results:
        environment = result.record.environment
        if threads := environment.threads:
            device = environment.gpu or environment.cpu
            is_named_below = versions and len(torches) > 1
            torch = "" if is_named_below else f", torch {environment.versions.get('torch')}"
            found.append(f"{device}, {text.count(threads, 'thread')}{torch}")
    return list(dict.fromkeys(found))


def _constant_counts(results: Sequence[Result]) -> dict[str, int]:
    """The parameter counts that the workload shows, where every point has the same."""
    measured = only_measured(results)
    shown = {name for result in measured for name in result.record.config["rules"]["columns"]}
    constant: dict[str, int] = {}
    for name in ("params", "trainable_params"):
        counts = {result.values.get(name) for result in measured}
        if name in shown and len(counts) == 1 and (count := counts.pop()) is not None:
            constant[name] = count
    return constant


def _baselines(results: Sequence[Result]) -> tuple[list[list[Column]], str | None]:
    """Names the baseline once where one description fits every row, else in a column."""
    compared = [result for result in results if result.record.baseline and "ratio" in result.values]
    if not compared:
        return [], None
    ids = baseline_ids(compared)
    named = {result.values["baseline"] for result in compared}
    sets = sorted({result.values["sets"] for result in compared})
    amount = " to ".join(map(str, dict.fromkeys(sets[:1] + sets[-1:])))
    method = f"with its {text.interval_name(*compared)} over {amount} sets of fresh processes"
    method += f". {_horizon(compared)}"
    is_mixed = any(map(does_other_work, only_measured(results)))
    ratio = "ratios: step time or throughput" if is_mixed else "ratio: step time"
    if _compared_phases(results) and not is_mixed:
        ratio = "ratios: the step's or a phase's time"
    own = [title for result, title in titles(results).items() if result.record.id in ids]
    if len(ids) == 1 and own:
        return [], f"{ratio} ÷ that of {own[0]}, {method}"
    if len(named) == 1:
        return [], f"{ratio} ÷ that of the same point at {named.pop()}, {method}"
    cells = [result.values.get("baseline") or "" for result in results]
    return [[Column("against", cells, numeric=False)]], f"{ratio} ÷ its baseline's, {method}"


def _horizon(results: Sequence[Result]) -> str:
    shortest = min(result.values["longest_run"] for result in results)
    return f"Work that a step does less often than once in {shortest:,} steps may be missed"


def _main_columns(results: Sequence[Result]) -> Iterator[list[Column]]:
    measured, unit = only_measured(results), throughput_unit(results)
    by_throughput = bool(unit) and any(map(does_other_work, measured))
    yield [_column(results, "step_ms")]
    if len(results) > 1 or results[0].record.baseline or not results[0].is_measured:
        columns = _ratio_columns(results, "")
        columns[0].full_name = "step ratio"
        if by_throughput:
            columns[0].rank = Rank.DETAIL
        elif len(results) > 1 and _compared_phases(results):  # those answer the question
            columns[0].rank = Rank.CONTEXT
        yield columns
    yield [_column(results, "peak_mib")]
    if any(result.record.baseline and result.values.get("memory_ratio") for result in results):
        column = _side_column(results, "memory_ratio", Rank.CONTEXT)
        if not any(map(has_telling_memory_ratio, measured)):
            column.constant = ""
        yield [column]
    if unit:
        rate = _column(results, rate_column(unit))
        # A stream's waits say more than the whole step's rate, unless that rate has the verdict.
        if not by_throughput and any(main_stream_columns(result.record) for result in measured):
            rate.rank = Rank.DETAIL
        yield [rate]
    if by_throughput:
        yield _ratio_columns(results, "throughput_")
    if any(map(ranks.has_scaling, measured)):
        efficiency, interval = _efficiency_columns(results)
        yield from ([efficiency], [interval])
    for name in _compared_phases(results):
        if any(phase_column(name) in result.values for result in measured):
            yield [_side_column(results, phase_column(name), Rank.CHOSEN)]
        if len(results) > 1:
            ratio, interval, verdict = _ratio_columns(results, f"{name}_")
            ratio.rank, verdict.rank = Rank.CHOSEN, Rank.SECOND_VERDICT
            yield from ([ratio, interval], [verdict])


def _compared_phases(results: Sequence[Result]) -> list[str]:
    rules = [result.record.config["rules"] for result in results]
    return list(dict.fromkeys(name for rule in rules for name in rule["compare_phases"]))


def _other_columns(results: Sequence[Result]) -> Iterator[Column]:
    measured = only_measured(results)
    # Where nothing drifts, columns of zeros would suggest that nothing is lost.
    drifts = any(map(_drifts, measured))
    chosen, drift, phases, rates, facts = list[str](), [], [], [], []
    for result in measured:
        record = result.record
        chosen += [name for name in record.config["rules"]["columns"] if name not in chosen]
        if drifts:
            drift += shown_drift(result)
        phases += [phase_column(name) for name in phase_times(record.timing)]
        rates += [rate_column(unit) for unit in record.counts][:1]
        if not record.config["rules"]["columns"]:
            facts += shown_facts(result)
    elsewhere = {*_constant_counts(results), *map(phase_column, _compared_phases(results))}
    if unit := throughput_unit(results):
        elsewhere.add(rate_column(unit))
    whole = ["step_min_ms", "step_p95_ms", "step_max_ms", "epoch_s", "compile_s"]
    # A phase that the workload does not list follows those that it does.
    last = max((at for at, name in enumerate(chosen, 1) if name in phases), default=0)
    ordered = [*chosen[:last], *phases, *chosen[last:]] if last else [*chosen, *drift, *phases]
    for name in dict.fromkeys([*ordered, *drift, *rates, *whole, *facts]):
        if name not in elsewhere and any(r.values.get(name) is not None for r in measured):
            if any(name in main_stream_columns(result.record) for result in measured):
                rank = Rank.MAIN
            elif name == "drift_max" and "drift_rel" in drift:
                rank = Rank.DETAIL
            elif name == "compile_s" or any(name in ideals(result) for result in measured):
                rank = Rank.LOSS
            elif name in phases and _moves(measured, name) > _TELLING_MOVE:
                rank = Rank.MOVED
            elif name == "epoch_s":
                rank = Rank.CHOSEN
            elif name in chosen:
                is_text = any(isinstance(r.values.get(name), str | list) for r in measured)
                rank = Rank.CONTEXT if is_text else Rank.CHOSEN
            else:
                rank = Rank.DETAIL if name in rates else Rank.CONTEXT
            column = _side_column(results, name, rank)
            column.meaning = _MEANINGS.get(name)
            column.moves = _moves(measured, name) if rank == Rank.MOVED else 0
            yield column


def _moves(measured: Sequence[MeasuredResult], phase: str) -> float:
    times = [result.values.get(phase) or 0 for result in measured]
    return (max(times) - min(times)) / (min(r.values["step_ms"] for r in measured) or 1)


def _side_column(results: Sequence[Result], name: str, rank: Rank) -> Column:
    column = _column(results, name)
    cells = [cell for cell, r in zip(column.cells, results, strict=True) if r.is_measured]
    column.rank = rank
    if len(cells) > 1 and len(set(cells)) == 1:
        column.constant = cells[0].strip()
    return column


def _drifts(result: MeasuredResult) -> bool:
    ideal = ideals(result)
    return any(result.values[name] not in (None, ideal[name]) for name in shown_drift(result))


def _column(results: Sequence[Result], name: str) -> Column:
    values = [result.values.get(name) for result in results]
    cells = [with_total(result, result.values, name) for result in results]
    rates = {rate_column(unit) for r in only_measured(results) for unit in r.record.counts}
    suffers_from_load = name in ("step_ms", "flops_per_s", *rates)
    if suffers_from_load and any(result.values.get("under_load") for result in results):
        marks = [LOAD_MARK if result.values.get("under_load") else " " for result in results]
        cells = [cell + mark for cell, mark in zip(cells, marks, strict=True)]
    header = name.replace("_per_s", " /s").replace("_", " ")
    header = header.replace(" mib", " MiB").replace(" pct", " %")
    return Column(header, cells, not any(isinstance(value, str | list) for value in values))


def _ratio_columns(results: Sequence[Result], prefix: str) -> list[Column]:
    ratios, intervals, verdicts = [], [], []
    for result in results:
        verdict = result.values.get(f"{prefix}verdict")
        estimate = [result.values.get(f"{prefix}ratio{end}") for end in ("", "_low", "_high")]
        ratio, interval = ("1", "") if verdict == "baseline" else text.ratio(*estimate)
        ratios.append(ratio)
        intervals.append(interval)
        if not result.is_measured:
            verdict = result.outcome
        verdicts.append(verdict or text.UNKNOWN)
    return [
        Column(f"{prefix.replace('_', ' ')}ratio", ratios),
        Column(text.interval_name(*results), intervals),
        Column("verdict", verdicts, numeric=False),
    ]


def _efficiency_columns(results: Sequence[Result]) -> tuple[Column, Column]:
    cells = [
        text.ratio(*(result.values.get(name) for name in EFFICIENCY_COLUMNS))
        if ranks.has_scaling(result) or result.values.get(EFFICIENCY) is None
        else ("1", "")
        for result in results
    ]
    values, intervals = map(list, zip(*cells, strict=True))
    interval = Column(
        text.interval_name(*results),
        intervals,
        rank=Rank.DETAIL,
        full_name="the efficiency's interval",
    )
    return Column("scaling efficiency", values), interval


def _reasons(result: Result) -> Iterator[str]:
    """Why a row, or a value that the table would show, is missing."""
    values = result.values
    if not isinstance(result, MeasuredResult):
        yield f"{result.outcome}: {values['reason']}"
        return
    record = result.record
    chosen = record.config["rules"]["columns"]
    reasons = {"ratio": _why_unknown(result, "ratio"), "examine": record.reasons.get("examine")}
    reasons |= {name: _why_unknown(result, name) for name in ("verdict", *chosen)}
    if not reasons["ratio"]:
        reasons[EFFICIENCY] = _why_unknown(result, EFFICIENCY)
    if not record.other_task:
        reasons["drift"] = record.reasons.get("drift")
        for name in shown_drift(result):
            if record.reasons.get(name) != reasons["drift"]:
                reasons[name] = record.reasons.get(name)
    for name, reason in reasons.items():
        if reason:
            yield f"no {name}: {reason}"


def _why_unknown(result: Result, name: str) -> str | None:
    return result.values.get(f"{name}_reason") if result.values.get(name) is None else None


def _warnings(results: Sequence[Result]) -> list[str]:
    """Each kind once: one point's own words, and how many more it applies to."""
    names = titles(results)
    kinds: dict[str, list[tuple[Result, str]]] = defaultdict(list)
    for result in results:
        for warning in result.record.warnings:
            kind = warning.text if warning.kind in _KINDS_LISTED_BY_TEXT else warning.kind
            kinds[kind].append((result, warning.text))
    if "load" in kinds:  # which explains the mark
        kinds["load"] = [(result, f"({LOAD_MARK}) {said}") for result, said in kinds["load"]]
    lines = []
    for (first, said), *rest in kinds.values():
        if all(other == said for _, other in rest):
            who = _who([first, *(result for result, _ in rest)], names)
            lines.append(f"{who}: {said}" if len(results) > 1 else said)
        else:
            lines.append(f"{names[first]}: {said} Likewise {_who([r for r, _ in rest], names)}.")
    return lines


def by_text(results: Sequence[Result], texts: Callable[[Result], Iterable[str]]) -> list[str]:
    names = titles(results)
    return [f"{_who(whose, names)}: {said}" for said, whose in _grouped(results, texts).items()]


def _grouped(
    results: Sequence[Result], texts: Callable[[Result], Iterable[str]]
) -> dict[str, list[Result]]:
    grouped = defaultdict(list)
    for result in results:
        for said in texts(result):
            grouped[said].append(result)
    return grouped


def _who(whose: Sequence[Result], names: Titles) -> str:
    if len(whose) == len(names) > 1:
        return "every point"
    more = f" and {len(whose) - _NAMED} more" if len(whose) > _NAMED else ""
    return ", ".join(names[result] for result in whose[:_NAMED]) + more


def differing_versions(results: Sequence[Result]) -> list[str]:
    """A line for each `env.python`. None at all where there is only one."""
    sides = _sides(results)
    if len(sides) < 2:
        return []
    lines = {python: _own_versions(own, list(sides.values())) for python, own in sides.items()}
    if not any(lines.values()):
        return ["the environments have the same versions of Python and of the imported packages"]
    return [f"python={python}: {line}" for python, line in lines.items() if line]


def _sides(results: Sequence[Result]) -> dict[str, Versions]:
    """What each environment ran. One that changed before a resume shows all its versions."""
    seen: dict[str, dict[str, dict[str, None]]] = {}
    for record in (result.record for result in only_measured(results)):
        environment, baseline = record.environment, record.baseline
        ran = [(select(record.config, "env.python"), environment.versions, environment.packages)]
        if baseline and baseline.timing and baseline.versions:
            ran.insert(0, (baseline.labels.get("env.python"), baseline.versions, baseline.packages))
        for python, versions, packages in ran:
            side = seen.setdefault(show(python), {})
            for name, version in (packages | {key: versions.get(key) for key in _FIRST}).items():
                if version and name != "mlbench":  # every side runs this one
                    side.setdefault(name, {})[version] = None
    return {
        python: {name: " and ".join(versions) for name, versions in side.items()}
        for python, side in seen.items()
    }


def _own_versions(own: Versions, sides: Sequence[Versions]) -> str:
    names = [name for name in _FIRST if name in own] + sorted(own.keys() - set(_FIRST))
    differing, unshared = [], []
    for name in names:
        versions = {side.get(name) for side in sides}
        if len(versions if name in _FIRST else versions - {None}) > 1:
            differing.append(f"{name} {own[name]}")
        elif None in versions:
            unshared.append(name)
    also = f"also imports {', '.join(unshared)}" if unshared else ""
    return "; ".join(filter(None, [", ".join(differing), also]))
