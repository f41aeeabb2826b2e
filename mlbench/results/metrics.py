"""A record's metrics, computed from its raw timings. One that is unknown is None, with a reason."""

import re
from statistics import fmean, median
from typing import Any

import numpy as np

from mlbench.core.command import BACKWARDS, BATCHES, UPDATES
from mlbench.core.config import Config, has_own_setup, rank_count, select
from mlbench.core.device_kinds import MIB, kind_named
from mlbench.results import comparison, scaling, stats, steadiness, work
from mlbench.results.schema import MeasuredRecord, Record, Timing
from mlbench.results.steps import (
    counted_rounds,
    flat,
    only,
    phase_pass_stretch,
    phase_times,
    quiet_rounds,
    rounds_of,
    step_times,
    steps_run,
    timed_steps,
)

UNDER_LOAD = 0.2  # the share of busy rounds from which times are marked
# Dense rates from NVIDIA's datasheets, whose headline figures often assume sparsity and are double.
# TFLOP/s in 16 bits (with fp32 accumulation), TF32 and fp32, by the name that CUDA reports.
_PEAKS = {
    r"A100(?:[- ](?:SXM4|PCIE|\d+GB))*": (312, 156, 19.5),
    r"H100 (?:80GB HBM3|SXM5?(?: 80GB)?)": (989, 495, 67),
    r"H100 PCIe": (756, 378, 51),
    r"H100 NVL": (835, 418, 60),
    r"H200(?: SXM)?": (989, 495, 67),
    r"B200": (2250, 1125, 75),  # the HGX part. The GB200 has 80
    r"L4": (121, 60, 30.3),
    r"L40S": (362, 183, 91.6),
    r"(?:GeForce )?RTX 4090": (165.2, 82.6, 82.6),
}
_COLUMN = {"bf16": 0, "fp16": 0, "tf32": 1, "fp32": 2}


def metrics(record: MeasuredRecord) -> dict[str, Any]:
    """The columns that mlbench computes, as against those that the workload returns."""
    row = _times(record) | _comparison(record)
    row |= scaling.efficiency_columns(record, row)
    step_s = row["step_ms"] / 1000
    row |= {rate_column(unit): count / step_s for unit, count in record.counts.items()}
    rules = record.config["rules"]
    for column, names in rules["shares"].items():
        spent = sum(row.get(phase_column(name), 0) for name in names)
        row[column] = 100 * spent / (row["step_ms"] * phase_pass_stretch(record.timing))
    if "samples" in record.counts:
        for column, samples in rules["hours"].items():
            row[column] = samples / row[rate_column("samples")] / 3600
    row |= stream_columns(record) | _loop(record, step_s)
    row |= _memory(record)
    row |= {"build_s": record.startup.build_s, "compile_s": record.startup.compile_s}
    row |= _known({name: select(record.config, k) for name, k in rules["config_columns"].items()})
    return row | _known(vars(record.parameters)) | _arithmetic(record, step_s)


def busy_rounds(record: Record, timing: Timing) -> list[list[bool]]:
    """Whether other processes took more than the cores that the step leaves free could absorb."""
    environment = record.environment
    used = (environment.threads or 1) if runs_on_host(record.config) else 1
    used *= rank_count(record.config)
    limit = 0.4 + 0.4 * max(0, environment.cpus - used)
    return [[timed.load > limit for timed in one.rounds] for one in timing.sets]


def runs_on_host(config: Config) -> bool:
    return kind_named(config["device"]["type"]).is_host


def phase_column(name: str) -> str:
    """The column of a phase's time, which is kept apart from those of the whole step."""
    return f"phase.{name}_ms" if name == "step" or name.startswith("step_") else f"{name}_ms"


def rate_column(unit: str) -> str:
    return f"{unit}_per_s"


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _loop(record: MeasuredRecord, step_s: float) -> dict[str, Any]:
    """What a script's step holds, and its epoch."""
    timing, held = record.timing, work.holds(record.timing)
    if not held:
        return {}
    updates = sum(count for name, count in held.items() if name.startswith(UPDATES))
    row = {
        "step_batches": held[BATCHES],
        "step_backwards": held[BACKWARDS],
        "step_updates": updates,
    }
    if timing.epoch_steps and not timing.unseen:
        return row | {"epoch_s": timing.epoch_steps * step_s}
    return row | _unknown(["epoch_s"], timing.unseen or "it trains from no loader with a length")


