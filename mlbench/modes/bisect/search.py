"""Which commit to measure next. It does no I/O, and knows commits by their place in the range.

Each measured commit has a level, which is its ratio to the first commit that runs. The stretch
between two measured commits rises, is flat, or is unclear. One that rises is halved, and one that
is unclear gets more time, until the culprits explain the whole rise. A rise between neighbours
counts only once they were timed side by side.
"""

import math
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from mlbench.results.stats import Estimate

MOST_BROKEN_AT_AN_END = 4
_LEAST_SHARE, _LEAST_AT_MOST = 2 / 3, 0.1  # of the whole rise: what a flat stretch may hide


class Level(Struct):
    value: float
    half_width: float | None  # of its logarithm. None if it has no interval
    seconds: float  # that its comparison had

    @property
    def estimate(self) -> Estimate:
        if self.half_width is None:
            return Estimate(self.value, None, None)
        factor = math.exp(self.half_width)
        return Estimate(self.value, self.value / factor, self.value * factor)


class Rules(NamedTuple):
    least: float  # the rise between the ends that must not be missed
    first_s: float  # for a commit's first comparison
    pair_s: float  # for that of two neighbours
    most_s: float


class Comparison(NamedTuple):
    commit: int
    against: int
    seconds: float
    is_pair: bool = False


class Stretch(NamedTuple):
    start: int
    end: int
    level: Level  # of its end against its start
    shape: Literal["rises", "flat", "unclear"]
    is_pair: bool = False  # its ends were timed side by side


class Search:
    """`pairs` has the levels of commits against the nearest earlier one that runs."""

    def __init__(
        self,
        count: int,
        levels: Mapping[int, Level],
        pairs: Mapping[int, Level],
        broken: Collection[int],
        rules: Rules,
    ) -> None:
        self.running = [at for at in range(count) if at not in broken]
        self._pairs, self._rules = pairs, rules
        self._levels = {at: level for at, level in levels.items() if at not in broken}
        self.has_ends = len(self.running) > 1 and (
            self.running[0] + count - 1 - self.running[-1] < MOST_BROKEN_AT_AN_END
            and (bool(levels) or not {0, count - 1} <= set(broken))
        )
        self.whole = self._levels.get(self.running[-1]) if self.has_ends else None
        self.least = rules.least
        if self.whole:
            self._levels[self.running[0]] = Level(1, 0, math.inf)
            self.least = max(self.least, min(_LEAST_SHARE * (self.whole.value - 1), _LEAST_AT_MOST))

    def next(self) -> Comparison | None:
        if not self.has_ends:
            return None
        if self.whole is None:
            return Comparison(self.running[-1], self.running[0], self._rules.first_s)
        rising = [one for one in self.stretches() if one.shape == "rises"]
        others = [] if self.is_explained() else self.stretches()
        return next(filter(None, map(self._to_settle, rising + others)), None)

    def unexplained(self) -> float:
        """What is left of the ratio between the ends, without the culprits."""
        assert self.whole is not None
        return self.whole.value / math.prod(one.level.value for one in self.culprits())

    def is_explained(self) -> bool:
        return bool(self.culprits()) and self.unexplained() < 1 + self.least / 2

    def unclear(self) -> list[Stretch]:
        """The stretches that may hide a part of the rise."""
        return [] if self.is_explained() else [s for s in self.stretches() if s.shape == "unclear"]

    def stretches(self) -> list[Stretch]:
        return [self._stretch(*ends) for ends in pairwise(sorted(self._levels))]

    def culprits(self) -> list[Stretch]:
        return [one for one in self.stretches() if one.is_pair and one.shape == "rises"]

    def _stretch(self, start: int, end: int) -> Stretch:
        if end in self._pairs and not self._between(start, end):
            return Stretch(start, end, self._pairs[end], self._shape(self._pairs[end]), True)
        return Stretch(start, end, level := self._difference(start, end), self._shape(level))

    def _difference(self, start: int, end: int) -> Level:
        first, last = self._levels[start], self._levels[end]
        if first.half_width is None or last.half_width is None:
            return Level(last.value / first.value, None, 0)
        return Level(last.value / first.value, math.hypot(first.half_width, last.half_width), 0)

    def _shape(self, level: Level) -> Literal["rises", "flat", "unclear"]:
        value, low, high = level.estimate
        if low is None or high is None:
            return "unclear"
        if low > 1 and value > 1 + self.least / 2:
            return "rises"
        return "flat" if high < 1 + self.least else "unclear"

    def _to_settle(self, stretch: Stretch) -> Comparison | None:
        start, end, level, shape, is_pair = stretch
        rules, between = self._rules, self._between(start, end)
        if is_pair and shape == "unclear" and level.seconds < rules.most_s:
            return Comparison(end, start, min(2 * level.seconds, rules.most_s), is_pair=True)
        if is_pair:  # if it is flat, the level that said otherwise may hide the real rise
            is_contradicted = (
                shape == "flat" and self._shape(self._difference(start, end)) == "rises"
            )
            return self._again(start, end, 2 * rules.first_s) if is_contradicted else None
        if shape == "flat":
            return None
        pair = None if between else Comparison(end, start, rules.pair_s, is_pair=True)
        if shape == "rises":
            return pair or Comparison(between[len(between) // 2], self.running[0], rules.first_s)
        return self._again(start, end, rules.most_s) or pair

    def _again(self, start: int, end: int, most_s: float) -> Comparison | None:
        """The less certain of the two, with twice its time."""
        blamed = {one.end for one in self.culprits()}  # whose records hold their causes
        open_ends = [at for at in {start, end} - blamed if self._levels[at].seconds < most_s]
        if not open_ends:
            return None
        widths = {at: self._levels[at].half_width for at in open_ends}
        at = max(open_ends, key=lambda one: math.inf if widths[one] is None else widths[one] or 0)
        return Comparison(at, self.running[0], min(2 * self._levels[at].seconds, most_s))

    def _between(self, start: int, end: int) -> list[int]:
        return [at for at in self.running if start < at < end]
