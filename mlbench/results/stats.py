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
FEWEST_SETS_TO_STOP = 6
MIN_EFFECT = 0.01
SAME_WITHIN = 0.03
SETTLED_WITHIN = 1.1
# A difference must also clear the interval by this share of its half-width. With a wide interval
# MIN_EFFECT is no guard, and one run of equal steps in twenty would be called different.
CLEARANCE = 0.5
# The standard deviation of a ratio between sets, if each process has an offset of about 2%. It is
# assumed where there are too few sets to find out, unless they differ by more.
ASSUMED_OFFSET = 0.03
_WORKING_OFFSET = 0.01  # the least that is assumed when a long set is weighed against short ones
# Of the noise that sets would show with no offset, this share is not taken for one. Found by
# simulation, as the most that keeps the coverage: see tests/results/test_stats.py.
_NOISE_DISCOUNT = 0.6
# Sets that differ by more than the assumed offset widen the interval by this factor on their
# standard error, once their variance is this many times what their noise explains.
_WIDE_OFFSET_T, _PLAIN_EXCESS = 3.0, 2
# Stopping early and the assumed offset both favour sets that agree by luck. To make up for it, the
# t on the sets leaves out only this share of the usual tails.
_TAILS_OF_SETS = 0.75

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


class Rounds(NamedTuple):
    """Each round's relative deviation from a first estimate, its weight, and the set it was in."""

    deviations: Array
    weights: Array
    sets: NDArray[np.int_]


def estimate(
    first: float,
    rounds: Rounds,
    level: float = LEVEL,
    paired: bool = True,
    shared_variance: float = 0,
) -> Estimate:
    """The mean over sets, and its interval. Assumes that the sets are independent.

    The interval is Student's t on the rounds, widened by Student's t on what the sets differ by
    beyond their noise. `paired=False` trusts the sets alone. `shared_variance` is an error that all
    sets have in common.
    """
    deviations, weights, sets = rounds
    sizes = np.bincount(sets, weights)
    means = np.bincount(sets, weights * deviations) / sizes
    count = len(sizes)
    residuals = weights * (deviations - means[sets])
    noise, noise_freedom = _noise(residuals, weights, sets)
    noise_of_sets = noise / sizes
    offset = max(_WORKING_OFFSET**2, means.var(ddof=count > 1) - noise_of_sets.mean())
    shares = 1 / (offset + noise_of_sets)
    shares /= shares.sum()
    centre = float(shares @ means)
    value = first * math.exp(centre)
    if count < (FEWEST_SETS if paired and noise_freedom else FEWEST_LOOSE_SETS):
        return Estimate(value, None, None)

    def t_squared(freedom: float, tails: float = 1) -> float:
        return float(stdtrit(freedom, 1 - tails * (1 - level) / 2)) ** 2

    between = float(shares @ (means - centre) ** 2) / (count - 1)
    if not (paired and noise_freedom):
        square = t_squared(count - 1) * between
    else:
        within = float(shares**2 @ noise_of_sets)
        by_rounds = t_squared(noise_freedom) * within
        assumed = by_rounds + t_squared(math.inf) * ASSUMED_OFFSET**2 * float(shares @ shares)
        beyond_noise = max(0, between - _PLAIN_EXCESS * within)
        square = max(assumed, by_rounds + _WIDE_OFFSET_T**2 * beyond_noise)
        if count > FEWEST_SETS:
            of_sets = t_squared(count - 1, _TAILS_OF_SETS)
            excess = of_sets * max(0, between - _NOISE_DISCOUNT * within)
            square = min(square, by_rounds + excess, max(by_rounds, of_sets * between))
    half = math.sqrt(square + t_squared(math.inf) * shared_variance)
    return Estimate(value, value * math.exp(-half), value * math.exp(half))


def _noise(residuals: Array, weights: Array, sets: NDArray[np.int_]) -> tuple[float, float]:
    """The variance of a round of weight 1, and its degrees of freedom.

    A variance that rests on a few large residuals has few, however many rounds there are.
    """
    freedom = len(sets) - (sets.max() + 1)
    if not freedom:
        return 0, 0
    squares = residuals**2
    unexplained = np.bincount(sets, weights) - np.bincount(sets, weights**2) / np.bincount(
        sets, weights
    )
    spread = float(((squares - squares.mean()) ** 2).sum())
    by_tails = 2 * float(squares.sum()) ** 2 / spread if spread else freedom
    return float(squares.sum() / unexplained.sum()), min(freedom, by_tails)


def verdict(estimate: Estimate) -> str:
    _, low, high = estimate
    if low is None or high is None:
        return "unclear"
    margin = max(MIN_EFFECT, CLEARANCE * half_width(estimate))
    if high < 1 - margin:
        return "faster"
    if low > 1 + margin:
        return "slower"
    return "same" if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN else "unclear"


def half_width_to_decide(value: float) -> float:
    """The widest half-width at which a ratio of this value has a verdict."""
    distance = abs(math.log(value))
    different = min(distance - MIN_EFFECT, distance / (1 + CLEARANCE))
    return max(different, SAME_WITHIN - distance)


def differ(a: Estimate, b: Estimate) -> bool:
    """Whether the intervals lie apart, and the values by more than counts as the same."""
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return False
    return (a.low > b.high or b.low > a.high) and abs(a.value / b.value - 1) > SAME_WITHIN


def half_width(estimate: Estimate | None) -> float:
    """As a share of the value. Infinite where there is no interval."""
    if estimate is None or estimate.high is None:
        return math.inf
    return estimate.high / estimate.value - 1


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
