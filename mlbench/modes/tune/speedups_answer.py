"""What the search for a script's speed-ups found, and the lines that make them by hand."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlbench.core.changes import COMPILE, as_words
from mlbench.modes.tune import advice
from mlbench.modes.tune.advice import Try
from mlbench.modes.tune.speedups import SpeedUps, title_of
from mlbench.report import text
from mlbench.report.table import Column, Table, table
from mlbench.results.rows import MeasuredResult, Result, only_measured

_ON_TOP = "+ on top of the changes that won before it, which are its baseline"


def speedups_table(results: Sequence[Result], state: SpeedUps) -> Table:
    best = next(
        (r for r in only_measured(results) if state.best and r.record.id == state.best.point), None
    )
    lines = []
    if state.best and best:
        overrides = shlex.join(as_words(state.best.change))
        lines = [*edit_lines(best), f"To measure it with no edits: {overrides}"]
    content, labels = table(results), _labels(state)
    cells = [labels.get(result.record.id, "not finished") for result in results]
    return replace(
        content,
        question="What would make your script faster?",
        labels=[Column("change", cells, numeric=False)],
        columns=[run for run in content.columns if run[0].header != "against"],
        legend=[*content.legend, *[_ON_TOP] * any(cell.startswith("+") for cell in cells)],
        answer=list(_sentences(state, results)),
        to_paste=lines,
    )


def _labels(state: SpeedUps) -> dict[str, str]:
    labels, winners = {state.unchanged: "none"}, advice.winners(state.tries)
    for one in state.tries:
        is_on_top = any(other.round < one.round for other in winners)
        labels[one.point] = "+ " * is_on_top + title_of(one.change).replace("apply.", "")
    for one in state.finalists:
        is_alone = any(one.change == other.change for other in winners)
        labels[one.point] = (
            title_of(one.change).replace("apply.", "")
            if is_alone
            else f"{len(state.kept(one))} changes together"
        )
    return labels


def edit_lines(result: MeasuredResult) -> Iterator[str]:
    """As in a diff. The numbers are those of the files as they are."""
    if result.record.edits:
        yield from ("", "The lines to change:")
    for edit in result.record.edits:
        yield f"{edit.file}:{edit.line}" + ("" if edit.old else ", before that line")
        yield from (f"- {line}".expandtabs() for line in edit.old)
        yield from (f"+ {line}".expandtabs() for line in edit.new)
    if result.record.edits:
        yield ""


def _sentences(state: SpeedUps, results: Sequence[Result]) -> Iterator[str]:
    measured = {result.record.id: result for result in only_measured(results)}
    outcomes = {result.record.id: result.outcome for result in results}
    if outcomes.get(state.unchanged) not in ("ok", "interrupted"):
        yield (
            "The unchanged script did not run, so nothing was tried. If it does not fit, sweep "
            "apply.checkpointing, precision or apply.batch_size."
        )
        return
    best, winners = state.best, advice.winners(state.tries)
    kept = state.kept(best) if best else []
    if best:
        yield f"Best, measured again in fresh processes: {_figures(best, 'the unchanged script')}."
    elif state.rounds:
        yield (
            "Nothing is shown to make the script faster."
            if state.tries
            else "Nothing was worth trying."
        )
    for one in kept:
        is_on_top = any(other.round < one.round for other in kept)
        figures = _figures(one, "those above" if is_on_top else "the unchanged script")
        said = f": {figures}" if len(kept) > 1 else ""
        yield f"- {title_of(one.change)}{said}.{_payback(one, measured.get(one.point))}"
    waiting = [one for one in winners if one.round == state.rounds and one not in kept]
    for one in waiting:
        yield f"Not yet measured again: {title_of(one.change)}, at {_figures(one, 'its baseline')}."
    last = {str(one.change): one for one in state.tries}
    if rest := [one for one in last.values() if one not in kept + waiting]:
        reasons = (f"{title_of(one.change)} ({_why_out(one, winners)})" for one in rest)
        yield f"Left out: {'; '.join(reasons)}."
    if not state.is_finished:
        untried = f" to try {'; '.join(map(title_of, state.untried))}" if state.untried else ""
        yield f"Unfinished: tune.seconds={state.seconds:g} left no time{untried}."


def _figures(one: Try, against: str) -> str:
    ratio, interval = text.ratio(*one.estimate)
    parts = [f"{ratio}× the step time of {against} ({interval})"]
    if one.phase_gain and (one.estimate.high or 1) >= 1:
        parts.append(f"though its own phase saves at least {one.phase_gain:.0%} of the step")
    if one.memory_ratio:
        parts.append(f"{text.number(one.memory_ratio)}× the memory")
    parts.append(
        "no drift to compare" if one.drift is None else f"drift {text.number(float(one.drift))}"
    )
    return ", ".join(parts)


def _why_out(one: Try, winners: Sequence[Try]) -> str:
    if one.objection:
        return one.objection.rstrip(".")
    ratio, interval = text.ratio(*one.estimate)
    return f"{ratio}×, {interval}" + ", which did not hold when measured again" * (one in winners)


def _payback(one: Try, result: MeasuredResult | None) -> str:
    """The row's own ratio may be against the unchanged script by now, so the trial's is used."""
    if COMPILE not in one.change or result is None or not result.values["compile_s"]:
        return ""
    seconds = result.values["compile_s"]
    saved_ms = result.values["step_ms"] * (1 / one.estimate.value - 1)
    steps = text.rounded(1000 * seconds / saved_ms)
    return f" Compiling took {text.number(seconds)} s, which about {steps} steps pay back."
