"""What a step does now and then: work on every k-th step, slow steps, and a slow start."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from mlbench.results.schema import TimedSet, Timing
from mlbench.results.steps import (
    by_step_number,
    counted_rounds,
    only,
    quiet_rounds,
    rounds_of,
    step_times,
)

SLOW = 1.3  # times the median: the least that makes a slow step
VERY_SLOW = 3.0  # more than the machine's own changes of pace
_MOST_CYCLES = 3  # as in logging, evaluating and saving
_UNEVEN_SHARE = 0.04  # of the time, in very slow steps
_FEWEST_STEPS = 8

Series = dict[int, float]  # milliseconds by step number


class Cycle(NamedTuple):
    """Work on the steps whose number leaves `remainder` when divided by `period`."""

    period: int
    remainder: int
    extra_ms: float

    def spread_ms(self, step: int) -> float:
        """What to add to a step so that every step bears an equal share of this work."""
        return self.extra_ms * (1 / self.period - (step % self.period == self.remainder))


def long_run_times(timing: Timing) -> list[list[float]]:
    """Each round's milliseconds per step, with regular slow steps spread over all the steps.

    Every process starts at step 0 and ends in mid-cycle, so a plain mean would miss some of them.
    """
    times, cycles = step_times(timing), find_cycles(timing)
    for own, one in zip(times, timing.sets, strict=True):
        for index, timed in enumerate(one.rounds):
            if cycles:
                steps = range(timed.first_step, timed.first_step + timed.steps)
                own[index] += sum(c.spread_ms(step) for c in cycles for step in steps) / len(steps)
    return times


def find_cycles(timing: Timing) -> list[Cycle]:
    """The regular slow steps, the costliest first."""
    series = [*map(by_step_number, only(counted_rounds(timing), rounds_of(timing)))]
    cycles: list[Cycle] = []
    while len(cycles) < _MOST_CYCLES and (cycle := _costliest_cycle(series)):
        cycles.append(cycle)
        series = [_spread(times, [cycle]) for times in series]
    return cycles


def _spread(times: Series, cycles: list[Cycle]) -> Series:
    return {step: ms + sum(c.spread_ms(step) for c in cycles) for step, ms in times.items()}


def _costliest_cycle(series: list[Series]) -> Cycle | None:
    longest = max(series, key=len)
    if len(longest) < _FEWEST_STEPS:
        return None
    usual = float(np.percentile(list(longest.values()), 40))  # below a slow step of one in two
    for period, remainder in _regular_slow_steps(longest, usual):
        extras = []
        for times in series:
            others = [ms for step, ms in times.items() if step % period != remainder]
            level = median(others) if others else usual
            extras += [ms - level for step, ms in times.items() if step % period == remainder]
        if median(extras) > (SLOW - 1) * usual:
            return Cycle(period, remainder, fmean(extras))
    return None


def _regular_slow_steps(times: Series, usual: float) -> Iterator[tuple[int, int]]:
    """Each period and remainder that the slow steps keep to, from the slowest steps down."""
    threshold = (sorted(times.values())[-2] + usual) / 2
    while threshold > SLOW * usual > 0:
        slow = [step for step, ms in times.items() if ms > threshold]
        period = Counter(b - a for a, b in pairwise(slow)).most_common(1)[0][0]
        remainder, hits = Counter(step % period for step in slow).most_common(1)[0]
        due = sum(step % period == remainder for step in times)
        # Two slow steps always look regular. They count if both are very slow and fall where a
        # counter would put them.
        is_counted = threshold > VERY_SLOW * usual and remainder in (0, period - 1)
        enough = hits >= (2 if is_counted else 4) and hits >= 0.7 * len(slow)
        if period > 1 and enough and hits >= 0.9 * due:
            yield period, remainder
        threshold = (threshold + usual) / 2


def needs_long_run(timing: Timing) -> bool:
    """Whether its mean rests on irregular slow steps, which only a long run samples well."""
    cycles = find_cycles(timing)
    series = map(by_step_number, only(quiet_rounds(timing), rounds_of(timing)))
    times = [ms for one in series for ms in _spread(one, cycles).values()]
    if len(times) < _FEWEST_STEPS:
        return False
    usual = median(times)
    return sum(ms - usual for ms in times if ms > VERY_SLOW * usual) > _UNEVEN_SHARE * sum(times)


def is_warming(one: TimedSet) -> bool:
    """Whether its rounds are still getting quicker, as while cuDNN plans each new shape."""
    times = [timed.step_ms for timed in one.rounds]
    if len(times) < _FEWEST_STEPS:
        return False
    first, middle, last = (np.median(part) for part in np.array_split(times, 3))
    return bool(first > SLOW * middle and middle > SLOW * last)


def slow_start(one: TimedSet) -> int:
    """How many of a process's first rounds, and all its steps before them, were still slow."""
    times = [timed.step_ms for timed in one.rounds]
    third = len(times) // 3
    if third < 2:
        return 0
    limit = 1.5 * float(np.percentile(times[third:], 90))
    rounds = next((i for i, ms in enumerate(times[: third + 1]) if ms < limit), 0)
    return rounds if min(one.warmup_ms[-2:], default=limit) >= limit else 0
