"""What a search ranks its trials by."""

import math

from mlbench.results import comparison
from mlbench.results.metrics import metrics
from mlbench.results.schema import MeasuredRecord
from mlbench.results.stats import Estimate

SAME = Estimate(1, 1, 1)


def is_latency(record: MeasuredRecord) -> bool:
    return comparison.is_latency(record.timing)


def speedup(record: MeasuredRecord, batch_key: str | None) -> Estimate | None:
    """Its throughput over its baseline's in the same rounds, or for latency its steps a second."""
    if record.baseline is None:
        return SAME
    row, work = metrics(record), _work_ratio(record, batch_key)
    if row.get("ratio") is None or work is None:
        return None
    return Estimate(row["ratio"], row["ratio_low"], row["ratio_high"]).inverse().times(work)


def speedup_over(
    record: MeasuredRecord, other: MeasuredRecord, batch_key: str | None
) -> Estimate | None:
    """Of two records with one baseline: from their own rounds if they shared them."""
    own, theirs = speedup(record, batch_key), speedup(other, batch_key)
    if own is None or theirs is None:
        return None
    value = own.value / theirs.value
    if own.low is None or own.high is None or theirs.low is None or theirs.high is None:
        return Estimate(value, None, None)
    if record.paired_timing and record.paired_timing == other.paired_timing:
        works = _work_ratio(record, batch_key), _work_ratio(other, batch_key)
        if (steps := comparison.ratio(other.timing, record.timing)) and works[0] and works[1]:
            return steps.times(works[0] / works[1])
    widths = (math.log(one) for one in (own.high / own.low, theirs.high / theirs.low))
    half_width = math.exp(math.hypot(*widths) / 2)
    return Estimate(value, value / half_width, value * half_width)


def _work_ratio(record: MeasuredRecord, batch_key: str | None) -> float | None:
    """How much its step does, over its baseline's. Without counts, the batch size stands in."""
    baseline = record.baseline
    if baseline is None or is_latency(record):
        return 1
    own, theirs = record.counts, record.baseline_counts
    if unit := next((unit for unit in own if unit in theirs), None):
        return own[unit] / theirs[unit]
    if batch_key is None:
        return None if record.counts or baseline.counts else 1
    sizes = record.labels.get(batch_key), baseline.labels.get(batch_key)
    return sizes[0] / sizes[1] if sizes[0] and sizes[1] else None
