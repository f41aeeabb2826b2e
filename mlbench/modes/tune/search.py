"""Which settings to try next, given the trials so far. It measures nothing, and keeps no state.

A setting is a size, usually the batch's, and a variant: one value of every other key. Between two
tried sizes of a variant, the score can at best go on rising as it did before them. The gap with the
highest such bound is split, until none could beat the leader or the trials are used up. That needs
no single peak, and it leaves a variant alone once it has clearly lost.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Variant = tuple[int, ...]  # for each other key, the position of its value

TRIALS = 25  # for up to two variants
TRIALS_PER_VARIANT = 5  # for each further one
ALL_VARIANTS_UP_TO = 8  # beyond that, the leader's keys are changed one at a time
WAVE = 2  # gaps that are split at once
_WORTHWHILE = 1.01  # the least gain for which a gap is split
_LEAST_SLOPE = 0.15  # even on a flat stretch, a wide gap may hide a peak
_NOISE = 1.02
_CONTENDERS = 3
_FIRST_SIZES = (1, 2, 8)  # times the smallest, which may fail as batch norm does with one sample
_RACERS, _RACE_WITHIN = 4, 1.06


class Setting(NamedTuple):
    variant: Variant
    position: int  # among the sizes


class Trial(NamedTuple):
    outcome: Literal["ok", "drifts", "oom", "failed"]
    score: float = 0  # its speed over that of one fixed setting, in the same rounds
    memory: float = 0  # the share of the cap that it used
    has_raced: bool = False

    @property
    def fits(self) -> bool:
        return self.outcome in ("ok", "drifts")


class Limit:
    """What one variant's trials say of its largest size. Sizes are named by their `position`.

    `fitted` has the share of the memory cap that each trial used. `guesses` are sizes at which the
    limit is expected, for as long as the trials say nothing better.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        fitted: Mapping[int, float],
        failed: Collection[int],
        guesses: Sequence[float] = (),
    ) -> None:
        self._sizes, self._fitted, self._guesses = sizes, fitted, guesses
        self.fits = max(fitted)
        self.fails = min((one for one in failed if one > self.fits), default=len(sizes))

    @property
    def is_exact(self) -> bool:
        return self.fails == self.fits + 1

    @property
    def trials_needed(self) -> int:
        """By plain bisection."""
        return (self.fails - self.fits - 1).bit_length()

    def next_position(self) -> int:
        """Where the limit is expected. After a wrong guess, the steps double up to a bisection."""
        middle, guess = (self.fits + self.fails) // 2, self._guess()
        nothing_failed = self.fails == len(self._sizes)
        if guess is None:
            return self.fails - 1 if nothing_failed else middle
        if guess <= self.fits:
            return min(middle, self.fits + 1 + (self.fits - guess))
        if guess >= self.fails:
            return max(middle, self.fails - 1 - (guess - self.fails))
        return guess

    def _guess(self) -> int | None:
        if (size := self._by_measured_memory()) is not None:
            return self._position(size)
        positions = map(self._position, self._guesses)
        return next((one for one in positions if self.fits <= one < self.fails), None)

    def _by_measured_memory(self) -> float | None:
        """Where the line through the largest trial and one of half its size meets the cap."""
        smaller = sorted(self._fitted)[:-1]
        if not smaller:
            return None
        high = self._sizes[self.fits]
        other = max((one for one in smaller if 2 * self._sizes[one] <= high), default=smaller[0])
        slope = (self._fitted[self.fits] - self._fitted[other]) / (high - self._sizes[other])
        if slope <= 0:
            return None
        size = high + (1 - self._fitted[self.fits]) / slope
        # A size that fails far below the line's limit shows that something else sets the limit.
        is_refuted = self.fails < len(self._sizes) and size > 1.5 * self._sizes[self.fails]
        return None if is_refuted else size

    def _position(self, size: float) -> int:
        return bisect_right(self._sizes, size) - 1


