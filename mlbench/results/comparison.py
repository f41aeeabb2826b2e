"""From two timings of the same rounds to their ratio and its interval.

A machine's own stalls fall on both sides, so a robust centre finds the ratio of the means much
sooner than the means do. It would also drop the slow steps that are one side's own. So the ratio is
the robust one, unless the rounds show such steps.
"""

import math
from collections.abc import Sequence, Sized
from statistics import median
from typing import NamedTuple

import numpy as np

from mlbench.results import stats, uneven
from mlbench.results.schema import Timing
from mlbench.results.stats import Array, Estimate, Rounds, Sets
from mlbench.results.steps import flat

_HALF_WEIGHT_WAIT = 0.1  # the share of a slice spent waiting for a core that halves its weight
_SMALLEST_BOUND = 0.001  # rounds that agree this well are simply averaged
# The means are believed over the robust centre once they differ from it by more than this, and by
# that many standard errors: the difference's own, or those that the other side's stalls give.
_NEGLIGIBLE = 0.005
_OWN_ERRORS, _MACHINE_ERRORS = 2.5, 3


class _Fit(NamedTuple):
    """A first estimate of a log ratio, and each round's deviation from it."""

    centre: float
    deviations: Array


def mean_step(timing: Timing) -> Estimate | None:
    """The mean milliseconds of a step in a long run."""
    times = uneven.long_run_times(timing)
    values = np.concatenate(times)
    weights = step_weights(timing)
    if (mean := np.average(values, weights=weights)) <= 0:
        return None
    rounds = Rounds(values / mean - 1, weights / weights.mean(), _set_numbers(times))
    return stats.estimate(float(mean), rounds, paired=False)


def step_weights(timing: Timing) -> Array:
    """Of each round, in a mean over the steps."""
    return _weights(timing) * [timed.steps for one in timing.sets for timed in one.rounds]


def ratio(own: Timing, baseline: Timing) -> Estimate | None:
    """The ratio of the mean steps, or of the median calls if latency was measured."""
    if is_latency(own) and is_latency(baseline) and not (own.every or baseline.every):
        return _latency_ratio(own, baseline)
    return ratio_of_means(own, baseline)


def ratio_of_means(own: Timing, baseline: Timing) -> Estimate | None:
    times = uneven.long_run_times(own), uneven.long_run_times(baseline)
    if not (uneven.needs_long_run(own) or uneven.needs_long_run(baseline)):
        return ratio_of(*times, own, baseline)
    weights = _weights(own, baseline)
    fit = _fit_means(np.concatenate(times[0]), np.concatenate(times[1]), weights)
    shared = uneven.shared_variance(own) + uneven.shared_variance(baseline)
    return fit and _estimate(fit, weights, own, shared)


def ratio_of(times: Sets, other_times: Sets, own: Timing, baseline: Timing) -> Estimate | None:
    """The ratio of the means of two times, such as a phase's, from the rounds of these timings."""
    a, b, weights = np.concatenate(times), np.concatenate(other_times), _weights(own, baseline)
    means = _fit_means(a, b, weights)
    if means is None or min(a.min(), b.min()) <= 0:
        return means and _estimate(means, weights, own)
    robust = _fit_robustly(np.log(a / b), _set_numbers(times), weights)
    return _estimate(means if _disagree(means, robust, weights) else robust, weights, own)


def is_latency(timing: Timing) -> bool:
    return timing.sets[0].rounds[0].calls_ms is not None


def _latency_ratio(own: Timing, baseline: Timing) -> Estimate | None:
    a, b = (
        [[median(timed.calls_ms or [0]) for timed in one.rounds] for one in timing.sets]
        for timing in (own, baseline)
    )
    if min(flat(a) + flat(b)) <= 0:
        return None
    logs, weights = np.log(flat(a)) - np.log(flat(b)), _weights(own, baseline)
    return _estimate(_fit_robustly(logs, _set_numbers(a), weights), weights, own)


def _fit_means(a: Array, b: Array, weights: Array) -> _Fit | None:
    mean_a, mean_b = np.average(a, weights=weights), np.average(b, weights=weights)
    if mean_a <= 0 or mean_b <= 0:
        return None
    return _Fit(math.log(mean_a / mean_b), a / mean_a - b / mean_b)


def _fit_robustly(logs: Array, sets: np.ndarray, weights: Array) -> _Fit:
    """Huber's estimate. Its bound is wide enough to leave the offsets between sets as they are."""
    medians = np.array([np.median(logs[sets == index]) for index in range(sets.max() + 1)])
    start = float(np.median(medians))
    spread = math.hypot(np.median(abs(logs - start)), np.percentile(abs(medians - start), 75))
    bound = max(2 * spread, _SMALLEST_BOUND)
    inside = np.average(abs(logs - start) <= bound, weights=weights)
    deviations = np.clip(logs - start, -bound, bound) / inside
    shift = float(np.average(deviations, weights=weights))
    return _Fit(start + shift, deviations - shift)


def _disagree(means: _Fit, robust: _Fit, weights: Array) -> bool:
    """Whether one side has slow rounds that the machine's stalls do not explain."""
    gap = means.centre - robust.centre
    dropped = weights * (means.deviations - robust.deviations) / weights.sum()
    dropped = math.copysign(1, gap) * (dropped - np.median(dropped))
    own_error = math.sqrt(((dropped - dropped.mean()) ** 2).sum())
    machine_error = math.sqrt(2 * (dropped[dropped < 0] ** 2).sum())
    return abs(gap) > max(
        _NEGLIGIBLE, min(_OWN_ERRORS * own_error, _MACHINE_ERRORS * machine_error)
    )


def _estimate(fit: _Fit, weights: Array, own: Timing, shared_variance: float = 0) -> Estimate:
    rounds = Rounds(fit.deviations, weights, _set_numbers([one.rounds for one in own.sets]))
    level = stats.LATER_LEVEL if own.additions else stats.LEVEL
    paired = own.pairing == "tight"
    return stats.estimate(math.exp(fit.centre), rounds, level, paired, shared_variance)


def _weights(*timings: Timing) -> Array:
    """Less for a round in which a step waited for a core, unless its own helpers may have run."""
    waits = [
        [0 if timing.helpers else timed.waited or 0 for one in timing.sets for timed in one.rounds]
        for timing in timings
    ]
    weights = 1 / (1 + (np.max(waits, axis=0) / _HALF_WEIGHT_WAIT) ** 2)
    return weights / weights.mean()


def _set_numbers(sets: Sequence[Sized]) -> np.ndarray:
    return np.repeat(np.arange(len(sets)), [len(rounds) for rounds in sets])
