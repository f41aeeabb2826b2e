"""A sweep's answer in a few sentences, built from its verdicts."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlbench.core.contract import SHAPE_CHANGED
from mlbench.report import text, trends
from mlbench.report.ranks import has_scaling, ranks_answer
from mlbench.report.text import (
    Titles,
    baseline_ids,
    does_other_work,
    has_telling_memory_ratio,
    ideals,
    listed,
    throughput_unit,
    titles,
    with_total,
)
from mlbench.results import deciding, rows, stats, work
from mlbench.results.metrics import phase_column, rate_column
from mlbench.results.rows import MeasuredResult, Result, only_measured
from mlbench.results.steps import phase_times

TOO_NOISY = "try a quieter machine or a far larger measure.seconds: it is too noisy to estimate one"
_WAITING_SHARE = 0.2
_POINTS_TOLD = 3


def answer(results: Sequence[Result]) -> list[str]:
    """The sentences for the results of one sweep. A throughput or a phase comes first."""
    names, measured = titles(results), only_measured(results)
    sentences = list(ranks_answer(results, names))
    unit = throughput_unit(results)
    scaled = [result for result in measured if has_scaling(result)]
    is_answered = rows.have_one_baseline(measured) and len(scaled) >= max(1, len(measured) - 1)
    if unit and not is_answered and (len(measured) > 1 or any(map(does_other_work, measured))):
        sentences.append(_throughput(measured, unit, names))
    phases = list(_phases(measured, names))
    of_step: list[str] = []
    times = trends.of_time(measured)
    in_a_trend = set(times.points)
    # A trend through every point says more than that they are all slower.
    if not all(r in in_a_trend and r.values["verdict"] in ("slower", "baseline") for r in measured):
        of_step += _speed(measured, names)
    of_step += [*times.sentences, *trends.of_memory(measured).sentences]
    of_step += [*_unclear(measured, names), *break_even(measured, names)]
    if phases and of_step:
        of_step[0] = f"For the whole step: {of_step[0]}"
    remarks = [*_waits(measured, names), *_changed_shapes(measured, names), *_missing(results)]
    return [*sentences, *phases, *of_step, *remarks]


def _waits(measured: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    """The points that spend much of a step in a phase that the workload calls a wait."""
    fixes = {k: v for r in measured for k, v in r.record.config["rules"].get("waits", {}).items()}
    for phase, fix in fixes.items():
        shares = {result: _share(result, phase) for result in measured}
        if waiting := [result for result in measured if shares[result] >= _WAITING_SHARE]:
            said: Titles = {r: f"{shares[r]:.0%} of the step at {names[r]}" for r in waiting}
            where = listed(waiting, said)
            if len(names) == 1:
                where = f"{shares[waiting[0]]:.0%} of the step"
            yield f"The loop is waiting for {phase}: {where}. {fix}"


def _share(result: MeasuredResult, phase: str) -> float:
    names = phase_times(result.record.timing)
    times = {name: result.values[phase_column(name)] or 0 for name in names}
    return times[phase] / sum(times.values()) if times.get(phase) else 0


def _changed_shapes(measured: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    changed = [r for r in measured if r.record.reasons.get("drift", "").startswith(SHAPE_CHANGED)]
    if changed:
        yield (
            f"The output of {listed(changed, names)} has another shape than the baseline's, "
            "so they do not compute the same thing."
        )


def _missing(results: Sequence[Result]) -> Iterator[str]:
    statuses = Counter(result.record.status for result in results)
    opening = "Not measured" if statuses.pop("ok", 0) else "No point was measured"
    if statuses:
        yield f"{opening}: {', '.join(f'{n} {status}' for status, n in statuses.items())}."
    if amount := sum(result.summary_failed for result in results):
        yield f"mlbench could not sum up {text.count(amount, 'measured point')}."


def _speed(measured: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    """Step times, of the points whose step does the same work as their baseline's."""
    with_verdict = [r for r in measured if r.values.get("verdict") not in (None, "baseline")]
    if not with_verdict:
        if len(measured) == 1:
            yield _single_point(measured[0], names)
        elif any(work.why_unlike(result.record) for result in measured):
            yield "The steps are not the same work, so there is no verdict."
        elif measured:
            yield "No two points were compared, so there is no verdict."
        return
    if not (compared := [result for result in with_verdict if not does_other_work(result)]):
        return
    faster, slower, same = (
        [result for result in compared if result.values["verdict"] == verdict]
        for verdict in ("faster", "slower", "same")
    )
    baseline = _baseline_words(compared, measured, names)
    opening = "Of the points that do the baseline's work: " * (compared != with_verdict)
    if faster:
        sentence = _fastest(faster, compared, measured, baseline, names)
    elif len(compared) == len(slower) == 1:
        sentence = f"{names[slower[0]]} is slower, with {_cost(slower[0], baseline)}."
    else:
        sentence = f"No point is shown to be faster than {baseline}."
        if same:
            sentence += f" The same within {stats.SAME_WITHIN:.0%}: {listed(same, names)}."
    if slower and len(compared) > 1:
        sentence += f" Slower: {_with_ratios(slower, '', names)}."
    yield opening + sentence


