"""The global switches that change what every line costs."""

import gc
import sys
from collections.abc import Callable

import torch
from torch.backends import cuda, cudnn, mkldnn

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


def readers(kind: str) -> dict[str, Callable[[], object]]:
    """They are read at each call to torch, since a `with` block may hold one for a few lines."""
    return {
        "anomaly detection": torch.is_anomaly_enabled,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "TF32": lambda: _tf32(cuda.matmul),
        "attention back ends": lambda: " ".join(n for n, is_on in _ATTENTION.items() if is_on()),
        "threads": torch.get_num_threads,
        "autocast": lambda: _autocast(kind),
        "default dtype": torch.get_default_dtype,
        "cudnn.benchmark": lambda: cudnn.benchmark,
        "cudnn.deterministic": lambda: cudnn.deterministic,
        "cudnn.enabled": lambda: cudnn.enabled,
        "mkldnn.enabled": lambda: mkldnn.enabled,
        "torch's profiler": torch_private.is_profiling,
        "garbage collection": gc.isenabled,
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
