"""What a PyTorch step costs, and what a change does to it. Importing this never imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

from mlbench.core.errors import Skip
from mlbench.core.phases import phase

if TYPE_CHECKING:
    from mlbench.api import compare, tune
    from mlbench.results.frames import load, load_causes, load_frame_errors, load_timings
    from mlbench.workloads.from_function import inference, training

__version__ = "0.3.0"
__all__ = [
    "Skip",
    "compare",
    "inference",
    "load",
    "load_causes",
    "load_frame_errors",
    "load_timings",
    "phase",
    "training",
    "tune",
]

# On first use, so that a workload which only marks phases pays for nothing else.
_HOMES = {
    "compare": "api",
    "tune": "api",
    "load": "results.frames",
    "load_causes": "results.frames",
    "load_frame_errors": "results.frames",
    "load_timings": "results.frames",
    "inference": "workloads.from_function",
    "training": "workloads.from_function",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mlbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
