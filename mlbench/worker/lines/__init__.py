"""Watching steps by the lines of the user's code, in a process whose times nobody reports.

A watch is never taken off again, since its process is thrown away.
"""

from pathlib import Path

from mlbench.core.config import Config
from mlbench.core.device_kinds import kind_named
from mlbench.worker.lines.places import Places
from mlbench.worker.lines.sampler import QueueSampler, Sampler
from mlbench.worker.lines.tensors import TensorWatch
from mlbench.worker.lines.watch import Watch

current: Watch | None = None  # of this process


def start(watching: str, config: Config, project: Path, shared: Path) -> None:
    """Before the workload is built. A loader's workers report through the folder `shared`."""
    global current
    places = Places(project, config["workload"]["_target_"])
    kind = kind_named(config["device"]["type"])
    if watching == "tensors":
        current = TensorWatch(places, kind.name)
    else:
        current = (Sampler if kind.is_host else QueueSampler)(places, shared / "loader.jsonl")