def _unclear(measured: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    unclear = [
        result
        for result in measured
        if result.values.get("throughput_verdict" if does_other_work(result) else "verdict")
        == "unclear"
    ]
    if not unclear:
        return
    why = unclear[0].values.get("verdict_reason") if unclear[0].values["ratio_low"] else None
    sentence = f"Unclear: {listed(unclear, names)}" + (f" ({why})." if why else ".")
    if helped := [result for result in unclear if deciding.more_time_helps(result)]:
        if overrides := deciding.overrides_to_decide(helped):
            sentence += (
                f" About {overrides} should decide it; in the same folder, that adds rounds."
            )
        else:
            sentence += f" To decide it, {TOO_NOISY}."
    yield sentence


def _single_point(result: Result, names: Titles) -> str:
    values = result.values
    who = f"{names[result]}: a" if len(names) > 1 else "A"
    return (
        f"{who} step takes {text.number(values['step_ms'])} ms and holds "
        f"{text.number(values['peak_mib'])} MiB at its peak."
    )


def _baseline_words(compared: Sequence[Result], measured: Sequence[Result], names: Titles) -> str:
    """What the points were compared with, by name where one name fits them all."""
    ids = baseline_ids(compared)
    named = {names[result] for result in measured if {result.record.id} == ids}
    named = named or {result.values["baseline"] for result in compared}
    words = "the baseline" if len(ids) == 1 else "its baseline"
    return f"{words} ({named.pop()})" if len(named) == 1 else words


def _fastest(
    faster: Sequence[MeasuredResult],
    compared: Sequence[MeasuredResult],
    measured: Sequence[MeasuredResult],
    baseline: str,
    names: Titles,
) -> str:
    best = min(faster, key=lambda result: result.values["ratio"])
    ratio, high = best.values["ratio"], best.values["ratio_high"]
    rivals = [result for result in compared if result is not best]
    close = [r for r in rivals if (r.values["ratio_low"] or r.values["ratio"]) <= high]
    # Only ratios against one baseline rank the rows, and only if no row is left out of them.
    ranks_all = rows.have_one_baseline(measured) and not any(map(does_other_work, measured))
    is_fastest = ranks_all and not any(result.values["ratio"] < ratio for result in rivals)
    sentence = f"{names[best]} is {'fastest' if is_fastest else 'faster'}: {_cost(best, baseline)}."
    if close:
        sentence += f" Too close to it to rank: {listed(close, names)}."
    shorter = [r for r in measured if r.values["step_ms"] < best.values["step_ms"]]
    if is_fastest and (shorter := [r for r in shorter if r not in close]):
        sentence += _table_disagrees("fewer ms", shorter, names)
    return sentence


def _table_disagrees(better: str, others: Sequence[Result], names: Titles) -> str:
    return (
        f" The table has {better} for {listed(others, names)}, "
        "but only the ratios allow for the machine's changing speed."
    )


def _phases(measured: Sequence[Result], names: Titles) -> Iterator[str]:
    rules = [result.record.config["rules"] for result in measured]
    for phase in dict.fromkeys(name for rule in rules for name in rule["compare_phases"]):
        parts = [
            f"{verdict} for {_with_ratios(found, f'{phase}_', names)}"
            for verdict in ("faster", "slower")
            if (found := [r for r in measured if r.values.get(f"{phase}_verdict") == verdict])
        ]
        if parts:
            yield f"The {phase} phase alone is {', and '.join(parts)}."


def _with_ratios(results: Sequence[Result], prefix: str, names: Titles) -> str:
    said = {r: f"{names[r]} ({text.number(r.values[f'{prefix}ratio'])}×)" for r in results}
    return listed(results, said)


def _cost(result: MeasuredResult, baseline: str) -> str:
    """Its time and memory over the baseline's, and what it loses for them."""
    values = result.values
    ratio, interval = text.ratio(values["ratio"], values["ratio_low"], values["ratio_high"])
    parts = [f"{ratio}× the step time of {baseline}", f"{text.interval_name(result)} {interval}"]
    return ", ".join([*parts, *_side_effects(result)])


def _side_effects(result: MeasuredResult) -> list[str]:
    values, parts = result.values, []
    if has_telling_memory_ratio(result):
        parts.append(f"{text.number(values['memory_ratio'])}× the memory")
    for name, ideal in ideals(result).items():
        value = values[name]
        if type(value) in (int, float) and _reads_unlike(value, ideal):
            parts.append(f"{name} {with_total(result, values, name)}")
    return parts


def _reads_unlike(value: float, ideal: float) -> bool:
    """A cosine of 0.9999 reads as 1.00, which is no loss to speak of."""
    return text.number(float(value)) != text.number(float(ideal))


def _throughput(measured: Sequence[MeasuredResult], unit: str, names: Titles) -> str:
    is_paired = rows.have_one_baseline(measured) and all(
        result.values.get("throughput_ratio") for result in measured
    )
    column = "throughput_ratio" if is_paired else rate_column(unit)
    best, *rest = sorted(measured, key=lambda result: -result.values[column])
    values = best.values
    sentence = (
        f"Best throughput of the points that fit: {names[best]}, at "
        f"{text.number(values[rate_column(unit)])} {unit}/s"
    )
    if not is_paired:
        return f"{sentence} (ranked by rates that were not all paired)."
    low = values["throughput_ratio_low"]
    if best.record.baseline:
        ratio, interval = text.ratio(values[column], low, values["throughput_ratio_high"])
        parts = [f"{ratio}× that of {_baseline_words([best], measured, names)}"]
        parts += [
            f"{text.interval_name(best)} {interval}" if low else interval,
            *_side_effects(best),
        ]
        sentence += f": {', '.join(parts)}"
    close = [r for r in rest if (r.values["throughput_ratio_high"] or math.inf) >= (low or 0)]
    sentence += f". Too close to it to rank: {listed(close, names)}." if close else "."
    rate = rate_column(unit)
    if higher := [r for r in rest if r.values[rate] > values[rate] and r not in close]:
        sentence += _table_disagrees(f"more {unit}/s", higher, names)
    return sentence


def break_even(measured: Sequence[MeasuredResult], names: Mapping[Result, str]) -> Iterator[str]:
    """A sentence for each compiled point that is shown to beat the same point uncompiled."""
    found = [(r, saved) for r in measured if (saved := _saved_ms(r, measured))]
    for result, saved in found[:_POINTS_TOLD]:
        seconds = result.values["compile_s"]
        most, steps, fewest = (_steps(1000 * seconds / ms) for ms in saved)
        interval = f" ({fewest:,}–{most:,})" if fewest != most else ""
        who = f"{names[result]}: compiling" if len(found) > 1 or len(names) > 2 else "Compiling"
        yield (
            f"{who} took {text.number(seconds)} s and saves {text.rounded(saved[1])} ms a step, "
            f"so it has paid for itself after about {text.count(steps, 'step')}{interval}."
        )
    if untold := found[_POINTS_TOLD:]:
        yield f"Compiling also saves time at {text.count(len(untold), 'more point')}."


def _saved_ms(result: MeasuredResult, measured: Sequence[MeasuredResult]) -> list[float] | None:
    """The least, the estimate and the most that compiling takes off a step."""
    baseline = result.record.baseline
    if not (result.values["compile_s"] and result.values.get("ratio")):
        return None
    own, uncompiled = rows.ratio(result), result.record.labels | {"compile": False}
    family = [other for other in measured if rows.have_one_baseline([result, other])]
    twin = next((other for other in family if _same(other.record.labels, uncompiled)), None)
    if baseline and _same(baseline.labels, uncompiled) and result.values["verdict"] == "faster":
        eager = stats.Estimate(1.0, 1.0, 1.0)
    elif twin and stats.differ(own, rows.ratio(twin)):
        eager = rows.ratio(twin)
    else:
        return None
    if not (own.low and own.high and eager.low and eager.high and own.high < eager.low):
        return None
    gaps = (eager.low - own.high, eager.value - own.value, eager.high - own.low)
    return [gap * rows.baseline_ms(family) for gap in gaps]


def _same(labels: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """A script that is left as it is has None for `compile`."""
    labels, others = ({**one, "compile": one.get("compile") or False} for one in (labels, others))
    return all(labels.get(key) == others.get(key) for key in {*labels, *others})


def _steps(amount: float) -> int:
    """Whole steps, to two digits."""
    return math.ceil(float(f"{amount:.2g}"))
