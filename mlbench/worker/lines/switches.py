"""Reading the global switches, and the versions of the packages."""

import gc
import sys
from collections.abc import Callable

import torch
from torch.backends import cuda, cudnn, mkldnn

from mlbench.core.switches import Switch
from mlbench.worker import sides, torch_private

_ATTENTION = {
    "flash": cuda.flash_sdp_enabled,
    "efficient": cuda.mem_efficient_sdp_enabled,
    "cudnn": cuda.cudnn_sdp_enabled,
    "math": cuda.math_sdp_enabled,
}


def _autocast(kind: str) -> object:
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def _tf32(backend: object) -> object:
    """The older name raises once the newer has been set, and torch 2.6 has only the older."""
    if hasattr(backend, "fp32_precision"):
        return backend.fp32_precision == "tf32"
    return getattr(backend, "allow_tf32", False)


def readers(kind: str) -> dict[Switch, Callable[[], object]]:
    """They are read at each call to torch, since a `with` block may hold one for a few lines."""
    return {
        Switch.ANOMALY: torch.is_anomaly_enabled,
        Switch.DETERMINISTIC: torch.are_deterministic_algorithms_enabled,
        Switch.TF32: lambda: _tf32(cuda.matmul),
        Switch.ATTENTION: lambda: " ".join(n for n, is_on in _ATTENTION.items() if is_on()),
        Switch.THREADS: torch.get_num_threads,
        Switch.AUTOCAST: lambda: _autocast(kind),
        Switch.DEFAULT_DTYPE: torch.get_default_dtype,
        Switch.CUDNN_BENCHMARK: lambda: cudnn.benchmark,
        Switch.CUDNN_DETERMINISTIC: lambda: cudnn.deterministic,
        Switch.CUDNN: lambda: cudnn.enabled,
        Switch.MKLDNN: lambda: mkldnn.enabled,
        Switch.PROFILER: torch_private.is_profiling,
        Switch.GARBAGE_COLLECTION: gc.isenabled,
    }


def shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value).removeprefix("torch.")


def package_versions() -> dict[str, list[str]]:
    """Of the installed packages that have been imported."""
    found = {"python version": [sys.version.split()[0]]}
    for name, module in list(sys.modules.items()):
        if "." not in name and sides.is_installed(sides.file_of(module) or ""):
            version = object.__getattribute__(module, "__dict__").get("__version__")
            if isinstance(version, str):
                found[f"{name} version"] = [str(version)]
    return found
