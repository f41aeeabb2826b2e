"""What a search ranks its trials by, and keeps in `sweep.json`. Points are named by their ids."""

import math
from typing import Literal

import msgspec
from msgspec import Struct, field

from mlbench.core.command import BACKWARDS
from mlbench.results import comparison, work
from mlbench.results.metrics import metrics
from mlbench.results.reading import state_in
from mlbench.results.schema import Manifest, MeasuredRecord
from mlbench.results.stats import Estimate

# What a search has left undone: settings to try, the largest batch, or the winner's last timing.
Unfinished = Literal["search", "largest", "final"]
REFUSED = "refused"  # in place of the id of a setting that never became a point
SAME = Estimate(1, 1, 1)


class Attempt(Struct, kw_only=True):
    """One setting that was tried."""

    values: list[str]  # of the keys that vary, as typed
    reference: str  # whose output its drift is against
    # Its speed over its baseline's, in its first trial and then in each race. The last timing of
    # the finalists is not among them: it replaces their records, and must not steer the search.
    scores: list[float] = []
    is_final: bool = False  # its record is from that last timing


class Drift(Struct, kw_only=True):
    """How far a setting's output lies from that of the baseline's settings at the same batch."""

    value: float | None
    column: str | None = None  # None where it has the baseline's own settings
    reason: str | None = None  # why the value is unknown
    at: str | None = None  # the smaller batch at which it was taken, for lack of memory at its own


class Tuning(Struct, kw_only=True):
    settings: int  # in the space
    seconds: float
    max_drift: float | None = None
    attempts: dict[str, Attempt] = {}  # those of earlier commands in this folder too
    tried: list[str] = []  # those that hold for this command
    refused: dict[str, str] = {}  # why the workload would not take each of these settings
    baseline: str | None = None
    size_key: str | None = None
    is_batch: bool = False  # whether that key is a batch size
    ranking: list[str] = []  # the settings within the limits: the winner, the runner-up, the rest
    is_confirmed: bool = False  # the winner was measured again
    overrides: list[str] = []  # that choose the winner
    command: list[str] = []  # a script's, with the winner's values
    drift: Drift | None = None  # the winner's
    drifting: dict[str, Drift] = {}  # the settings that the limit on drift ruled out
    largest: str | None = None
    above_largest: str | None = None  # the next size. None if the space has none
    oom_below_largest: str | None = None  # the smallest that ran out of memory all the same
    unfinished: list[Unfinished] = field(default_factory=lambda: ["search"])

    @property
    def best(self) -> str | None:
        return self.ranking[0] if self.ranking else None

    def enter_in(self, manifest: Manifest) -> None:
        manifest.state = msgspec.to_builtins(self)
        manifest.marks = {"best": self.best, "largest": self.largest}


def tuning_in(manifest: Manifest | None) -> Tuning | None:
    return state_in(manifest, "tune", Tuning)


def is_latency(record: MeasuredRecord) -> bool:
    return comparison.is_latency(record.timing)


def speedup(record: MeasuredRecord, batch_key: str | None) -> Estimate | None:
    """Its throughput over its baseline's in the same rounds, or for latency its steps a second."""
    if record.baseline is None:
        return SAME
    row, amount = metrics(record), _work_ratio(record, batch_key)
    if row.get("ratio") is None or amount is None:
        return None
    return Estimate(row["ratio"], row["ratio_low"], row["ratio_high"]).inverse().times(amount)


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
    if unit := work.shared_unit(record):
        return record.counts[unit] / baseline.counts[unit]
    if batch_key is None:
        return None if record.counts or baseline.counts else 1
    # With accumulation, a step holds one batch of that size for each backward pass.
    own, theirs = (
        work.holds(one).get(BACKWARDS) for one in (record.timing, baseline.timing or record.timing)
    )
    passes = own / theirs if own and theirs else 1
    sizes = record.labels.get(batch_key), baseline.labels.get(batch_key)
    return passes * sizes[0] / sizes[1] if sizes[0] and sizes[1] else None
