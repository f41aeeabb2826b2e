"""The host memory that a worker and its children hold, with each shared page counted once."""

import contextlib
import re
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

_LOOK_EVERY_S = 0.25
_LOOKING_SHARE = 0.02  # of the time: a look walks the page tables of every process


class Resident:
    """Counts what is beyond `inherited`: by default what it holds now, the fork server's pages."""

    def __init__(self, process: psutil.Process, inherited: int | None = None) -> None:
        self._process = process
        self._inherited = _anonymous(process) if inherited is None else inherited
        self._beyond_own = 0  # in children and in shared memory, at the last look
        self._next_look = time.monotonic() + _LOOK_EVERY_S

    def added(self, with_children: bool) -> int:
        """The worker's own bytes now, and the rest as of the last look, which may be due."""
        if with_children and time.monotonic() >= self._next_look:
            self.look()
        return _anonymous(self._process) - self._inherited + self._beyond_own

    def look(self) -> None:
        """Find the children, and what they and shared memory hold."""
        began = time.monotonic()
        with contextlib.suppress(psutil.Error):
            children = self._process.children(recursive=True)
            if sys.platform == "linux":
                self._beyond_own = self._in_forked_family(children)
            else:  # children are started afresh, and share no data with the worker
                self._beyond_own = sum(map(_anonymous, children))
        self._next_look = began + max(_LOOK_EVERY_S, (time.monotonic() - began) / _LOOKING_SHARE)

    def _in_forked_family(self, children: list[psutil.Process]) -> int:
        theirs = [_sizes(child.pid, "smaps_rollup") for child in children]
        family = sum(theirs, _sizes(self._process.pid, "smaps_rollup"))
        # Two lower bounds. The first misses pages that children share only with each other.
        private = sum(one["Private_Dirty"] for one in theirs)
        private += _sizes(self._process.pid, "status")["RssShmem"]
        proportional = family["Pss_Anon"] + family["Pss_Shmem"] - _anonymous(self._process)
        return max(private, proportional)


def _anonymous(process: psutil.Process) -> int:
    """Resident bytes that the kernel cannot simply drop, as it can a mapped file's."""
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    return 0


def _sizes(pid: int, file: str) -> Counter[str]:
    """Bytes by the kernel's names. A `Pss` figure splits each page among those that map it."""
    try:
        text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    except OSError:  # it has ended
        return Counter()
    return Counter({name: 1024 * int(kib) for name, kib in re.findall(r"(\w+):\s+(\d+) kB", text)})
