"""The built-ins that need a newer release of a package than installing mlbench does."""

import re
import shlex
import sys
from importlib import metadata

from mlbench.core.errors import UserError

_TRANSFORMERS, _MSGSPEC = ("transformers", (5, 17)), ("msgspec", (0, 23))
# By module: each package, and its oldest release that will do. Only `env.python` can lack msgspec.
_NEEDS = {
    "mlbench.models": [_TRANSFORMERS],
    "mlbench.optim.muon": [("torch", (2, 9))],
    "mlbench.workloads.bptt": [_TRANSFORMERS, _MSGSPEC],
    "mlbench.workloads.lm_generate": [_TRANSFORMERS],
    "mlbench.workloads.lm_train": [_TRANSFORMERS],
    "mlbench.workloads.optimizers": [_TRANSFORMERS],
    "mlbench.workloads.vla_infer": [_TRANSFORMERS, _MSGSPEC],
    "mlbench.workloads.vla_train": [_TRANSFORMERS],
}


def require_for_import(name: str) -> None:
    """Call it before importing `name`, which an old release would end with an ImportError."""
    for module, needs in _NEEDS.items():
        if f"{name}.".startswith(f"{module}."):
            for package, oldest in needs:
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
