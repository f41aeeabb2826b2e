"""Whether a sweep keeps within limits on time and memory. What is unknown never passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlbench.core.device_kinds import MIB
from mlbench.report import text
from mlbench.report.answer import TOO_NOISY
from mlbench.report.text import INTERVAL, by_sweep, titles
from mlbench.results.deciding import overrides_to_decide
from mlbench.results.rows import MeasuredResult, Result

PASSED, FAILED, UNDECIDED = 0, 1, 3
_WORDS = {FAILED: "failed", UNDECIDED: "undecided", PASSED: "passed"}  # the gravest first


class Limits(NamedTuple):
    ratio: float | None
    memory_ratio: float | None


def gate(
    results: Sequence[Result], problems: Sequence[str], limits: Limits
) -> tuple[int, list[str]]:
    """The exit code, and a line for each finding with the gravest last, where a log ends."""
    findings = [(UNDECIDED, problem) for problem in problems]
    sweeps = by_sweep(results)
    for name, own in sweeps.items():
        prefix = f"{name}: " if len(sweeps) > 1 else ""
        findings += [(code, prefix + why) for code, why in _sweep(own, limits)]
    findings = findings or [(UNDECIDED, "no point was measured")]
    gravity = list(_WORDS).index
    findings.sort(key=lambda finding: -gravity(finding[0]))
    return findings[-1][0], [f"{_WORDS[code]}: {why}" for code, why in findings]


def _sweep(results: Sequence[Result], limits: Limits) -> Iterator[tuple[int, str]]:
    if results[0].record.sweep.predicted:
        yield UNDECIDED, "it holds predictions. The gate needs measured points: run it as a sweep."
        return
    compared = False
    for result, title in titles(results).items():
        if result.record.status == "skipped":
            continue
        if not isinstance(result, MeasuredResult):
            yield UNDECIDED, f"{title}: {result.outcome}: {result.values['reason']}"
        elif result.record.baseline:
            compared = True
            for limit, judge in ((limits.ratio, _time), (limits.memory_ratio, _memory)):
                if limit is not None:
                    code, why = judge(result, limit)
                    yield code, f"{title}: {why}"
    if not compared:
        yield (
            UNDECIDED,
            "no point was compared with a baseline. The gate needs two measured points.",
        )


def _time(result: MeasuredResult, limit: float) -> tuple[int, str]:
    values = result.values
    if values.get("ratio") is None:
        return UNDECIDED, f"no ratio: {values['ratio_reason']}"
    low, high = values["ratio_low"], values["ratio_high"]
    ratio, interval = text.ratio(values["ratio"], low, high)
    if low is None or high is None:
        return UNDECIDED, f"ratio {ratio} has no interval: {values['ratio_reason']}"
    said = f"ratio {ratio} ({INTERVAL} {interval})"
    if low > limit:
        return FAILED, f"{said} is above {limit:g}"
    if high <= limit:
        return PASSED, f"{said} is within {limit:g}"
    overrides = overrides_to_decide([result], limit)
    cure = f"resuming with about {overrides} should decide" if overrides else TOO_NOISY
    return UNDECIDED, f"{said} straddles {limit:g}; {cure}"


def _memory(result: MeasuredResult, limit: float) -> tuple[int, str]:
    values, record = result.values, result.record
    in_baseline = record.baseline.untracked_bytes if record.baseline else 0
    if (ratio := values.get("memory_ratio")) is not None:
        if ratio > limit and not in_baseline:
            return FAILED, f"memory ratio {text.number(ratio, 4)} is above {limit:g}"
        if untracked := in_baseline or record.memory.untracked_bytes:
            return UNDECIDED, (
                f"memory ratio {text.number(ratio, 4)} is of tensors only, and "
                f"{'the baseline' if in_baseline else 'this point'} holds {untracked / MIB:,.0f} "
                "MiB more than its tensors. Compare process_mib"
            )
        if ratio <= limit:
            return PASSED, f"memory ratio {text.number(ratio, 4)} is within {limit:g}"
    reason = values.get("memory_ratio_reason") or values.get("ratio_reason") or "it is not a number"
    return UNDECIDED, f"no memory ratio: {reason}"
