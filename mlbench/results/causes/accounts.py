"""One cost of two sides, by the line that is to blame for each part of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from scipy.special import stdtrit

from mlbench.core.protocol import Charge
from mlbench.results import stats
from mlbench.results.causes.matching import Line, Matching
from mlbench.results.schema import Cause

Rounds = Sequence[Sequence[Charge]]
_MOST = 0.5  # the share of a change from which one caller or function is said to have it
_NEARLY_ALL = 2 / 3
_LONGEST_SOURCE = 200


class Path(NamedTuple):
    stack: tuple[Line, ...]
    inside: str


class Side:
    """Its amounts are scaled by `factor`, or so that they add up to `whole`."""

    def __init__(
        self,
        rounds: Rounds,
        line_of: Callable[[str, int], Line],
        factor: float = 1,
        whole: float | None = None,
    ) -> None:
        total = sum(charge.amount for charges in rounds for charge in charges)
        self.factor = factor if whole is None else whole / (total or 1)
        self.rounds: list[dict[Path, float]] = []
        self.paths: dict[Path, float] = defaultdict(float)
        for charges in rounds:
            self.rounds.append(defaultdict(float))
            for charge in charges:
                # A comprehension is a frame of its own on the same line.
                stack = dict.fromkeys(line_of(file, n) for file, n, _ in reversed(charge.stack))
                path = Path(tuple(reversed(stack)), charge.inside)
                self.rounds[-1][path] += self.factor * charge.amount
                self.paths[path] += self.factor * charge.amount


class Accounts:
    """The innermost line is to blame, unless a changed caller adds to many lines at once."""

    def __init__(self, matching: Matching, old: Side, new: Side) -> None:
        self._matching, self._old, self._new = matching, old, new
        self._changes: dict[Path, float] = defaultdict(float, new.paths)
        for path, amount in old.paths.items():
            self._changes[path] -= amount
        self._callers: set[Line] = set()
        if old.paths:
            depths = {
                line: depth for path in new.paths for depth, line in enumerate(path.stack[:-1])
            }
            for line in sorted(filter(matching.has_changed, depths), key=lambda one: -depths[one]):
                if self._spreads(line):
                    self._callers.add(line)
        self.before, self.after = self._by_line(old.paths), self._by_line(new.paths)
        self.changes = self._by_line(self._changes)

    def cause(self, kind: Any, line: Line) -> Cause:
        matching, is_compared = self._matching, bool(self._old.rounds)
        own = {path: change for path, change in self._changes.items() if self._blamed(path) == line}
        callers, inside = defaultdict[Line, float](float), defaultdict[str, float](float)
        for path, change in own.items():
            inside[path.inside] += change / (self.changes[line] or 1)
            for caller in reversed(path.stack[: path.stack.index(line)]):
                callers[caller] += change / (self.changes[line] or 1)
        changed = [one for one in callers if matching.has_changed(one) and callers[one] > _MOST]
        library = [name for name in inside if name and inside[name] > _MOST]
        cause = Cause(
            kind=kind,
            file=line.file,
            line=line.number,
            function=matching.functions.get(line, ""),
            source=matching.text(line)[:_LONGEST_SOURCE],
            value=self.after[line],
            inside=max(library, key=inside.__getitem__, default=None),
            note="only the baseline has this line" if line.is_gone else None,
        )
        if is_compared:
            cause.baseline, cause.change = self.before[line], self.changes[line]
            cause.caller = f"{changed[0].file}:{changed[0].number}" if changed else None
        if line in self._callers:
            cause.inside, cause.note = None, "with the lines that it calls"
        return cause

    def half_widths(self, line: Line) -> tuple[float, float]:
        """Of the logarithm of its share on each side, from how that varies between the rounds."""
        return self._half_width(self._old, line), self._half_width(self._new, line)

    def _half_width(self, side: Side, line: Line) -> float:
        own = [
            sum(x for path, x in one.items() if self._blamed(path) == line) for one in side.rounds
        ]
        if len(own) < 2 or not sum(own):
            return 0
        wholes = [sum(one.values()) for one in side.rounds]
        share = sum(own) / sum(wholes)
        scatter = sum((x - share * whole) ** 2 for x, whole in zip(own, wholes, strict=True))
        error = math.sqrt(scatter * len(own) / (len(own) - 1)) / sum(own)
        return float(stdtrit(len(own) - 1, (1 + stats.LEVEL) / 2)) * error

    def _spreads(self, caller: Line) -> bool:
        """False for a caller that only wraps lines which ran before, under another."""
        under = {path: change for path, change in self._changes.items() if caller in path.stack}
        added, changes = sum(under.values()), self._by_line(self._changes)
        inner = [changes[line] for line in set(map(self._blamed, under))]
        return added > 0 and max(inner) < _NEARLY_ALL * added < sum(inner)

    def _blamed(self, path: Path) -> Line:
        return next((line for line in path.stack if line in self._callers), path.stack[-1])

    def _by_line(self, amounts: dict[Path, float]) -> dict[Line, float]:
        lines: dict[Line, float] = defaultdict(float)
        for path, amount in amounts.items():
            lines[self._blamed(path)] += amount
        return lines
