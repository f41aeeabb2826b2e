"""Which of a script's calls ends a step, and how that kind of call is found. It needs no torch."""

import time
from collections import Counter
from collections.abc import Hashable

from mlbench.core.command import Board

LONGEST = 64  # turns by one actor, after which the others are no longer waited for
_PATIENCE_S = 5  # with a script that has made no optimizer
_FEWEST_CALLS, _MOST_BACKWARDS = 4, 5000
_BATCHES_BEFORE_CUT = 8


class Cycle:
    """Actors, such as a GAN's optimizers, take turns. A step ends when the first comes round."""

    def __init__(self) -> None:
        self.members: dict[Hashable, None] = {}
        self.has_changed = False  # after it had settled, as when a script trains in stages
        self.is_settled = False
        self.expected: set[Hashable] = set()  # actors that are known of, and yet to take a turn
        self._turns: Counter[Hashable] = Counter()  # in this step
        self._last: Hashable = None
        self._cycles = 0

    def ends_with(self, actor: Hashable) -> bool:
        previous, self._last = self._last, actor
        self._turns[actor] += 1
        if not self.is_settled:
            self.members.setdefault(actor)
            self.expected.discard(actor)
        if self._turns[actor] > LONGEST:
            self.members, self._cycles = {actor: None}, 0
            self.has_changed |= self.is_settled
        is_back = actor == next(iter(self.members)) and (
            previous != actor or len(self.members) == 1
        )
        if not (is_back and all(self._turns[member] for member in self.members)):
            return False
        self._turns.clear()
        self._cycles += 1
        self.is_settled |= self._cycles > (LONGEST if self.expected else 1)
        return True


class Finder:
    """Watches a script whose kind of step is not yet known, and tells the parent the best it saw.

    A script may evaluate or read its data before it trains, so only an update settles it at once.
    Its passes over loaders are cut short, to reach the training or the end sooner.
    """

    def __init__(self, board: Board, timeout: float) -> None:
        self.has_optimizer = False
        self._board, self._timeout = board, timeout
        self._calls: Counter[str] = Counter()
        self._began: float | None = None

    def note(self, kind: str) -> bool:
        """Whether this run can go on to be measured, with updates as its steps."""
        board = self._board
        board.note_kind(kind)
        self._calls[kind] += 1
        self._began = self._began or time.monotonic()
        if kind == "update" and not board.numbers[Board.WAS_CUT]:
            return True
        patience_s = self._timeout / 2 if self.has_optimizer else _PATIENCE_S
        has_waited = self._waited_s() > patience_s and self._calls[kind] >= _FEWEST_CALLS
        if kind == "update" or has_waited or self._calls["backward"] > _MOST_BACKWARDS:
            board.numbers[Board.HAS_DECIDED] = True
        return False

    def cuts(self, batches: int) -> bool:
        """Whether to end a pass that has given this many."""
        is_worth_it = not self.has_optimizer or self._waited_s() > _PATIENCE_S
        if batches < _BATCHES_BEFORE_CUT or self._calls["backward"] or not is_worth_it:
            return False
        self._board.numbers[Board.WAS_CUT] = True
        return True

    def _waited_s(self) -> float:
        return time.monotonic() - self._began if self._began else 0
