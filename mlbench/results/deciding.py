"""How large a budget would settle a comparison that is still unclear."""

import math
from collections.abc import Sequence

from mlbench.results import rows, stats, work
from mlbench.results.rows import MeasuredResult

_MARGIN = 1.6  # a later look needs a wider interval, and the estimate will move
_TO_CALL_SAME = 0.018  # half-width: it leaves the estimate room to wander within 3%
_FINEST = 0.005  # half-width: a ratio this close to a limit may never be decided
LONGEST_S = 3600  # a point's budget beyond which the cure is a quieter machine


def seconds_to_decide(result: MeasuredResult, limit: float | None = None) -> float:
    """About the `measure.seconds` that gives it a verdict, or puts it on one side of `limit`."""
    asked = result.record.config["measure"]["seconds"]
    now = stats.half_width(rows.ratio(result))
    wanted = _wanted_half_width(result, limit)
    spent = result.record.spent_s or asked
    factor = _MARGIN * (now / wanted) ** 2 if math.isfinite(now) else 4
    return _rounded_up(max(2 * asked, factor * spent))


def overrides_to_decide(
    results: Sequence[MeasuredResult], limit: float | None = None
) -> str | None:
    """What to add to the command to decide all of these. None if that would take too long."""
    measures = [result.record.config["measure"] for result in results]
    seconds = max(seconds_to_decide(result, limit) for result in results)
    if seconds > LONGEST_S:
        return None
    overrides = [f"measure.seconds={seconds:g}"]
    for key in ("sets", "steps"):
        if any(measure.get(key) for measure in measures):
            overrides.append(f"measure.{key}=null")
    finest = min(_wanted_half_width(result, limit) for result in results)
    if any(measure["interval"] > finest for measure in measures):
        overrides.append("measure.interval=0")
    return " ".join(overrides)


def more_time_helps(result: MeasuredResult) -> bool:
    """False where the interval is missing because a step has no steady time."""
    return result.values["ratio_low"] is not None or result.values["sets"] < stats.FEWEST_SETS


def _wanted_half_width(result: MeasuredResult, limit: float | None) -> float:
    ratio = result.values["ratio"]
    if limit is not None:
        return max(abs(math.log(ratio / limit)), _FINEST)
    low, high = result.values["ratio_low"], result.values["ratio_high"]
    if work.differ(result.record.counts, result.record.baseline_counts) and (
        throughput := result.values.get("throughput_ratio")
    ):  # the open verdict is that of the time for each unit of work
        per_unit = stats.Estimate(ratio, low, high).times(1 / (throughput * ratio))
        ratio, low, high = per_unit
    may_be_equal = low is not None and low <= 1 <= high
    return min(stats.half_width_to_decide(ratio), _TO_CALL_SAME if may_be_equal else math.inf)


def _rounded_up(seconds: float) -> float:
    """To two significant digits."""
    unit = 10 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit - 1e-9) * unit, 6)
