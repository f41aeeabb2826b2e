"""Whether a step has a steady time at all."""

import math
from typing import NamedTuple

import numpy as np

from mlbench.results import uneven
from mlbench.results.schema import Timing
from mlbench.results.stats import Array

_LEAST_CHANGE = 1.1  # from a process's first round to its last
_CERTAIN_T = 5
_FEWEST_ROUNDS = 6


class Trend(NamedTuple):
    """A step's time in the last round of its longest process, over that in the first."""

    factor: float
    steps: int


def why_unsteady(timing: Timing, partner: Timing | None) -> str | None:
    """The cause, as a clause, if the step has no time that a long run would keep to."""
    if backlog := max(one.backlog for one in timing.sets):
        return (
            f"it hands work to a thread or process whose queue only grows ({backlog:,} more items "
            "were waiting at the end), so that work is not in its time"
        )
    found = trend(timing, partner)
    if found and found.factor > 1:
        return f"it slows as it runs, by {found.factor:.2f}× over {found.steps:,} steps"
    return None


def trend(timing: Timing, partner: Timing | None) -> Trend | None:
    """A change with the age of the process, as against one of the machine's pace.

    The machine's changes fall on the partner too, and do not start again with each process.
    """
    longest = max(range(len(timing.sets)), key=lambda index: len(timing.sets[index].rounds))
    rounds = timing.sets[longest].rounds
    if len(rounds) < _FEWEST_ROUNDS:
        return None
    own = _logs(timing)
    change = _change(own[longest])
    if abs(change) < math.log(_LEAST_CHANGE):
        return None
    found = Trend(math.exp(change), sum(timed.steps + len(timed.lead_in_ms) for timed in rounds))
    direction = math.copysign(1, change)
    if partner and timing.pairing == "tight":
        paired = direction * (own[longest] - _logs(partner)[longest])
        if _change(paired) > max(math.log(_LEAST_CHANGE), abs(change) / 2) and _rises(paired):
            return found if _distance_of_starts(own, longest, 50) < abs(change) / 2 else None
    others = [direction * logs for logs in own if len(logs) >= 4]
    repeats = len(others) > 1 and np.mean([_change(logs) > 0 for logs in others]) > 0.85
    is_smooth = _rank_correlation(direction * own[longest]) > 0.9
    certain = repeats and is_smooth and _rises(direction * own[longest])
    return found if certain and _distance_of_starts(own, longest, 80) < abs(change) / 4 else None


def _logs(timing: Timing) -> list[Array]:
    return [np.log(np.maximum(times, 1e-9)) for times in uneven.long_run_times(timing)]


def _change(logs: Array) -> float:
    """From the first round to the last, along the line through the first and last thirds."""
    third = max(1, len(logs) // 3)
    rise = np.median(logs[-third:]) - np.median(logs[:third])
    return float(rise * (len(logs) - 1) / (len(logs) - third))


def _rank_correlation(logs: Array) -> float:
    """Spearman's, with the order of the rounds."""
    ranks = [(logs < value).sum() + (logs == value).sum() / 2 for value in logs]
    return float(np.corrcoef(ranks, np.arange(len(logs)))[0, 1]) if np.ptp(logs) else 0


def _rises(logs: Array) -> bool:
    correlation = _rank_correlation(logs)
    t = correlation * math.sqrt((len(logs) - 2) / max(1 - correlation**2, 1e-9))
    return t > _CERTAIN_T


def _distance_of_starts(logs: list[Array], longest: int, percentile: float) -> float:
    """How far the other processes begin from where the longest began."""
    starts = [np.median(times[:3]) for times in logs]
    distances = [float(abs(s - starts[longest])) for i, s in enumerate(starts) if i != longest]
    return float(np.percentile(distances or [0], percentile))
