"""Warnings: what was measured, why it matters, and what to try. A clean run gets none."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from mlbench.core.config import Config, rank_count
from mlbench.core.device_kinds import MIB
from mlbench.results import stats, steadiness
from mlbench.results.columns import Row
from mlbench.results.metrics import busy_rounds, metrics, runs_on_host
from mlbench.results.schema import POWER_CAP, Advice, Environment, MeasuredRecord
from mlbench.results.steps import flat, phase_times

FEW_ROUNDS = 10
SLOW_CALLS = 1.25  # the mean call over the median
PHASE_GAP = 0.1
SHORTEST_GAP_MS = 0.02  # the marks' own cost
GROWTH_BYTES = 16 * 2**10  # a list of losses grows by less
LATE_PEAK_RATIO = 1.25
SWAP_BYTES = 64 * MIB  # other programs move a little in and out all the time
_HALVES = {"bfloat16": "bf16", "float16": "fp16", "bf16": "bf16", "fp16": "fp16"}
_FREED_BY_GLOO = (
    " On a CPU, a tensor that gloo's own thread frees after a collective also reads as growth."
)


def advise(record: MeasuredRecord) -> list[Advice]:
    """The warnings that its timings, memory and machine call for."""
    row = metrics(record)
    checks = (
        _settling,
        _unsteady,
        _helpers,
        _unseen,
        _slow_calls,
        _sampling,
        _load,
        _step,
        _late_peak,
        _untracked,
        _machine,
        _gpu,
    )
    return [advice for check in checks for advice in check(record, row)]


def slow_half(config: Config, environment: Environment, stored: Sequence[str]) -> str | None:
    """A warning if the device must emulate a 16-bit dtype of the config or of `stored` weights."""
    precision, cpu_has = config["precision"], environment.cpu_has
    dtypes = [precision["autocast"], precision["weights"], *map(_HALVES.get, stored)]
    if not runs_on_host(config):
        return _slow_on_gpu(config, environment, dtypes)
    for dtype in dtypes:
        if dtype and not cpu_has.get(dtype, True):
            return (
                f"This CPU has no {dtype} hardware, and emulating it can be 30 times slower than "
                f"fp32. That is not the cost of {dtype} on a GPU. Use precision=fp32 here."
            )
    dtype = (config["optimizer"] or {}).get("computes_in")
    if dtype and not cpu_has.get(dtype, True):
        return (
            f"This optimizer works in {dtype}, for which this CPU has no hardware: it can be 90 "
            "times slower here, which is not the update rule's own cost. Try device=cuda."
        )
    return None


def _slow_on_gpu(
    config: Config, environment: Environment, dtypes: Sequence[str | None]
) -> str | None:
    for dtype in environment.gpu_lacks:
        lack = f"The {environment.gpu} has no {dtype} hardware"
        if dtype in dtypes:
            return f"{lack}, so this is not the cost of {dtype} on a newer GPU. Use precision=fp16."
        if dtype == (config["optimizer"] or {}).get("computes_in"):
            return f"{lack}, and this optimizer works in it. It is faster on a newer GPU."
    return None


def _settling(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    timing = record.timing
    warmup = min(len(one.warmup_ms) for one in timing.sets)
    ran = row["longest_run"]
    probe = record.startup.probe_steps_ms
    level = stats.final_level(probe[1:])
    needed = stats.settled_after(probe, level)
    trend = steadiness.trend(timing, record.paired_timing)
    if trend and trend.factor < 1:
        yield Advice(
            "unsettled",
            f"Not settled after warm-up: a worker's first rounds took {1 / trend.factor:.2f}× as "
            f"long as its last ones. Try measure.warmup={max(needed, 2 * ran)}.",
        )
    elif warmup + 2 < needed and row["step_ms"] > 1.25 * level and not row["under_load"]:
        yield Advice(
            "unsettled",
            f"Not settled after warm-up: in the probe the step came down to {level:.3g} ms after "
            f"{needed} steps. Try measure.warmup={needed + 2}.",
        )
    if graphs := max(one.recompiled for one in timing.sets):
        yield Advice(
            "recompiled",
            f"Recompiled while timing: {graphs} new graphs, whose compile time may be in the step. "
            f"Keep shapes fixed, or see them all first with measure.warmup={2 * ran}.",
        )


def _unsteady(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if cause := steadiness.why_unsteady(record.timing, record.paired_timing):
        has_backlog = any(one.backlog for one in record.timing.sets)
        fix = (
            "Wait for that work in the step, or bound the queue."
            if has_backlog
            else "Look for a list, a cache or a graph that grows; if it levels off, time it there "
            "with a larger measure.warmup."
        )
        yield Advice("unsteady", f"The step has no steady time: {cause}. {fix}")


def _helpers(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if needed_s := record.timing.draining_budget_s:
        yield Advice(
            "undrained",
            f"The step has {record.timing.helpers} helpers, such as a loader's workers, and its "
            "turns were too short to use up what they had prefetched. If it waits for them, its "
            f"time reads low. Try measure.seconds={math.ceil(needed_s)} in a new folder.",
        )


def _unseen(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if reason := record.timing.unseen:
        yield Advice(
            "unseen",
            f"The end of an epoch was never seen, so its time and memory are left out: {reason}",
        )


def _slow_calls(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if row.get("step_mean_ms", 0) > SLOW_CALLS * row["step_ms"] and not row["under_load"]:
        yield Advice(
            "slow_calls",
            f"Some calls are slow: the mean is {row['step_mean_ms']:.3g} ms and the median "
            f"{row['step_ms']:.3g} ms. A latency workload's time and ratio are of the median, so "
            "read step_p95_ms and step_max_ms too.",
        )


def _sampling(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    # A comparison's interval speaks for itself, and the closing sentence says what would narrow it.
    is_brief = row["rounds"] < FEW_ROUNDS and row["rounds"] * row["step_ms"] < 2000
    if row["sets"] < stats.FEWEST_SETS or (is_brief and row["pairing"] == "none"):
        sets = "1 set" if row["sets"] == 1 else f"{row['sets']} sets"
        result = "no interval" if row["sets"] < stats.FEWEST_SETS else "little to go on"
        yield Advice(
            "few_rounds",
            f"Too few rounds: {row['rounds']} in {sets}, which is {result}.",
        )
    if row["pairing"] == "loose":
        yield Advice(
            "loose",
            f"Loose pairing: this point ({row['peak_mib']:,.0f} MiB) and its baseline could not be "
            "alive together, so they ran one after the other and load may fall on one alone. "
            "Use a smaller batch if you can.",
        )


def _load(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if row["under_load"]:
        cpus = record.environment.cpus
        spare = max(1, math.floor((cpus - row["load_cores"]) / rank_count(record.config)))
        threads = record.environment.threads or 1
        fix = f", or try device.threads={spare}" if spare < threads else ""
        busy_share = fmean(flat(busy_rounds(record, record.timing)))
        yield Advice(
            "load",
            f"Other processes' load: {row['load_cores']:.1f} of {cpus} cores on average, and "
            f"{busy_share:.0%} of the rounds were busy. "
            f"Times and rates read slow; ratios are paired. Run when it is quiet{fix}.",
        )


def _step(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    timing = record.timing
    rounds = [one for each in timing.sets for one in each.rounds if one.phases_ms]
    if rounds:
        share = median(
            sum(one.phases_ms.values()) / (one.phase_pass_ms or one.step_ms) for one in rounds
        )
        if abs(1 - share) > PHASE_GAP and abs(1 - share) * row["step_ms"] > SHORTEST_GAP_MS:
            yield Advice(
                "phases",
                f"The phases add up to {share:.0%} of the step. Put the rest inside "
                "mlbench.phase(), or find it with measure.profile=true.",
            )
    for name in timing.every.keys() - phase_times(timing).keys():
        yield Advice(
            "periodic",
            f"The periodic phase {name!r} did not run within {timing.every[name]} timed steps, "
            "so the step leaves it out. Correct its every=, or try measure.warmup=0.",
        )
    if (growth := record.memory.growth_bytes) > GROWTH_BYTES:
        has_gloo = runs_on_host(record.config) and rank_count(record.config) > 1
        yield Advice(
            "growth",
            f"Memory grows by {growth / MIB:.3g} MiB from step to step, so the peak depends on "
            "how many ran. Look for tensors that the step keeps; if it fills a cache, time it "
            "full with measure.warmup=100." + _FREED_BY_GLOO * has_gloo,
        )


def _late_peak(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    memory, early = record.memory, record.memory.early_peak_bytes
    if early is None or memory.growth_bytes > GROWTH_BYTES:
        return
    if memory.peak_bytes > max(LATE_PEAK_RATIO * early, early + MIB):
        yield Advice(
            "late_peak",
            f"The first steps peak at {early / MIB:,.0f} MiB. The peak in the table comes from "
            "later work, such as a validation.",
        )


def _untracked(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    if untracked := record.memory.untracked_bytes:
        yield Advice(
            "untracked",
            f"The process and its children hold {untracked / MIB:,.0f} MiB more than their "
            "tensors, as NumPy arrays or a loader's workers would. peak_mib and memory_ratio "
            "leave that out: read process_mib too.",
        )


def _machine(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    environment, config = record.environment, record.config
    quota, threads = environment.cpu_quota, environment.threads or 1
    ranks, cores = rank_count(config), min(environment.cpus, math.ceil(quota or environment.cpus))
    if ranks > 1 and runs_on_host(config) and ranks * threads > cores:
        yield Advice(
            "crowded",
            f"{ranks} ranks run {ranks * threads} threads on {cores} core{'s' * (cores > 1)}, so "
            "they wait for each other. Lower device.count or device.threads.",
        )
    elif quota and runs_on_host(config) and threads > math.ceil(quota):
        yield Advice(
            "quota",
            f"{threads} threads share the container's CPU quota of {quota:g} cores, "
            f"so they are throttled. Try device.threads={max(1, math.floor(quota))}.",
        )
    stored = [] if config["precision"]["weights"] else row.get("parameter_dtypes", [])
    stored = [*stored, record.ran_with.get("precision", "")]
    if text := slow_half(config, environment, stored):
        yield Advice("slow_half", text)
    if row.get("utilization_pct", 0) > 100:
        yield Advice(
            "over_peak",
            f"The step reads as {row['utilization_pct']:.0f}% of the datasheet's peak, so its "
            "FLOPs or its time are wrong. Causal attention is counted in full, and work in another "
            "dtype has another peak. See what ran with measure.profile=true.",
        )


def _gpu(record: MeasuredRecord, row: Row) -> Iterator[Advice]:
    seen = [one.gpu for one in record.timing.sets if one.gpu]
    another = f"device.index={int(record.config['device']['index'] == 0)}"
    if others := max((one.other_processes or 0 for one in seen), default=0):
        yield Advice(
            "gpu_shared",
            f"{others} other processes were on the GPU, so times and rates may read slow. "
            f"Run when it is free, or on another with {another}.",
        )
    slowdowns = [set(one.throttled or []) - {POWER_CAP} for one in seen]
    if causes := sorted(set().union(*slowdowns)):
        count = sum(map(bool, slowdowns))
        yield Advice(
            "gpu_throttled",
            f"The GPU was throttled ({', '.join(causes)}) in {count} of {len(seen)} sets, so times "
            f"depend on its cooling and power limit. Compare with another: {another}.",
        )
    if (swapped := max(one.swapped_bytes or 0 for one in record.timing.sets)) > SWAP_BYTES:
        yield Advice(
            "swap",
            f"Swap grew by {swapped / MIB:,.0f} MiB during the rounds, so the times may be the "
            "disk's. Close other programs, or use a smaller batch.",
        )