@dataclass
class Search:
    sizes: Sequence[int]  # rising, from 1 or more
    shape: Sequence[int]  # how many values each other key has
    trials: Mapping[Setting, Trial]
    wants_largest: bool = True

    def next_settings(self) -> list[Setting]:
        """In order of importance. None are left once the search is over."""
        if first := self._first_trials():
            return first
        ranking = self.ranking()
        if not ranking:
            return self._splits(0) or self._untried_variant()
        leader = ranking[0]
        is_explored = len(self._of(leader.variant)) >= min(3, len(self.sizes))
        if is_explored and (neighbours := self._neighbours(leader)):
            return neighbours
        splits = self._splits(self.trials[leader].score)
        if is_explored:
            splits = [*self.toward_largest(leader.variant), *splits]
        elif not splits:
            splits = self._neighbours(leader) or self.toward_largest(leader.variant)
        return list(dict.fromkeys(splits))

    def ranking(self) -> list[Setting]:
        """The settings within the limits, best first."""
        allowed = [setting for setting, trial in self.trials.items() if trial.outcome == "ok"]
        ranked = sorted(allowed, key=lambda setting: -self.trials[setting].score)
        # A lead within the noise is not worth a further bisection beyond the budget.
        for setting in ranked:
            if self.trials[setting].score * _NOISE < self.trials[ranked[0]].score:
                break
            if self._owed(setting.variant) <= max(0, self._trials_left()):
                return [setting, *(other for other in ranked if other != setting)]
        return ranked

    def race(self) -> list[Setting]:
        """The front runners to time again side by side, unless the leader has had that."""
        ranking = self.ranking()
        if not ranking or self.trials[ranking[0]].has_raced:
            return []
        least = self.trials[ranking[0]].score / _RACE_WITHIN
        close = [one for one in ranking[:_RACERS] if self.trials[one].score >= least]
        return close if len(close) > 1 else []

    def limit(self, variant: Variant) -> Limit | None:
        """None while no size of the variant has fitted."""
        own = self._of(variant)
        fitted = {position: trial.memory for position, trial in own.items() if trial.fits}
        if not fitted:
            return None
        guesses = [  # the other keys may have no effect on memory
            self.sizes[position]
            for (other, position), trial in self.trials.items()
            if other != variant and trial.fits
            if (above := self.trials.get(Setting(other, position + 1))) and above.outcome == "oom"
        ]
        return Limit(self.sizes, fitted, own.keys() - fitted.keys(), guesses)

    def toward_largest(self, variant: Variant) -> list[Setting]:
        limit = self.limit(variant)
        if not self.wants_largest or limit is None or limit.is_exact:
            return []
        return [Setting(variant, limit.next_position())]

    def _of(self, variant: Variant) -> dict[int, Trial]:
        return dict(sorted((s.position, t) for s, t in self.trials.items() if s.variant == variant))

    def _variants(self) -> list[Variant]:
        return sorted({setting.variant for setting in self.trials})

    def _every_variant(self) -> Iterator[Variant]:
        return itertools.product(*map(range, self.shape))

    def _trials_left(self) -> int:
        return most_trials(len(self._variants())) - len(self.trials)

    def _owed(self, variant: Variant) -> int:
        """The trials that its largest size may still take, should it win."""
        limit = self.limit(variant)
        return limit.trials_needed if limit and self.wants_largest else 0

    def _first_trials(self) -> list[Setting]:
        """For each variant of which nothing fits yet, the smallest size that might."""
        few = math.prod(self.shape) <= ALL_VARIANTS_UP_TO
        found = []
        for variant in self._every_variant() if few else self._variants():
            own = self._of(variant)
            if any(trial.fits for trial in own.values()):
                continue
            too_large = min((p for p, t in own.items() if t.outcome == "oom"), default=None)
            starts = dict.fromkeys(bisect_left(self.sizes, self.sizes[0] * k) for k in _FIRST_SIZES)
            starts = dict.fromkeys(min(start, len(self.sizes) - 1) for start in starts)
            untried = [p for p in starts if p not in own and (too_large is None or p < too_large)]
            found += [Setting(variant, position) for position in untried[:1]]
        return found

    def _untried_variant(self) -> list[Setting]:
        tried = set(self._variants())
        untried = (variant for variant in self._every_variant() if variant not in tried)
        return [Setting(variant, 0) for variant in itertools.islice(untried, 1)]

    def _neighbours(self, leader: Setting) -> list[Setting]:
        """New variants that differ from the leader's in one key, at the leader's size."""
        found, tried = [], set(self._variants())
        for key, (count, at) in enumerate(zip(self.shape, leader.variant, strict=True)):
            steps = [sign * 3**k for k in range(count.bit_length()) for sign in (-1, 1)]
            far = sorted({min(max(at + step, 0), count - 1) for step in steps})
            for value in range(count) if count <= ALL_VARIANTS_UP_TO else far:
                variant = (*leader.variant[:key], value, *leader.variant[key + 1 :])
                if variant not in tried:
                    found.append(Setting(variant, leader.position))
        return found[: 2 * WAVE]

    def _splits(self, best: float) -> list[Setting]:
        ranking, gaps = self.ranking(), []
        for variant in self._contenders(ranking):
            owed = {one: self._owed(one) for one in (variant, *(s.variant for s in ranking[:1]))}
            room = self._trials_left() - max(owed.values())
            gaps += [(bound, Setting(variant, at), room) for bound, at in self._gaps(variant)]
        found: list[Setting] = []
        for bound, setting, room in sorted(gaps, reverse=True):
            if bound > best * _WORTHWHILE and len(found) < min(WAVE, room - 1):
                found.append(setting)
        return found

    def _contenders(self, ranking: Sequence[Setting]) -> list[Variant]:
        """Of many variants: the best few, and those that broke a limit at the leader's size."""
        if not ranking or math.prod(self.shape) <= ALL_VARIANTS_UP_TO:
            return self._variants()
        best = list(dict.fromkeys(setting.variant for setting in ranking))[:_CONTENDERS]
        over = [s.variant for s, t in self.trials.items() if t.outcome in ("oom", "drifts")]
        return sorted({*best, *over})

    def _gaps(self, variant: Variant) -> Iterator[tuple[float, int]]:
        """For each stretch of untried sizes: the most that it may score, and where to try."""
        own, limit, sizes = self._of(variant), self.limit(variant), self.sizes
        fitted = [position for position, trial in own.items() if trial.fits]
        none_allowed = all(trial.outcome != "ok" for trial in own.values())
        if limit is None or (none_allowed and len(fitted) >= (2 if self.wants_largest else 3)):
            return
        if fitted[0] and 0 not in own:
            yield own[fitted[0]].score * 2**_LEAST_SLOPE, 0
        ends = [*(position for position in own if position < limit.fails), limit.fails]
        for low, high in itertools.pairwise(ends):
            sides = [own[end] for end in (low, high) if end in fitted]
            both_drift = [side.outcome for side in sides] == ["drifts", "drifts"]
            if high - low < 2 or not sides or both_drift:
                continue
            width = sizes[high - 1] / sizes[low]
            bound = max(side.score for side in sides) * width ** (_LEAST_SLOPE / 2)
            if low in fitted:
                bound = max(bound, own[low].score * width ** self._slope(own, low, width))
            # The size at the limit may be the best, but a leap from the first would pass a peak.
            leaps = high == limit.fails and len(fitted) > 1
            yield bound, limit.next_position() if leaps else self._between(low, high)

    def _slope(self, own: Mapping[int, Trial], low: int, width: float) -> float:
        """Of the score over the size, in logs, up to `low`. At 1, a larger step takes no longer."""
        size = self.sizes[low]
        # From far enough back that noise is not magnified over the gap.
        before = [p for p, t in own.items() if t.fits and size / self.sizes[p] >= width**0.5]
        if not before:
            return 1
        gain = math.log(own[low].score / own[before[-1]].score)
        return min(1, max(_LEAST_SLOPE, gain / math.log(size / self.sizes[before[-1]])))

    def _between(self, low: int, high: int) -> int:
        middle = math.sqrt(self.sizes[low] * self.sizes[high - 1])
        return min(max(bisect_left(self.sizes, middle), low + 1), high - 1)


def most_trials(variants: int) -> int:
    """Only the bisection for the winner's largest size may go beyond this."""
    return TRIALS + TRIALS_PER_VARIANT * max(0, variants - 2)
