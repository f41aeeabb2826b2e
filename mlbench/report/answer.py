"""A sweep's answer in a few sentences, built from its verdicts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mlbench.point import show, varying
from mlbench.report import text
from mlbench.results import Result

_NAMED = 3  # points that a sentence lists


def titles(results: Sequence[Result]) -> dict[Result, str]:
    """What tells each point from the others."""
    keys = varying([result.labels for result in results]) or ["workload"]
    return {r: " ".join(f"{key}={show(r.labels[key])}" for key in keys) for r in results}


def drift_columns(result: Result) -> list[str]:
    """Its measures of drift, without the reasons and the count of what was compared."""
    names = result.record.get("drift", {})
    return [n for n in names if n in result.values and not n.endswith(("_reason", "_steps"))]


def work_differs(results: Sequence[Result]) -> str | None:
    """The unit in which to compare throughput, if the points' steps do unequal work."""
    counts = [result.record["counts"] for result in results if result.values["status"] == "ok"]
    counts += [c for r in results if (c := (r.record["baseline"] or {}).get("counts"))]
    shared = [unit for unit in (counts[0] if counts else {}) if all(unit in c for c in counts)]
    return shared[0] if any(len({c[unit] for c in counts}) > 1 for unit in shared) else None


def answer(results: Sequence[Result]) -> list[str]:
    """For the results of one sweep. The throughput, where it matters, comes last."""
    names = titles(results)
    measured = [result for result in results if result.values["status"] == "ok"]
    sentences = [*_speed(measured, names), *_phases(measured, names)]
    statuses = Counter(r.values["status"] for r in results if r not in measured)
    if statuses:
        listed = ", ".join(f"{amount} {status}" for status, amount in statuses.items())
        sentences.append(f"{'Not measured' if measured else 'No point was measured'}: {listed}.")
    if len(measured) > 1 and (unit := work_differs(results)):
        sentences.append(_throughput(measured, unit, names))
    return sentences


def _speed(measured: Sequence[Result], names: dict[Result, str]) -> list[str]:
    by_verdict = {
        verdict: [result for result in measured if result.values.get("verdict") == verdict]
        for verdict in ("faster", "slower", "same", "unclear")
    }
    compared = [result for group in by_verdict.values() for result in group]
    if not compared:
        if len(measured) != 1:
            return ["No two points were compared, so there is no verdict."] if measured else []
        values = measured[0].values
        load = " under other processes' load," if values["under_load"] else ""
        who = f"{names[measured[0]]}: a" if len(names) > 1 else "A"
        return [
            f"{who} step takes {text.number(values['step_ms'])} ms{load} and holds "
            f"{text.number(values['peak_mib'])} MiB at its peak."
        ]
    baselines = {result.record["baseline"]["id"] for result in compared}
    named = {result.values["baseline"] for result in compared}
    named = {names[r] for r in measured if {r.record["id"]} == baselines} or named
    baseline = "the baseline" if len(baselines) == 1 else "its baseline"
    baseline += f" ({named.pop()})" if len(named) == 1 else ""
    if faster := by_verdict["faster"]:
        best = min(faster, key=lambda result: result.values["ratio"])
        close = [r for r in faster if r.values["ratio_low"] <= best.values["ratio_high"]]
        close.remove(best)
        verb = "has the shortest step" if work_differs(measured) else "is fastest"
        verb = verb if len(baselines) == 1 else "gains most"
        first = f"{names[best]} {verb}: {_cost(best, baseline)}"
        first += f". Too close to it to rank: {_listed(close, names)}." if close else "."
    elif len(slower := by_verdict["slower"]) == len(compared):
        least, *rest = sorted(slower, key=lambda result: result.values["ratio"])
        first = f"Every point is slower than {baseline}. " if rest else ""
        first += f"{names[least]} {'is nearest, with' if rest else 'is slower, with'} "
        first += f"{_cost(least, 'it' if rest else baseline)}."
    else:
        first = f"No point is shown to be faster than {baseline}."
        if same := by_verdict["same"]:
            first += f" The same within 3%: {_listed(same, names)}."
    if (slower := by_verdict["slower"]) and len(slower) < len(compared):
        first += f" Slower: {_with_ratios(slower, '', names)}."
    if unclear := by_verdict["unclear"]:
        return [first, f"Unclear: {_listed(unclear, names)}; a larger measure.seconds may decide."]
    return [first]


def _phases(measured: Sequence[Result], names: dict[Result, str]) -> Iterator[str]:
    rules = [result.record["config"]["rules"] for result in measured]
    for phase in dict.fromkeys(name for rule in rules for name in rule["compare_phases"]):
        parts = [
            f"{verdict} for {_with_ratios(found, f'{phase}_', names)}"
            for verdict in ("faster", "slower")
            if (found := [r for r in measured if r.values.get(f"{phase}_verdict") == verdict])
        ]
        if parts:
            yield f"The {phase} phase alone is {', and '.join(parts)}."


def _with_ratios(results: Sequence[Result], prefix: str, names: dict[Result, str]) -> str:
    said = {r: f"{names[r]} ({text.number(r.values[f'{prefix}ratio'])}×)" for r in results}
    return _listed(results, said)


def _cost(result: Result, baseline: str) -> str:
    values = result.values
    ratio, interval = text.ratio(values["ratio"], values["ratio_low"], values["ratio_high"])
    of = "its step time" if baseline == "it" else f"the step time of {baseline}"
    parts = [f"{ratio}× {of}", f"95% interval {interval}"]
    if values.get("memory_ratio") is not None:
        parts.append(f"{text.number(values['memory_ratio'])}× the memory")
    shown = drift_columns(result)
    if values.get("grad_cosine", 1) != 1:
        shown.append("grad_cosine")
    costs = [name for name in shown if type(values[name]) in (int, float) and values[name]]
    parts += [f"{name} {text.number(values[name])}" for name in costs]
    return ", ".join(parts)


def _throughput(measured: Sequence[Result], unit: str, names: dict[Result, str]) -> str:
    family = {(result.record["baseline"] or result.record)["id"] for result in measured}
    paired = len(family) == 1 and all(r.values.get("throughput_ratio_low") for r in measured)
    column = "throughput_ratio" if paired else f"{unit}_per_s"
    best, *rest = sorted(measured, key=lambda result: -result.values[column])
    sentence = (
        f"Best throughput of the points that fit: {names[best]}, at "
        f"{text.number(best.values[f'{unit}_per_s'])} {unit}/s"
    )
    if not paired:
        return f"{sentence} (ranked by rates that were not all paired)."
    low = best.values["throughput_ratio_low"]
    close = [result for result in rest if result.values["throughput_ratio_high"] >= low]
    return sentence + (f"; too close to it to rank: {_listed(close, names)}." if close else ".")


def _listed(results: Sequence[Result], names: dict[Result, str]) -> str:
    more = f" and {len(results) - _NAMED} more" if len(results) > _NAMED else ""
    return ", ".join(names[result] for result in results[:_NAMED]) + more
