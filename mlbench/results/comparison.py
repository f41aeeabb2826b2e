"""From two timings of the same rounds to their ratio and its interval.

The ratio is that of the mean steps, over the rounds that no neighbour disturbed. So a workload's
own slow steps count, and the machine's stalls do not.
"""

from collections import defaultdict
from statistics import fmean, median, pvariance

import numpy as np

from mlbench.results import stats, uneven
from mlbench.results.schema import Round, Timing
from mlbench.results.stats import Array, Estimate, Sets
from mlbench.results.steps import counted_rounds, flat, only, periodic_samples, rounds_of

_PRIOR_PERIODIC = 0.1  # the relative standard deviation of rare work, before any is seen twice


def mean_step(timing: Timing) -> Estimate | None:
    """The mean milliseconds of a step in a long run."""
    times = only(counted_rounds(timing), uneven.long_run_times(timing))
    if (mean := fmean(flat(times))) <= 0:
        return None
    return stats.estimate(mean, [np.array(one) / mean - 1 for one in times], paired=False)


def ratio(own: Timing, baseline: Timing) -> Estimate | None:
    """The ratio of the mean steps, or of the usual calls if latency was measured."""
    if not (is_latency(own) and is_latency(baseline)) or own.every or baseline.every:
        return ratio_of_means(own, baseline)
    calls = [
        [[median(r.calls_ms or [0]) for r in s] for s in rounds_of(t)] for t in (own, baseline)
    ]
    counted = counted_rounds(own, baseline)
    a_limit, b_limit = (uneven.SLOW * median(flat(only(counted, side))) for side in calls)
    usual = [
        [counts and a <= a_limit and b <= b_limit for counts, a, b in zip(*one, strict=True)]
        for one in zip(counted, *calls, strict=True)
    ]
    return _ratio(calls[0], calls[1], usual if any(flat(usual)) else counted, own)


def ratio_of_means(own: Timing, baseline: Timing) -> Estimate | None:
    times = uneven.long_run_times(own), uneven.long_run_times(baseline)
    shared = _periodic_variance(own) + _periodic_variance(baseline)
    return _ratio(*times, counted_rounds(own, baseline), own, shared)


def ratio_of(times: Sets, other_times: Sets, own: Timing, baseline: Timing) -> Estimate | None:
    """The ratio of the means of two times, such as a phase's, from the rounds of these timings."""
    return _ratio(times, other_times, counted_rounds(own, baseline), own)


def is_latency(timing: Timing) -> bool:
    return timing.sets[0].rounds[0].calls_ms is not None


def level(timing: Timing) -> float:
    return stats.LATER_LEVEL if timing.additions else stats.LEVEL


def _ratio(
    times: Sets, other_times: Sets, counted: list[list[bool]], own: Timing, shared: float = 0
) -> Estimate | None:
    a, b = only(counted, times), only(counted, other_times)
    mean_a, mean_b = fmean(flat(a)), fmean(flat(b))
    if mean_a <= 0 or mean_b <= 0:
        return None
    deviations = [np.array(x) / mean_a - np.array(y) / mean_b for x, y in zip(a, b, strict=True)]
    shared += _repeated_variance(deviations, only(counted, rounds_of(own)))
    found = stats.estimate(mean_a / mean_b, deviations, level(own), own.pairing == "tight", shared)
    return found if len(own.sets) >= stats.FEWEST_SETS else Estimate(found.value, None, None)


def _periodic_variance(timing: Timing) -> float:
    """What the few samples of its periodic work leave open, relative to the step."""
    variance = sum(
        (pvariance(samples) + (_PRIOR_PERIODIC * fmean(samples)) ** 2 / len(samples)) / len(samples)
        for samples in periodic_samples(timing).values()
    )
    step = mean_step(timing) if variance else None
    return variance / step.value**2 if step else 0


def _repeated_variance(deviations: list[Array], rounds: list[list[Round]]) -> float:
    """The covariance of the sets, where seeded draws make all slow at the same steps."""
    by_step: dict[int, list[float]] = defaultdict(list)
    size = round(median(timed.steps for timed in flat(rounds)))
    for own, timed_rounds in zip(deviations, rounds, strict=True):
        sums: dict[int, float] = defaultdict(float)
        for deviation, timed in zip(own - own.mean(), timed_rounds, strict=True):
            sums[timed.first_step // size] += deviation
        for place, total in sums.items():
            by_step[place].append(total)
    products = sum(sum(one) ** 2 - sum(x**2 for x in one) for one in by_step.values())
    return max(0, products) / len(flat(rounds)) ** 2
