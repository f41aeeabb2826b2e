"""Taking turns with the script on one thread, where torch's profiler and FLOP counter see it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from mlbench.core import phases
from mlbench.core.device_kinds import KINDS
from mlbench.core.errors import UserError

try:
    from greenlet import getcurrent, greenlet
except ImportError:  # it is compiled, so mlbench cannot lend it to another version of Python
    raise UserError(
        f"Timing a script needs greenlet. Run: {sys.executable} -m pip install greenlet"
    ) from None

OTHER = "other"  # the phase of the forward pass, and of all else that the loop does


class _Modes(NamedTuple):
    """What torch keeps for each thread, and the two sides would otherwise share."""

    grad: bool
    autocast: dict[str, bool]

    @classmethod
    def now(cls) -> "_Modes":
        autocast = {kind: torch.is_autocast_enabled(kind) for kind in KINDS}
        return cls(torch.is_grad_enabled(), autocast)

    def apply(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, enabled in self.autocast.items():
            torch.set_autocast_enabled(kind, enabled)


class Turns:
    """Runs `script` in a greenlet. Phases that are open at a pause go on in the next turn."""

    def __init__(self, script: Callable[[], None]) -> None:
        self._script = greenlet(script)
        self._modes = _Modes.now()
        self._timer: phases.Listener | None = None
        self._open = [(OTHER, 1)]
        self._timed: list[AbstractContextManager[object]] = []

    @property
    def has_ended(self) -> bool:
        return self._script.dead

    def in_script(self) -> bool:
        """False on the worker's side, in the script's other threads, and in code being compiled."""
        return not torch.compiler.is_compiling() and getcurrent() is self._script

    def resume(self) -> None:
        """Run the script until it pauses or ends. What it raises is raised here."""
        own_modes = _Modes.now()
        self._timer, phases.listener = phases.listener, self.phase
        self._modes.apply()
        for name, every in self._open:
            self._start_timing(name, every)
        try:
            self._script.switch()
        finally:
            while self._timed:
                self._stop_timing()
            phases.listener = self._timer
            self._modes = _Modes.now()
            own_modes.apply()

    def can_pause(self) -> bool:
        # Leaving inference mode puts back the dispatcher's old state, without the FLOP counter.
        return self.in_script() and not torch.is_inference_mode_enabled()

    def pause(self) -> None:
        assert self._script.parent is not None
        self._script.parent.switch()

    def phase(self, name: str, every: int = 1) -> AbstractContextManager[object]:
        return self._phase(name, every) if self.in_script() else nullcontext()

    @contextmanager
    def _phase(self, name: str, every: int) -> Iterator[None]:
        self._open.append((name, every))
        self._start_timing(name, every)
        try:
            yield
        finally:
            self._open.pop()
            self._stop_timing()

    def _start_timing(self, name: str, every: int) -> None:
        if self._timer is not None:
            self._timed.append(self._timer(name, every))
            self._timed[-1].__enter__()

    def _stop_timing(self) -> None:
        if self._timed:
            self._timed.pop().__exit__(None, None, None)
