"""Running a round's slices side by side, so that each meets the machine in the same state."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from mlbench.core.device_kinds import HOST
from mlbench.launch import host
from mlbench.launch.server import QUIET_POLL_S

TURN_S = 0.02
_DISTURBED = 0.25  # the share of a turn spent waiting for a core that shows a neighbour
_LOOK_S = 0.04  # a few of the kernel's ticks
_LONGEST_BURST_S = 4  # after a longer one, the machine is taken to be always busy
_FREE_SHARE = 0.75  # of a core for each thread, at which the turns go on


class Runner(Protocol):
    """A stopped worker that has been given its slice."""

    @property
    def pid(self) -> int: ...

    @property
    def threads(self) -> int: ...


R = TypeVar("R", bound=Runner)


class ShortTurns:
    """It waits out a neighbour's bursts. `held_s` and `others_s` are the totals of those waits."""

    def __init__(self) -> None:
        self.held_s = self.others_s = self._ran_s = 0.0
        self._core: int | None = None
        self._is_always_busy = False

    def run(
        self, expected_s: Mapping[R, float], take_turn: Callable[[R, float, int | None], bool]
    ) -> None:
        """`take_turn` gets a runner, the seconds and a core, and says if that one is done."""
        # A stop costs a refill of the caches, so slices that are brief anyway run in one piece.
        seconds = TURN_S if max(expected_s.values()) > 2 * HOST.slice_s else QUIET_POLL_S
        had_s = dict.fromkeys(expected_s, 0.0)
        while had_s:
            behind = min(had_s, key=lambda runner: had_s[runner] / expected_s[runner])
            began, waited_s = host.now(), host.core_wait_s(behind.pid)
            is_done = take_turn(behind, seconds, self._core)
            turn_s, waited_s = host.now() - began, host.core_wait_s(behind.pid) - waited_s
            had_s[behind] += turn_s
            self._ran_s += turn_s
            if is_done:
                del had_s[behind]
            # The cores of a virtual machine differ in pace, so the next one takes over this core.
            self._core = host.last_core(behind.pid)
            if waited_s > _DISTURBED * max(turn_s, TURN_S):
                self._wait_for_free_cores(behind.threads)

    def _wait_for_free_cores(self, threads: int) -> None:
        began, cores = host.now(), len(host.cpus())
        while not self._is_always_busy and self.held_s < _LONGEST_BURST_S + 2 * self._ran_s:
            looked, others_s = host.now(), host.others_cpu_seconds()
            time.sleep(_LOOK_S)
            look_s, others_s = host.now() - looked, host.others_cpu_seconds() - others_s
            self.held_s += look_s
            self.others_s += others_s
            if cores - others_s / look_s >= _FREE_SHARE * min(threads, cores):
                return
            self._is_always_busy = host.now() - began > _LONGEST_BURST_S