def _times(record: MeasuredRecord) -> dict[str, Any]:
    timing = record.timing
    rounds, counted = flat(rounds_of(timing)), counted_rounds(timing)
    row = _step_times(timing, counted)
    if comparison.is_latency(timing):
        calls = flat(
            [
                [*timed.lead_in_ms, *(timed.calls_ms or [])]
                for timed in flat(only(counted, rounds_of(timing)))
            ]
        )
        row |= {"step_min_ms": min(calls), "step_max_ms": max(calls)}
        row["step_p95_ms"] = float(np.percentile(calls, 95))
    return row | {
        "sets": len(timing.sets),
        "rounds": len(rounds),
        "quiet_rounds": sum(flat(quiet_rounds(timing))),
        "longest_run": max(steps_run(one) for one in timing.sets),
        "pairing": timing.pairing,
        "load_cores": max(0.0, fmean(timed.load for timed in rounds)),
        "under_load": fmean(flat(only(counted, busy_rounds(record, timing)))) >= UNDER_LOAD,
        "timed_s": record.time_spent.timed_s if record.time_spent else None,
        "spent_s": record.spent_s,
    }


def _step_times(timing: Timing, counted: list[list[bool]]) -> dict[str, Any]:
    """The step and its phases: means over a long run, or for latency the medians."""
    rounds = flat(only(counted, rounds_of(timing)))
    steps = flat([timed_steps(timed) or [timed.step_ms] for timed in rounds])
    row = _quartiles(steps)
    estimate = comparison.mean_step(timing)
    mean_ms = estimate.value if estimate else 0.0
    phases = {
        phase_column(name): flat(only(counted, sets)) for name, sets in phase_times(timing).items()
    }
    if comparison.is_latency(timing) and not timing.every:
        row |= {"step_ms": row["step_median_ms"], "step_mean_ms": mean_ms}
        return row | {column: median(times) for column, times in phases.items()}
    # Each phase has the share of the step that it had in the rounds.
    in_rounds_ms = fmean(flat(only(counted, step_times(timing))))
    scale = mean_ms / in_rounds_ms if in_rounds_ms > 0 else 1
    means = {column: scale * fmean(times) for column, times in phases.items()}
    return row | {"step_ms": mean_ms} | means


def _quartiles(times: list[float]) -> dict[str, Any]:
    low, middle, high = np.percentile(times, [25, 50, 75]).tolist()
    return {"step_median_ms": middle, "step_q1_ms": low, "step_q3_ms": high}


def _comparison(record: MeasuredRecord) -> dict[str, Any]:
    if (baseline := record.baseline) is None:
        return _baseline_ratios(record)
    if baseline.timing is None:
        return {"ratio_reason": f"the baseline has no times ({baseline.reason})"}
    ratios, reason = _ratios(record, baseline.timing)
    if (ratio := ratios.get("")) is None:
        return {"ratio_reason": "the step is too short for the clock"}
    row: dict[str, Any] = {"ratio_reason": reason} if ratio.low is None else {}
    for prefix, estimate in ratios.items():
        row |= _ratio_columns(prefix, estimate, stats.verdict(estimate))
    if baseline.peak_bytes:
        row["memory_ratio"] = record.memory.peak_bytes / baseline.peak_bytes
    else:
        row["memory_ratio_reason"] = "the baseline holds no tensor"
    row["interval_level"] = comparison.level(record.timing)
    if row["verdict"] == "unclear":
        row["verdict_reason"] = _why_unclear(record) if ratio.low else reason
    if unlike := work.why_unlike(record):
        row |= _unknown(["verdict"], unlike)
    if unit := work.shared_unit(record):
        per_unit = ratio.times(baseline.counts[unit] / record.counts[unit])
        row |= _ratio_columns("throughput_", per_unit.inverse(), stats.verdict(per_unit))
    return row


def _ratios(record: MeasuredRecord, other: Timing) -> tuple[dict[str, stats.Estimate], str]:
    """The step's and the compared phases' ratios by prefix, and why they may have no interval."""
    own = record.timing
    phases, others = phase_times(own), phase_times(other)
    names = [n for n in record.config["rules"]["compare_phases"] if n in phases and n in others]
    found = {"": comparison.ratio(own, other)}
    if comparison.is_latency(own):
        found["mean_"] = comparison.ratio_of_means(own, other)
    found |= {f"{n}_": comparison.ratio_of(phases[n], others[n], own, other) for n in names}
    ratios: dict[str, stats.Estimate] = _known(found)
    for whose, timing, partner in (("the step", own, other), ("the baseline", other, own)):
        if cause := steadiness.why_no_level(timing, partner):
            bare = {prefix: stats.Estimate(e.value, None, None) for prefix, e in ratios.items()}
            return bare, f"{whose} has no steady time: {cause}"
    return ratios, f"an interval needs more than {len(own.sets)} set{'s' * (len(own.sets) > 1)}"


