"""Whether a step has a steady time at all."""

import math
from typing import NamedTuple

import numpy as np

from mlbench.results import uneven
from mlbench.results.schema import Timing
from mlbench.results.stats import Array
from mlbench.results.steps import only, quiet_rounds, rounds_of

_LEAST_CHANGE = 1.1  # from a process's first round to its last
_CERTAIN_T = 5
_SMOOTH = 0.9  # a machine that changes its pace once gives a rank correlation of 0.87 at most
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


def why_no_level(timing: Timing, partner: Timing | None) -> str | None:
    """Like `why_unsteady`, and also for a step that was still warming up."""
    found = trend(timing, partner)
    if found and found.factor < 1:
        return f"it was still warming up, by {1 / found.factor:.2f}× over {found.steps:,} steps"
    return why_unsteady(timing, partner)


def trend(timing: Timing, partner: Timing | None) -> Trend | None:
    """A change with the age of the process, as against one of the machine's pace.

    It must come back in a fresh process. It must also show against the partner, unless it is so
    smooth and so regular that no machine would mimic it.
    """
    partner = partner if timing.pairing == "tight" else None
    quiet = quiet_rounds(*filter(None, (timing, partner)))
    own = _logs(timing, quiet)
    if not (change := _change_with_age(own)):
        return None
    longest = max(only(quiet, rounds_of(timing)), key=len)
    found = Trend(
        math.exp(change), longest[-1].first_step + longest[-1].steps - longest[0].first_step
    )
    if partner:
        paired = [a - b for a, b in zip(own, _logs(partner, quiet), strict=True)]
        if _change_with_age(paired) * change > 0:
            return found
    long_enough = [logs * math.copysign(1, change) for logs in own if len(logs) >= _FEWEST_ROUNDS]
    is_regular = len(long_enough) > 1 and all(_change(logs) > 0 for logs in long_enough)
    return found if is_regular and _rank_correlation(max(long_enough, key=len)) > _SMOOTH else None


def _logs(timing: Timing, flags: list[list[bool]]) -> list[Array]:
    return [np.log(np.maximum(times, 1e-9)) for times in only(flags, uneven.long_run_times(timing))]


def _change_with_age(sets: list[Array]) -> float:
    """That of the longest set, if it is certain and the others begin where it began. Or else 0."""
    if len(sets) < 2:
        return 0
    longest, *others = sorted(sets, key=len, reverse=True)
    if len(longest) < _FEWEST_ROUNDS or abs(change := _change(longest)) < math.log(_LEAST_CHANGE):
        return 0
    correlation = _rank_correlation(longest)
    t = abs(correlation) * math.sqrt((len(longest) - 2) / max(1 - correlation**2, 1e-9))
    later_start = np.median([np.median(logs[:3]) for logs in others]) - np.median(longest[:3])
    return change if t > _CERTAIN_T and later_start / change < 0.5 else 0


def _change(logs: Array) -> float:
    """From the first round to the last, along the line through the first and last thirds."""
    third = len(logs) // 3
    rise = np.median(logs[-third:]) - np.median(logs[:third])
    return float(rise * (len(logs) - 1) / (len(logs) - third))


def _rank_correlation(logs: Array) -> float:
    """Spearman's, with the order of the rounds."""
    ordered = np.sort(logs)
    ranks = ordered.searchsorted(logs, "left") + ordered.searchsorted(logs, "right")
    return float(np.corrcoef(ranks, np.arange(len(logs)))[0, 1])
