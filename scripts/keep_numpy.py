"""A build hook that keeps pip from replacing the NumPy 1 of the environment it installs into.

pip takes the newest pandas, SciPy and matplotlib, and upgrades NumPy to suit them. A fixed limit on
those would downgrade them for everyone else, so the limit is added only where NumPy 1 is found.
"""

import sysconfig
from importlib.metadata import distributions
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Later releases of PyArrow install beside NumPy 1, and then cannot be imported.
BESIDE_NUMPY_1 = ["numpy<2", "pyarrow<26"]


class KeepNumpy(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # By its folder, since pip hides the installed packages from a build.
        installed = distributions(name="numpy", path=[sysconfig.get_path("platlib")])
        if any(numpy.version.startswith("1.") for numpy in installed):
            build_data["dependencies"] += BESIDE_NUMPY_1
