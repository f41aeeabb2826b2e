"""What the report says of several ranks: are more worth it, and does sharding make it fit?"""

from collections.abc import Iterator, Sequence

from mlbench.core.config import rank_count
from mlbench.core.device_kinds import MIB
from mlbench.report import text
from mlbench.report.text import Titles, listed
from mlbench.results import scaling, stats
from mlbench.results.metrics import runs_on_host
from mlbench.results.rows import MeasuredResult, Result, only_measured

_GLOO = (
    "These ranks share one CPU through gloo. That proves the plumbing, and nothing about how GPUs "
    "scale under NCCL"
)
_OPENINGS = {
    "faster": "More ranks raise the throughput",
    "same": "More ranks leave the throughput the same",
    "slower": "More ranks lower the throughput",
    "unclear": "It is unclear whether more ranks raise the throughput",
}


def has_scaling(result: Result) -> bool:
    return _has_several(result) and result.values.get(scaling.EFFICIENCY) is not None


def heading(results: Sequence[Result]) -> Iterator[str]:
    if several := list(filter(_has_several, results)):
        is_named = any("sweep.batch_size" in result.record.labels for result in several)
        batch = "batch_size" if is_named else "the batch"
        yield f"{batch} is per rank; rates are summed over the ranks; memory is the worst rank's"


def legend(results: Sequence[Result]) -> Iterator[str]:
    if any(map(has_scaling, results)):
        yield "scaling efficiency: throughput ÷ (count × that of the same point on one rank)"
    if any(_has_several(r) and runs_on_host(r.record.config) for r in only_measured(results)):
        yield _GLOO


def ranks_answer(results: Sequence[Result], names: Titles) -> Iterator[str]:
    measured = only_measured(results)
    compared = [result for result in measured if scaling.is_against_one_rank(result.record)]
    yield from _fit([result for result in compared if _one_rank_is_oom(result)], results, names)
    yield from _worth([result for result in compared if has_scaling(result)], names)
    yield from _sharding(compared, names)
    if any(result.values.get("ratio") and not has_scaling(result) for result in compared):
        yield (
            "The work in a step is not counted, so only step times are compared, though more "
            "ranks may do more in a step."
        )


def _has_several(result: Result) -> bool:
    return rank_count(result.record.config) > 1


def _one_rank_is_oom(result: Result) -> bool:
    baseline = result.record.baseline
    return bool(baseline and (baseline.reason or "").startswith("oom:"))


def _fit(
    fitting: Sequence[MeasuredResult], results: Sequence[Result], names: Titles
) -> Iterator[str]:
    """The points that do not fit on one rank, and whether more ranks change that."""
    if fitting:
        said: Titles = {
            r: f"{names[r]} ({text.size(r.values['peak_mib'])} on a rank)" for r in fitting
        }
        yield f"One rank runs out of memory, but it fits with {listed(fitting, said)}."
    full = [result for result in results if result.record.status == "oom"]
    full_ids = {result.record.id for result in full}
    still_full = [
        result
        for result in full
        if scaling.is_against_one_rank(result.record)
        and result.record.baseline
        and (result.record.baseline.id in full_ids or _one_rank_is_oom(result))
    ]
    if still_full:
        sentence = f"Out of memory on one rank, and still so on more: {listed(still_full, names)}."
        if not any(map(_is_sharded, results)):
            sentence += (
                " Each rank holds the whole model unless it is sharded, as by parallel=fsdp."
            )
        yield sentence


def _worth(scaled: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    for verdict, opening in _OPENINGS.items():
        found = [result for result in scaled if result.values["throughput_verdict"] == verdict]
        if not found:
            continue
        best = max(found, key=lambda result: result.values["throughput_ratio"])
        values = best.values
        ratio, interval = text.ratio(
            *(values[f"throughput_ratio{e}"] for e in ("", "_low", "_high"))
        )
        if values["throughput_ratio_low"]:
            interval = f"{text.interval_name(best)} {interval}"
        yield (
            f"{opening}: {names[best]} gives {ratio}× that of one rank ({interval}), "
            f"a scaling efficiency of {_efficiency(best)}."
        )


def _efficiency(result: MeasuredResult) -> str:
    value, low, high = (result.values.get(name) for name in scaling.EFFICIENCY_COLUMNS)
    return f"{value:.0%}" if low is None else f"{value:.0%} ({low:.0%}–{high:.0%})"


def _is_sharded(result: Result) -> bool:
    return _has_several(result) and result.record.config.get("parallel") == "fsdp"


def _sharding(compared: Sequence[MeasuredResult], names: Titles) -> Iterator[str]:
    sharded = [
        result
        for result in filter(_is_sharded, compared)
        if result.values.get("memory_ratio")
        if result.values["peak_mib"] * MIB >= text.LEAST_PEAK_BYTES
    ]
    if not sharded:
        return
    best = min(sharded, key=lambda result: result.values["memory_ratio"])
    peak, ratio = best.values["peak_mib"], best.values["memory_ratio"]
    verb = "lowers" if ratio < 1 - stats.SAME_WITHIN else "does not lower"
    yield (
        f"Sharding {verb} the peak: {text.size(peak)} on a rank of {names[best]}, against "
        f"{text.size(peak / ratio)} on one rank alone."
    )
