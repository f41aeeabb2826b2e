"""Clocks that stand still while the parent has this process stopped."""

import time
from typing import Any

from mlbench.core.command import Board

CLOCKS = [name + unit for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]


class PausedClock:
    """Not a function, which would become a method where a class keeps it as an attribute."""

    def __init__(self, name: str, board: Board) -> None:
        self.__module__, self.__name__, self.__qualname__ = "time", name, name
        self._real, self._numbers = getattr(time, name), board.numbers
        self._in_nanoseconds = name.endswith("_ns")

    def __call__(self) -> Any:
        while True:
            paused_s, now = self._numbers[Board.PAUSED_S], self._real()
            if paused_s == self._numbers[Board.PAUSED_S]:  # no pause fell between the two
                return now - int(1e9 * paused_s) if self._in_nanoseconds else now - paused_s

    def __reduce__(self) -> str:
        return self.__name__
