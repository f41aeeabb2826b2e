"""Declining to predict, and naming the line that is the cause."""

import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

from mlbench.core.errors import Unpredictable
from mlbench.worker.sides import is_installed

_PLUMBING = (
    Path(torch.__file__).parent,
    Path(__file__).parents[1],
    Path(__file__).parents[2] / "agent",
)
_PACKAGE = Path(__file__).parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def refuse(what: str, frames: traceback.StackSummary | None = None) -> NoReturn:
    """`what` continues a sentence whose subject is the line that is running."""
    raise Unpredictable(f"{_line(frames or traceback.extract_stack())} {what}")


def needs_values() -> NoReturn:
    refuse(
        "needs a tensor's real values, and an estimate has none. "
        "Take that out of the step, or measure the point."
    )


def running_line() -> str:
    return _line(traceback.extract_stack())


def caller() -> FrameType | None:
    """The innermost frame outside torch, mlbench and the standard library."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((one for one in frames if not _is_plumbing(Path(one.f_code.co_filename))), None)


def _line(frames: traceback.StackSummary) -> str:
    """The innermost line outside torch and, if that is a library's, the user's that led there."""
    callers = [frame for frame in frames if not _is_plumbing(Path(frame.filename))]
    if not callers:
        return "The workload"
    own = [frame for frame in callers if not _is_library(Path(frame.filename))]
    if own and own[-1] is not callers[-1]:
        return f"{_place(callers[-1])}, called from {_place(own[-1])},"
    return _place(callers[-1])


def _place(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}, line {frame.lineno} (in {frame.name})"


def _is_library(path: Path) -> bool:
    return is_installed(path) or path.is_relative_to(_PACKAGE)


def _is_plumbing(path: Path) -> bool:
    if any(map(path.is_relative_to, _PLUMBING)) or str(path).startswith(("<frozen", "<string")):
        return True
    return path.is_relative_to(_STANDARD_LIBRARY) and not is_installed(path)
