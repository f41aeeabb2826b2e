"""Whether a sweep keeps within limits on time and memory. What is unknown never passes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlbench.core.config import select
from mlbench.core.device_kinds import MIB
from mlbench.core.errors import UserError
from mlbench.launch import git, worktree
from mlbench.report import text
from mlbench.report.answer import TOO_NOISY
from mlbench.report.causes import place_of
from mlbench.report.text import by_sweep, titles
from mlbench.results import work
from mlbench.results.deciding import overrides_to_decide
from mlbench.results.rows import MeasuredResult, Result
from mlbench.results.stats import Estimate

PASSED, FAILED, UNDECIDED = 0, 1, 3
# The warnings after which a figure may read lower than it is.
_DOUBTS = ("unsettled", "recompiled", "undrained", "periodic", "unseen")
_DOUBTS_OF_SIDES = ("revision_unused", "shared_module", "shared_build")
_WORDS = {FAILED: "failed", UNDECIDED: "undecided", PASSED: "passed"}  # the gravest first


class Limits(NamedTuple):
    ratio: float | None
    memory_ratio: float | None
    new_host_reads: float | None = None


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
    by_id = {result.record.id: result for result in results}
    for result, title in titles(results).items():
        if result.record.status == "skipped":
            continue
        if not isinstance(result, MeasuredResult):
            yield UNDECIDED, f"{title}: {result.outcome}: {result.values['reason']}"
        elif result.record.baseline:
            compared = True
            if stale := _why_stale(result):
                yield UNDECIDED, f"{title}: {stale}. Measure it again with the same command."
                continue
            doubt = _doubt(result, by_id.get(result.record.baseline.id))
            for limit, judge in ((limits.ratio, _time), (limits.memory_ratio, _memory)):
                if limit is not None:
                    yield _unless_doubted(title, *judge(result, limit), doubt)
            if limits.new_host_reads is not None:
                sides = (w.text for w in result.record.warnings if w.kind in _DOUBTS_OF_SIDES)
                finding = _host_reads(result, limits.new_host_reads)
                yield _unless_doubted(title, *finding, next(sides, None))
    if not compared:
        yield (
            UNDECIDED,
            "no point was compared with a baseline. The gate needs two measured points.",
        )


def _unless_doubted(title: str, code: int, why: str, doubt: str | None) -> tuple[int, str]:
    if code == PASSED and doubt:
        return UNDECIDED, f"{title}: {why}, but that cannot be vouched for. {doubt}"
    return code, f"{title}: {why}"


def _why_stale(result: MeasuredResult) -> str | None:
    """Only the repository in which it was measured can tell."""
    record, manifest = result.record, result.manifest
    assert record.baseline is not None
    own, theirs = select(record.config, "env", {}), record.baseline
    sides = [
        (own.get("revision"), own.get("commit"), own.get("files")),
        (theirs.labels.get("env.revision"), theirs.commit, theirs.files),
    ]
    if manifest is None or not any(revision for revision, _, _ in sides):
        return None
    try:
        root = Path(git.git(Path(manifest.cwd), "rev-parse", "--show-toplevel"))
    except UserError:
        return None
    for revision, commit, files in sides:
        if files and not worktree.has_same_tracked_files(root, files):
            return "your files have changed since it was measured"
        if revision and commit and (git.find_commit(root, revision) or commit) != commit:
            return f"{revision} has moved since it was measured"
    return None


def _doubt(result: MeasuredResult, baseline: Result | None) -> str | None:
    record = result.record
    warnings = [*record.warnings, *(baseline.record.warnings if baseline else [])]
    if doubts := [one.text for one in warnings if one.kind in _DOUBTS + _DOUBTS_OF_SIDES]:
        return doubts[0]
    if record.paired_timing and record.paired_timing.unseen:
        return f"The end of the baseline's epoch was never seen: {record.paired_timing.unseen}"
    return None


def _time(result: MeasuredResult, limit: float) -> tuple[int, str]:
    """By the mean, and for each sample where the steps differ in those."""
    values, record = result.values, result.record
    if values.get("ratio") is None:
        return UNDECIDED, f"no ratio: {values['ratio_reason']}"
    if unlike := work.why_unlike(record, with_inputs=True):
        return UNDECIDED, unlike
    name, prefix = ("ratio of the means", "mean_") if "mean_ratio" in values else ("ratio", "")
    estimate = Estimate(*(values[f"{prefix}ratio{end}"] for end in ("", "_low", "_high")))
    if (unit := work.shared_unit(record)) and text.does_other_work(result):
        name += f" for equal {unit}"
        estimate = estimate.times(record.baseline_counts[unit] / record.counts[unit])
    _, low, high = estimate
    ratio, interval = text.ratio(*estimate)
    if low is None or high is None:
        return UNDECIDED, f"{name} {ratio} has no interval: {values['ratio_reason']}"
    said = f"{name} {ratio} ({text.interval_name(result)} {interval})"
    if low > limit:
        return FAILED, f"{said} is above {limit:g}"
    if high <= limit:
        return PASSED, f"{said} is within {limit:g}"
    overrides = overrides_to_decide([result], limit * values["ratio"] / estimate.value)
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


def _host_reads(result: MeasuredResult, limit: float) -> tuple[int, str]:
    if (found := result.record.explanation) is None:
        return UNDECIDED, "its host reads were not counted. Measure it with `mlbench why`."
    if (added := found.totals.get("host_reads")) is None:
        reason = found.reasons.get("host_reads") or found.reasons.get("time")
        return UNDECIDED, f"its host reads are unknown: {reason}"
    said = f"{max(0, added):.3g} new host reads a step"
    if added <= limit:
        return PASSED, f"{said} is within {limit:g}"
    places = ", ".join(map(place_of, found.of("host_reads")))
    return FAILED, f"{said} is above {limit:g}, at {places}"
