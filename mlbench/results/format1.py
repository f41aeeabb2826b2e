"""How the rows of format 1 are summed up: as the release that wrote them did.

Their rounds leave out some steps and do not say which ran, so they cannot give a long-run mean.
"""

import math

import numpy as np
from scipy.special import stdtrit

from mlbench.results.stats import LEVEL, MIN_EFFECT, SAME_WITHIN, Estimate, Sets

FEWEST_SETS = 3  # for an interval
_SMALLEST_SCALE = 0.001  # rounds that agree this well are simply averaged
_REWEIGHTINGS = 25


def ratio(times: Sets, baseline: Sets) -> Estimate | None:
    """The pseudo-Huber centre of the rounds' log ratios, and its jackknife interval over sets."""
    sets = [
        [a / b for a, b in zip(own, other, strict=True) if a > 0 and b > 0]
        for own, other in zip(times, baseline, strict=True)
    ]
    logs = [np.log(rounds) for rounds in sets if rounds]
    if not logs:
        return None
    count, values = len(logs), np.concatenate(logs)
    owners = np.repeat(np.arange(count), [len(rounds) for rounds in logs])
    left_out = np.arange(-1, count if count >= FEWEST_SETS else 0)  # -1 leaves out none
    included = left_out[:, None] != owners
    middle = np.median(values)
    scale = max(np.median(abs(values - middle)), _SMALLEST_SCALE)
    centres = np.full(len(left_out), middle)
    for _ in range(_REWEIGHTINGS):
        weights = included / np.hypot(scale, values - centres[:, None])
        centres = (weights * values).sum(axis=1) / weights.sum(axis=1)
    centre = centres[0]
    if count < FEWEST_SETS:
        return Estimate(math.exp(centre), None, None)
    half = stdtrit(count - 1, (1 + LEVEL) / 2) * math.sqrt((count - 1) * centres[1:].var())
    return Estimate(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def verdict(estimate: Estimate) -> str:
    _, low, high = estimate
    if low is None or high is None:
        return "unclear"
    if high < 1 - MIN_EFFECT:
        return "faster"
    if low > 1 + MIN_EFFECT:
        return "slower"
    return "same" if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN else "unclear"
