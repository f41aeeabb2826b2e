"""Importing the class or function that a `_target_` names."""

import importlib.util
import inspect
import os
import sys
from typing import Any

from mlbench.core.errors import UserError
from mlbench.core.releases import require_for_import


def locate(target: str, key: str) -> Any:
    """Import `module.name`, which is the value of the config's `key`.

    A name that is absent is bad input. An error in the module itself passes through.
    """
    top, *parts = target.split(".")
    if not parts or target.endswith(".py") or not all(map(str.isidentifier, [top, *parts])):
        raise UserError(f"{key} is {target!r}. Give module.Name, as in my_file.Train.")
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        raise UserError(
            f"{key}={target}: there is no module {top!r} in {os.getcwd()} or among the installed "
            "packages. Run mlbench from the folder that holds it, or correct the name."
        )
    require_for_import(target)
    owner: Any = importlib.import_module(top)
    for part in parts:
        if hasattr(owner, part):
            owner = getattr(owner, part)
        elif _is_package(owner) and importlib.util.find_spec(f"{owner.__name__}.{part}"):
            owner = importlib.import_module(f"{owner.__name__}.{part}")
        else:
            where = getattr(owner, "__file__", None) or getattr(owner, "__name__", owner)
            raise UserError(f"{key}={target}: {where} has no {part!r}. Correct the name.")
    if not callable(owner):
        raise UserError(f"{key}={target}: {parts[-1]} is not a class. Name one.")
    return owner


def _is_package(owner: object) -> bool:
    return inspect.ismodule(owner) and hasattr(owner, "__path__")