def _why_unclear(record: MeasuredRecord) -> str:
    timing = record.timing
    quiet = flat(quiet_rounds(timing, record.paired_timing or timing))
    if fmean(quiet) < 1 - UNDER_LOAD:
        return f"other processes disturbed {1 - fmean(quiet):.0%} of the rounds"
    return f"the times scatter too much for {len(quiet):,} rounds in {len(timing.sets)} sets"


def _baseline_ratios(record: MeasuredRecord) -> dict[str, Any]:
    prefixes = ["", *(f"{name}_" for name in record.config["rules"]["compare_phases"])]
    if record.counts:
        prefixes.append("throughput_")
    if comparison.is_latency(record.timing):
        prefixes.append("mean_")
    row: dict[str, Any] = {"memory_ratio": 1.0}
    for prefix in prefixes:
        row |= _ratio_columns(prefix, stats.Estimate(1.0, 1.0, 1.0), "baseline")
    return row


def _ratio_columns(prefix: str, estimate: stats.Estimate, verdict: str) -> dict[str, Any]:
    names = (f"{prefix}ratio", f"{prefix}ratio_low", f"{prefix}ratio_high", f"{prefix}verdict")
    return dict(zip(names, (*estimate, verdict), strict=True))


def _memory(record: MeasuredRecord) -> dict[str, float | None]:
    sizes = {
        "peak_mib": record.memory.peak_bytes,
        "startup_peak_mib": record.memory.startup_peak_bytes,
        "process_mib": record.memory.process_bytes,
        "reserved_mib": record.memory.reserved_bytes,
    }
    return {name: None if size is None else size / MIB for name, size in sizes.items()}


def _arithmetic(record: MeasuredRecord, step_s: float) -> dict[str, Any]:
    row: dict[str, Any] = {"flops": record.flops.flops, "flops_reason": record.flops.flops_reason}
    if record.flops.flops is None:
        return row | {"utilization_reason": "the FLOPs are unknown"}
    ranks = rank_count(record.config)
    row["flops_per_s"] = row["flops"] / step_s
    gpu, precision = record.environment.gpu, record.config["precision"]
    arithmetic = precision["autocast"] or precision["weights"]
    arithmetic = "tf32" if arithmetic == "fp32" and precision["tf32"] else arithmetic
    if has_own_setup(record.config):
        row["utilization_reason"] = "the script chooses its own precision"
    elif arithmetic is None:
        row["utilization_reason"] = "stored weights compute in several dtypes"
    elif gpu and (peak := peak_flops(gpu, arithmetic)):
        row["utilization_pct"] = 100 * row["flops_per_s"] / (ranks * peak)
    else:
        row["utilization_reason"] = f"no datasheet peak for {gpu or 'this device'}"
    return row


def stream_columns(record: MeasuredRecord) -> dict[str, Any]:
    """For each item in `rules.streams`: the wait for the first, and the pace of the later ones.

    The rule's `rate` names a column, which counts the later arrivals' share of the `unit`.
    """
    rounds = flat([one.rounds for one in record.timing.sets])
    row: dict[str, Any] = {}
    for item, rule in record.config["rules"].get("streams", {}).items():
        streams = [waits for timed in rounds for waits in timed.streams_ms.get(item, []) if waits]
        first, each, tail = f"first_{item}_ms", f"{item}_ms", f"{item}_p95_ms"
        if not streams:
            row |= _unknown([first, each, tail, rule["rate"]], f"no {item} was timed")
            continue
        row[first] = median(waits[0] for waits in streams)
        if not (later := [waits[1:] for waits in streams if len(waits) > 1]):
            row |= _unknown([each, tail, rule["rate"]], f"no {item} follows the first")
            continue
        # The mean within a step, so that the waits add up to it. Over steps, the median.
        row[each] = median(map(fmean, later))
        row[tail] = float(np.percentile(flat(later), 95))
        per_arrival = record.counts[rule["unit"]] / fmean(map(len, streams))
        row[rule["rate"]] = 1000 * per_arrival / row[each]
    return row


def main_stream_columns(record: MeasuredRecord) -> list[str]:
    """The waits for the first item and for each later one, which such a step is measured for."""
    items = record.config["rules"].get("streams", {})
    return [name for item in items for name in (f"first_{item}_ms", f"{item}_ms")]


def _unknown(names: list[str], reason: str) -> dict[str, Any]:
    return dict.fromkeys(names) | {f"{name}_reason": reason for name in names}


def peak_flops(gpu: str, arithmetic: str) -> float | None:
    """The whole name must match: a laptop part or a MIG slice is not the card it is named for."""
    for pattern, rates in _PEAKS.items():
        if re.fullmatch(f"(?:NVIDIA )?{pattern}", gpu, re.IGNORECASE):
            return rates[_COLUMN[arithmetic]] * 1e12
    return None
