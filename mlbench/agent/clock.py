"""The script's clocks, which stand still while it is paused.

So "save every 60 seconds" comes as often for each step as it does when the script runs alone.
"""

import gc
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mlbench.agent.patching import Patcher
from mlbench.core.command import Board
from mlbench.worker.clock import CLOCKS, PausedClock

_NOTHING_LEFT_S = 1e-4


def skip_pauses(board: Board, patcher: Patcher) -> None:
    for name in CLOCKS:
        patcher.replace(time, name, PausedClock(name, board))

    def wait_out(wait: Callable[[float], Any], seconds: float) -> Any:
        """The kernel counts the pauses in a wait, so wait again for as long as they took."""
        while True:
            paused_s, began = board.numbers[Board.PAUSED_S], time.monotonic()
            result = wait(seconds)
            if result or paused_s == board.numbers[Board.PAUSED_S]:
                return result
            seconds -= time.monotonic() - began
            if seconds < _NOTHING_LEFT_S:
                return result

    def wait_for_event(original: Any, event: Any, timeout: float | None = None) -> bool:
        return (
            wait_out(lambda left: original(event, left), timeout)
            if timeout
            else original(event, timeout)
        )

    patcher.wrap(time, "sleep", wait_out)
    patcher.on_import("threading", lambda found: patcher.wrap(found.Event, "wait", wait_for_event))
    patcher.on_import("datetime", _skip_in_dates)


def _skip_in_dates(module: ModuleType) -> None:
    """In the type itself, since a subclass would fail the checks of pandas and of pickle."""
    import ctypes

    def now(cls: Any, tz: Any = None) -> Any:
        return cls.fromtimestamp(time.time(), tz)

    def utcnow(cls: Any) -> Any:
        return now(cls, module.UTC).replace(tzinfo=None)

    [members] = gc.get_referents(vars(module.datetime))
    members |= {"now": classmethod(now), "utcnow": classmethod(utcnow)}
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(module.datetime))
