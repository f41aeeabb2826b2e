"""What a record says of the machine and the software."""

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from mlbench.engine import host


class Environment:
    """`torch` is what a worker said of torch and the devices."""

    def __init__(self, torch: dict[str, Any]) -> None:
        self._gpus = torch["gpus"]
        changed = _output("git", "--no-optional-locks", "status", "--porcelain", "-uno")
        packages = {name: _version(name) for name in ("mlbench", "torch", "transformers")}
        self._shared = {
            "machine": platform.node(),
            "platform": platform.platform(),
            "versions": {"python": platform.python_version(), **packages, "cuda": torch["cuda"]},
            "cpu": _cpu_name(),
            "cpus": len(host.cpus()),
            "cpu_quota": host.cpu_quota(),
            "cpu_has": torch["cpu_has"],
            "memory_bytes": host.memory().total,
            "git_commit": _output("git", "rev-parse", "HEAD"),
            "git_dirty": None if changed is None else bool(changed),
        }

    def on(self, device: dict[str, Any]) -> dict[str, Any]:
        known = device["type"] == "cuda" and device["index"] < len(self._gpus)
        return self._shared | {"gpu": self._gpus[device["index"]]["name"] if known else None}


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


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
