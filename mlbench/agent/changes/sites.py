"""Where in the user's files something was called, and what their variables are named there."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from mlbench.worker.imports import is_inside_mlbench, is_users


class Site(NamedTuple):
    file: str
    line: int
    span: tuple[int | None, ...]  # of the call: its first and last line, and their columns
    is_direct: bool  # no library stands between it and the function that asks
    has_torch: bool  # as a name in its file
    frame: tuple[int, str]  # the same for two sites in one run of a function


class Scope(NamedTuple):
    """A place for a new line, and the expression there for each module or optimizer, by its id."""

    site: Site
    names: dict[int, str]
    leaves_loops: bool  # the line goes before the loops that hold the site


def sites() -> list[Site]:
    """Those on the stack, the innermost first."""
    return [site for site, _ in _users_frames()]


def innermost_site() -> Site | None:
    return next((site for site, _ in _users_frames()), None)


def is_called_by_torch() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(one for one in frames if not is_inside_mlbench(one.f_code.co_filename))
    return str(caller.f_globals.get("__name__")).startswith("torch.")


def scopes(leaves_loops: bool) -> list[Scope]:
    return [Scope(site, _names_in(frame), leaves_loops) for site, frame in _users_frames()]


def _users_frames() -> Iterator[tuple[Site, FrameType]]:
    frame: FrameType | None = sys._getframe()
    is_direct = True
    while frame:
        code = frame.f_code
        if os.path.isfile(code.co_filename) and is_users(code.co_filename):
            span = next(islice(code.co_positions(), frame.f_lasti // 2, None))
            has_torch, identity = "torch" in frame.f_globals, (id(frame), code.co_qualname)
            yield (
                Site(code.co_filename, frame.f_lineno, span, is_direct, has_torch, identity),
                frame,
            )
        is_direct = is_direct and is_inside_mlbench(code.co_filename)
        frame = frame.f_back


def _names_in(frame: FrameType) -> dict[int, str]:
    own = frame.f_locals
    variables = {**frame.f_globals, **own}
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict:
        own.clear()  # before Python 3.13 it is a copy, which would keep the tensors alive
    attributes = getattr(variables.get("self"), "__dict__", {})
    variables |= {f"self.{name}": value for name, value in attributes.items()}
    found = []
    for name, value in variables.items():
        if issubclass(type(value), Optimizer):
            found.append((name, value))
        elif issubclass(type(value), nn.Module):
            found += value.named_modules(prefix=name)
    shortest_last = sorted(found, key=lambda pair: -pair[0].count("."))
    return {id(value): as_expression(path) for path, value in shortest_last}


def as_expression(path: str) -> str:
    """From a module's dotted name, in which a list's members are numbers."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", path)
