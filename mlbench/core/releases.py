"""The built-ins that need a newer release of a package than installing mlbench does."""

import re
import shlex
import sys
from importlib import metadata

from mlbench.core.errors import UserError

_TRANSFORMERS = ("transformers", (5, 17))
# By module or package: what it needs, and the oldest release that will do.
_NEEDS = {
    "mlbench.models": _TRANSFORMERS,
    "mlbench.optim.muon": ("torch", (2, 9)),
    "mlbench.workloads.bptt": _TRANSFORMERS,
    "mlbench.workloads.lm_generate": _TRANSFORMERS,
    "mlbench.workloads.lm_train": _TRANSFORMERS,
    "mlbench.workloads.optimizers": _TRANSFORMERS,
    "mlbench.workloads.vla_infer": _TRANSFORMERS,
    "mlbench.workloads.vla_train": _TRANSFORMERS,
}


def require_for_import(name: str) -> None:
    """Call it before importing `name`, which an old release would end with an ImportError."""
    for module, (package, oldest) in _NEEDS.items():
        if f"{name}.".startswith(f"{module}."):
            require(name, package, oldest)


def require(asked_for: str, package: str, oldest: tuple[int, int]) -> None:
    """Refuse what was asked for unless this Python has that release or a later one."""
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        installed = None
    # By its first two numbers, so that a nightly build counts as its release.
    if installed and tuple(map(int, re.findall(r"\d+", installed)[:2])) >= oldest:
        return
    release = ".".join(map(str, oldest))
    command = shlex.join([sys.executable, "-m", "pip", "install", f"{package}>={release}"])
    raise UserError(
        f"{asked_for} needs {package} {release} or later, and this environment has "
        f"{installed or 'none'}. Run: {command}"
    )
