"""Numbers in, intervals out.

Two things limit a comparison: the noise from round to round, and the offset by which one process
is steadily faster than its twin. Rounds measure the first, and sets of fresh processes the second.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

LEVEL = 0.95
LATER_LEVEL = 0.99  # once rounds were added to a result, which is then looked at a second time
FEWEST_SETS = 2  # for an interval
FEWEST_LOOSE_SETS = 3
MIN_EFFECT = 0.01
SAME_WITHIN = 0.03
SETTLED_WITHIN = 1.1
# The standard deviation of a ratio between sets, before any is seen. It counts as one more set.
PRIOR_OFFSET = 0.015
_MOST_STRAY = 0.05
_UNCLIPPED = 0.9  # the share of the rounds

Sets = Sequence[Sequence[float]]  # one value for each round of each set
Array = NDArray[np.float64]


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None

    def times(self, factor: float) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(self.value * factor, None, None)
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, self.high and 1 / self.high, self.low and 1 / self.low)


def estimate(
    first: float,
    deviations: Sequence[Array],
    level: float = LEVEL,
    paired: bool = True,
    shared_variance: float = 0,
) -> Estimate:
    """The mean and its interval, from each set's rounds as relative deviations from `first`.

    The interval adds Student's t on the rounds to a moderated t on the offsets between the sets
    (Smyth 2004), whose variance is found by the method of moments. `paired=False` trusts the sets
    alone. `shared_variance` is an error that all sets have in common.
    """
    sets, freedom = len(deviations), sum(len(one) - 1 for one in deviations)
    means, noise = _means_and_noise(deviations)
    shares = 1 / (PRIOR_OFFSET**2 + noise)
    shares /= shares.sum()
    value = first * math.exp(shares @ means)

    def t_squared(freedom: float) -> float:
        return float(stdtrit(freedom, (1 + level) / 2)) ** 2

    if paired and freedom:
        moderated = (PRIOR_OFFSET**2 + (sets - 1) * _offset_variance(deviations, shares)) / sets
        square = t_squared(freedom) * (float(shares**2 @ noise) + shared_variance)
        square += t_squared(sets) * moderated * float(shares @ shares)
    elif sets >= FEWEST_LOOSE_SETS:
        square = t_squared(sets - 1) * (_scatter(means, shares) / (sets - 1) + shared_variance)
    else:
        return Estimate(value, None, None)
    factor = math.exp(math.sqrt(square))
    centre = value * math.exp(-_stray_part(deviations, shares)) if paired else value
    return Estimate(centre, min(centre, value / factor), max(centre, value * factor))


def _stray_part(deviations: Sequence[Array], shares: Array) -> float:
    """What outliers add to the mean, if it is small and may be chance. The interval keeps it.

    A virtual machine has stalls that its kernel does not see. They fall on either side, whereas a
    step's own slow calls add up on one.
    """
    every = np.concatenate(deviations)
    middle = np.median(every)
    bound = np.median(abs(every - middle))
    means, noise = _means_and_noise(
        [one - one.clip(middle - bound, middle + bound) for one in deviations]
    )
    part = float(shares @ means)
    return part if abs(part) < min(2 * math.sqrt(shares**2 @ noise), _MOST_STRAY) else 0


def _means_and_noise(deviations: Sequence[Array]) -> tuple[Array, Array]:
    """Each set's mean, and the variance that the noise of its rounds gives that mean."""
    sizes = np.array([len(one) for one in deviations])
    pooled = sum(len(one) * one.var() for one in deviations) / max(1, sum(sizes - 1))
    return np.array([one.mean() for one in deviations]), pooled / sizes


def _scatter(means: Array, shares: Array) -> float:
    return float(shares @ (means - shares @ means) ** 2)


def _offset_variance(deviations: Sequence[Array], shares: Array) -> float:
    """What the sets differ by beyond their noise. An offset is steady, so outliers are clipped."""
    if len(deviations) < 2:
        return 0
    middles = [np.median([*one, 0]) for one in deviations]  # the 0 sides with one of two rounds
    distances = [abs(one - middle) for one, middle in zip(deviations, middles, strict=True)]
    bound = np.quantile(np.concatenate(distances), _UNCLIPPED)
    clipped = [one.clip(m - bound, m + bound) for one, m in zip(deviations, middles, strict=True)]
    means, noise = _means_and_noise(clipped)
    spans = shares * (1 - shares)
    return max(0, _scatter(means, shares) - spans @ noise) / spans.sum()


def verdict(estimate: Estimate) -> str:
    value, low, high = estimate
    if low is None or high is None:
        return "unclear"
    is_near = low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN
    if not low <= 1 <= high and (abs(value - 1) > MIN_EFFECT or not is_near):
        return "slower" if value > 1 else "faster"
    return "same" if is_near else "unclear"


def half_width_to_decide(value: float) -> float:
    """The widest half-width at which a ratio of this value has a verdict."""
    distance = abs(math.log(value))
    return max(distance, SAME_WITHIN - distance)


def differ(a: Estimate, b: Estimate) -> bool:
    """Whether the intervals lie apart, and the values by more than counts as the same."""
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return False
    return (a.low > b.high or b.low > a.high) and abs(a.value / b.value - 1) > SAME_WITHIN


def half_width(estimate: Estimate | None) -> float:
    """As a share of the value. Infinite where there is no interval."""
    if estimate is None or estimate.low is None or estimate.high is None:
        return math.inf
    return math.sqrt(estimate.high / estimate.low) - 1


def narrow_enough(estimates: Sequence[Estimate | None], width: float) -> bool:
    """The rule for stopping early. It never looks at which side is winning."""
    return all(half_width(estimate) < width for estimate in estimates)


def final_level(times: Sequence[float]) -> float:
    return median(times[-max(3, len(times) // 4) :])


def settled_after(times: Sequence[float], level: float, within: float = SETTLED_WITHIN) -> int:
    """How many of a process's first steps ran before it came down to `level` and stayed."""
    for index, time in enumerate(times):
        if max(time, median(times[index : index + 3])) <= within * level:
            return index
    return len(times)
