"""What is calibrated, and how often."""

from typing import Any, NamedTuple

from calibration.steps import Loader, Repeated, RepeatedBPTT, Uneven, WideLayer


class Pair(NamedTuple):
    """Two steps: a class, and the values of its one argument."""

    cls: type
    key: str
    values: tuple[Any, Any]


class Case(NamedTuple):
    name: str
    steps: str  # in words
    pairs: list[Pair]  # which the trials take in turn. Empty for the README's command
    truth: float | None
    trials: int
    seconds: float | None = None  # mlbench's budget per point. None is its default
    busy: bool = False
    peers: tuple[str, ...] = ()


def _passes(transformer: tuple[int, int], bptt: tuple[int, int]) -> list[Pair]:
    return [Pair(Repeated, "passes", transformer), Pair(RepeatedBPTT, "passes", bptt)]


def _uneven(pattern: str) -> list[Pair]:
    return [Pair(Uneven, "pattern", ("steady", pattern))]


def _long(passes: int) -> list[Pair]:
    """Against 400 passes, which take about half a second."""
    return [Pair(Repeated, "passes", (400, passes))]


_SHORT = _passes((20, 20), (6, 6))
_LONG = [*_long(400), Pair(WideLayer, "passes", (8, 8))]
_LOADER = [Pair(Loader, "workers", (0, 1))]
_BOTH = ("loop", "sequential")

CASES = [
    Case("long", "0.5 s, equal", _LONG, 1, 10),
    Case("short-busy", "25 ms, equal", _SHORT, 1, 20, 10, busy=True, peers=_BOTH),
    Case("long-busy", "0.5 s, equal", _LONG, 1, 20, busy=True, peers=_BOTH),
    Case("planted", "0.5 s, 5% more work", _long(420), 1.05, 10),
    Case("planted-busy", "0.5 s, 5% more work", _long(420), 1.05, 10, busy=True),
    Case("small", "0.5 s, 2% more work", _long(408), 1.02, 10, 30),
    Case("readme", "the README's command", [], None, 10),
    Case("readme-busy", "the README's command", [], None, 10, busy=True),
    Case("every10", "every 10th step slow", _uneven("every10"), 1.52, 3, 4),
    Case("every50", "every 50th step slow", _uneven("every50"), 1.52, 3, 4),
    Case("random", "one step in 10 slow, at random", _uneven("random"), 1.52, 3, 10),
    Case("loader", "behind a slow loader", _LOADER, 300 / 410, 3, 8),
]
