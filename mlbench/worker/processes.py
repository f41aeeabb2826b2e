"""A worker's descendants and threads: finding them, killing them, and watching those that help.

A step's helpers are the child processes and Python threads that work beside it.
"""

import contextlib
import ctypes
import gc
import os
import queue
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from multiprocessing.queues import Queue as ProcessQueue
from pathlib import Path
from typing import Any

_FEWEST_WAITING = 4  # items; a pipeline holds a few
_LEAST_GROWTH = 0.03  # items a step
_WATCH_S = 0.02
_WORKING_SHARE = 0.05  # of the busiest thread's time on a core
_PROGRESS_BARS = ("TMonitor", "_RefreshThread")  # the threads of tqdm and rich, which only draw


def kill_tree(pid: int) -> None:
    """Kill a worker's process group, and the descendants that left it."""
    family = descendants(pid, parents())
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    for member in [pid, *family]:
        with contextlib.suppress(OSError):
            os.kill(member, signal.SIGKILL)


def descendants(pid: int, parents: dict[int, int]) -> set[int]:
    found: set[int] = set()
    generation = {pid}
    while generation:
        generation = {child for child, parent in parents.items() if parent in generation} - found
        found |= generation
    return found


def parents() -> dict[int, int]:
    return parents_from_proc() if sys.platform == "linux" else parents_from_ps()


def parents_from_proc() -> dict[int, int]:
    """Each process's parent, by pid."""
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it ended meanwhile
            # The fields follow the program's name, which may hold spaces and brackets.
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            parents[int(name)] = int(fields[1])
    return parents


def parents_from_ps() -> dict[int, int]:
    """Each process's parent, by pid, where there is no /proc."""
    listing = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True).stdout
    return {int(pid): int(parent) for pid, parent in map(bytes.split, listing.splitlines())}


class HelperWatch:
    """Counts the helpers that have run since it was made."""

    def __init__(self) -> None:
        self._children, self._threads = _children(), _threads()

    def active(self) -> int:
        """All children if any ran, since a loader's take turns, or else the threads that did."""
        children = _children()
        if _count_active(self._children, children):
            return len(children)
        return _count_active(self._threads, _threads())


class BacklogWatch:
    """Finds a queue of work that has grown since it was made, and that the helpers still drain."""

    def __init__(self) -> None:
        self._sizes = {id(item): _size(item) for item in _containers()}

    def waiting(self, steps: int, patience_s: float) -> int:
        """The items by which such a queue grew in these steps, or 0. It idles to see it drain."""
        least = max(_FEWEST_WAITING, _LEAST_GROWTH * steps)
        sizes = [(item, _size(item)) for item in _containers() if id(item) in self._sizes]
        grown = [(item, size) for item, size in sizes if size - self._sizes[id(item)] >= least]
        deadline = time.monotonic() + patience_s
        while grown and time.monotonic() < deadline:
            time.sleep(_WATCH_S)
            for item, size in grown:
                if _size(item) < size:  # a log only grows
                    return size - self._sizes[id(item)]
        return 0


def own_bytes() -> int:
    """This process's resident memory, without the files that it maps."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * resource.getpagesize()


def reset_high_water() -> None:
    with contextlib.suppress(OSError):  # it then only rises, which still shows when it last did
        descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
        os.write(descriptor, b"5")
        os.close(descriptor)


def high_water() -> int:
    """The most that `own_bytes` has been since the reset."""
    if sys.platform != "linux":
        return own_bytes()
    status = Path("/proc/self/status").read_bytes()
    kib = {name: int(size) for name, size in re.findall(rb"(\w+):\s+(\d+) kB", status)}
    return 1024 * (kib.get(b"VmHWM", 0) - kib.get(b"RssFile", 0) - kib.get(b"RssShmem", 0))


def release_free_memory() -> None:
    """What the C library keeps could serve a new tensor, which `high_water` would then miss."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class WaitWatch:
    """How long this process's threads wait for a core. Only Linux says."""

    def __init__(self) -> None:
        self._before = _scheduler_times(os.getpid())

    def longest_s(self) -> float | None:
        """Of the threads that did any work: a stop also wakes the idle ones, for a moment."""
        spent = [
            (ran - self._before[task][0], waited - self._before[task][1])
            for task, (ran, waited) in _scheduler_times(os.getpid()).items()
            if task in self._before
        ]
        least = _WORKING_SHARE * max((ran for ran, _ in spent), default=0)
        return max((waited / 1e9 for ran, waited in spent if ran >= least), default=None)


def _scheduler_times(pid: int) -> dict[str, tuple[int, int]]:
    """Each thread's nanoseconds on a core, and waiting for one."""
    times = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        try:
            running, waiting, _ = path.read_bytes().split()
        except (OSError, ValueError):  # the thread has ended
            continue
        times[path.parent.name] = int(running), int(waiting)
    return times


def _children() -> dict[int, int | None]:
    """Each descendant's time on a core, where that is known."""
    family = descendants(os.getpid(), parents())
    if sys.platform != "linux":
        return dict.fromkeys(filter(_exists, family))  # without the `ps` that listed them
    helpers = [pid for pid in family if not _is_compiler(pid)]
    return {pid: sum(ran for ran, _ in _scheduler_times(pid).values()) for pid in helpers}


def _is_compiler(pid: int) -> bool:
    """Inductor keeps a pool of them, which does no part of a step."""
    with contextlib.suppress(OSError):
        return b"_inductor/compile_worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def _threads() -> dict[int, int | None]:
    """Each other Python thread's time on a core, where that is known."""
    ran = {int(task): running for task, (running, _) in _scheduler_times(os.getpid()).items()}
    working = [t for t in threading.enumerate() if type(t).__name__ not in _PROGRESS_BARS]
    others = [t.native_id for t in working if t is not threading.current_thread()]
    return {thread: ran.get(thread) for thread in others if thread is not None}


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _count_active(before: dict[int, int | None], after: dict[int, int | None]) -> int:
    return sum(ran is None or ran != before.get(task) for task, ran in after.items())


def _containers() -> list[Any]:
    """All that could hold waiting work, but for queues whose bound keeps the step in check."""
    everything = gc.get_objects()
    queues = [item for item in everything if issubclass(type(item), queue.Queue)]
    bounded = {id(item.queue) for item in queues if 0 < item.maxsize <= 2 * len(item.queue)}
    kinds: tuple[type, ...] = (list, dict, set, deque, queue.SimpleQueue)
    kinds += (ProcessQueue,) if sys.platform == "linux" else ()  # macOS cannot count one
    return [item for item in everything if type(item) in kinds and id(item) not in bounded]


def _size(container: Any) -> int:
    return container.qsize() if hasattr(container, "qsize") else len(container)
