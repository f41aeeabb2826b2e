"""The machine as the parent sees it: free memory, CPU quota and load, containers included."""

import contextlib
import os
import platform
import subprocess
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from mlbench.core.protocol import Machine
from mlbench.results.schema import Environment

ROOT = Path("/")
CAP_SHARE = 0.85  # of what is free: the rest covers the overshoot between two looks
now = time.monotonic  # the engine's clock, which tests replace


class Memory(NamedTuple):
    free: int
    total: int


def memory() -> Memory:
    system = psutil.virtual_memory()
    free, total = system.available, system.total
    for folder in _cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                if (limit := int((folder / limit_file).read_text())) < system.total:
                    counts = _counters(folder / "memory.stat")
                    cached = sum(counts.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    used = int((folder / usage_file).read_text()) - cached
                    free, total = min(free, max(0, limit - used)), min(total, limit)
    return Memory(free, total)


def default_cap() -> int:
    """The most of the host's memory that one more worker may take."""
    return int(CAP_SHARE * memory().free)


def swap_bytes() -> int:
    return psutil.swap_memory().used


def cpu_quota() -> float | None:
    """The container's limit in cores, if it has one."""
    quotas = []
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def oom_kills() -> int:
    with contextlib.suppress(OSError):
        return _counters(ROOT / "proc/vmstat").get("oom_kill", 0)
    return 0


def cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_wait_s(pid: int) -> float:
    """How long its main thread has been ready to run, with no core."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return 0


def last_core(pid: int) -> int | None:
    """On which its main thread last ran."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cpu_num()
    return None


@contextlib.contextmanager
def waking_on(core: int | None, pid: int) -> Iterator[None]:
    """If the block wakes that process's main thread, it does so there. It is then free to move."""
    allowed: set[int] = set()
    with contextlib.suppress(OSError):
        if core is not None and core in (allowed := os.sched_getaffinity(pid)):
            os.sched_setaffinity(pid, [core])
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if core in allowed:
                os.sched_setaffinity(pid, allowed)


def others_cpu_seconds() -> float:
    """A running total for our CPUs, without this process's own. Time stolen from a VM counts."""
    times = psutil.cpu_times(percpu=True)
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    ours = [times[cpu] for cpu in cpus() if cpu < len(times)]
    return sum(getattr(cpu, kind, 0.0) for cpu in ours for kind in kinds) - time.process_time()


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}


@cache
def _cgroups(controller: str) -> list[Path]:
    """This process's control group and its ancestors, in either version's layout."""

    def folders() -> Iterator[Path]:
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for group in (Path(path), *Path(path).parents):
                    yield ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")

    with contextlib.suppress(OSError):
        return [folder for folder in folders() if folder.is_dir()]
    return []


def describe_environment(machine: Machine) -> Environment:
    """The part that all points of a sweep share."""
    changed = _output("git", "--no-optional-locks", "status", "--porcelain", "-uno")
    return Environment(
        machine=platform.node(),
        platform=platform.platform(),
        versions=machine.versions,
        cpu=_cpu_name(),
        cpus=len(cpus()),
        cpu_quota=cpu_quota(),
        cpu_has=machine.cpu_has,
        memory_bytes=memory().total,
        git_commit=_output("git", "rev-parse", "HEAD"),
        git_dirty=None if changed is None else bool(changed),
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _output(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        run = subprocess.run(command, capture_output=True, check=True, timeout=10)
        return run.stdout.decode(errors="replace").strip()
    return None
