"""What a step handles and holds, and whether two steps do the same work."""

import math
from collections import Counter
from collections.abc import Mapping

from mlbench.core.command import INPUT_ROWS, UPDATES
from mlbench.core.config import select
from mlbench.results.schema import MeasuredRecord, Timing

_SAME_COUNT = 0.01
_SAME_HOLD = 0.1  # a few calls more or less come of where each run happened to end


def counts(timing: Timing) -> dict[str, int | float]:
    """What a timed step handled on average, in each unit that was known throughout."""
    means = _per_step(timing, [one.counts for one in timing.sets])
    known = [unit for unit in means if all(unit in one.counts for one in timing.sets)]
    return {u: int(means[u]) if means[u].is_integer() else means[u] for u in known if means[u]}


def holds(timing: Timing) -> dict[str, float]:
    """The batches, backward passes and updates of a script's timed step, on average."""
    return _per_step(timing, [one.holds for one in timing.sets])


def _per_step(timing: Timing, totals: list[dict[str, float]]) -> dict[str, float]:
    steps = sum(timed.steps for one in timing.sets for timed in one.rounds)
    summed: Counter[str] = Counter()
    for one in totals:
        summed.update(one)
    return {name: total / steps for name, total in summed.items()}


def differ(own: Mapping[str, float], theirs: Mapping[str, float], by: float = _SAME_COUNT) -> bool:
    return any(
        not math.isclose(own.get(k, 0), theirs.get(k, 0), rel_tol=by) for k in {*own, *theirs}
    )


def shared_unit(record: MeasuredRecord) -> str | None:
    """The first in which both it and its baseline count their work."""
    return next((unit for unit in record.counts if unit in record.baseline_counts), None)


def why_unlike(record: MeasuredRecord, with_inputs: bool = False) -> str | None:
    """Says so if its step and its baseline's hold different work, with no samples to divide by."""
    if not record.paired_timing or shared_unit(record) or select(record.config, "workload.step"):
        return None
    own, theirs = holds(record.timing), holds(record.paired_timing)
    if not with_inputs:
        own, theirs = ({k: n for k, n in one.items() if k != INPUT_ROWS} for one in (own, theirs))
    if not (own and theirs and differ(own, theirs, _SAME_HOLD)):
        return None
    return (
        f"the steps are not the same work, and there are no samples to divide by ({told(own)}, "
        f"against the baseline's {told(theirs)}). Name a line that marks the same work on both "
        "sides, as in workload.step=train.py:42"
    )


def told(held: Mapping[str, float]) -> str:
    """As in "backward passes 6, updates 5 + 1"."""
    updates = [f"{count:.3g}" for name, count in held.items() if name.startswith(UPDATES)]
    parts = [f"{name} {n:.3g}" for name, n in held.items() if n and not name.startswith(UPDATES)]
    return ", ".join(parts + [f"{UPDATES} {' + '.join(updates)}"] * bool(updates))
