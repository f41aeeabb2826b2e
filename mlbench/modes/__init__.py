"""The questions that mlbench answers. Each module here is a word of the command line.

One that takes a sweep's keys has `MODE`, a subclass of `Mode`. Any other has
`add_arguments(parser)` and `main(options, progress)`.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # they import NumPy, for which the first word of a command should not wait
    from mlbench.report.table import Table
    from mlbench.results.rows import Result

DEFAULT = "sweep"
NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def table_of(results: Sequence["Result"]) -> "Table":
    """The table of the mode that wrote one sweep's results."""
    name = results[0].mode
    return module(name if name in NAMES else DEFAULT).MODE.table(results)
