"""What to tell the user when a script ends before it has been measured."""

import argparse
import bdb
import os
import re
import sysconfig
import traceback
from pathlib import Path

import mlbench
from mlbench.core.errors import Skip, UserError
from mlbench.core.protocol import GROUP_VARIABLE
from mlbench.workloads.script.guard import StoppedWrite

_NOT_THE_USERS = (
    os.path.dirname(mlbench.__file__) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "site-packages",
    "<frozen",
)
_MAY_BE_MEMORY = re.compile(r"out of memory|alloc|buffer size", re.IGNORECASE)
_NEEDS_RANKS = re.compile(r"\b((LOCAL_)?RANK|WORLD_SIZE|MASTER_ADDR)\b")
_UPDATES_TO_START = 60  # for the probe, the warm-up and the count of FLOPs
_LEAD_INS_S = 0.12  # the untimed steps before a process's slices, however few steps are timed
_WHAT_AN_UPDATE_IS = (
    "A step ends at the step() of a torch.optim.Optimizer in the script's main thread. "
    "Check that these arguments make it train, without starting other processes to do so. "
    "For other work, write a class for workload=custom."
)


def never_updates(name: str, backwards: int) -> UserError:
    return UserError(
        f"{name} ran {backwards:,} backward passes without an optimizer update. "
        f"{_WHAT_AN_UPDATE_IS}"
    )


def ended_early(name: str, steps: int, step_s: float | None) -> UserError:
    if not steps:
        return UserError(f"{name} ended without an optimizer update. {_WHAT_AN_UPDATE_IS}")
    needed = f"at least {_UPDATES_TO_START}"
    untimed = _UPDATES_TO_START
    if step_s:
        untimed += round(_LEAD_INS_S / step_s)
        in_ten_seconds = float(f"{_UPDATES_TO_START + 10 / step_s:.2g}")
        needed = f"up to about {in_ten_seconds:,.0f} for every 10 s of measure.seconds"
    fix = "Give it far more epochs or steps: it is stopped as soon as it has been measured."
    if (spare := (steps - untimed) // 2) >= 5:
        fix += f" Or time fewer, with measure.steps={spare}."
    made = f"{steps:,} update{'s' * (steps > 1)}"
    return UserError(f"{name} ended after {made}, and measuring it takes {needed}. {fix}")


def is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code and not _in_argparse(error)


def is_for_the_worker(error: BaseException) -> bool:
    """Whether the worker gives it a status of its own, as it does a lack of memory."""
    if isinstance(error, RuntimeError):
        return bool(_MAY_BE_MEMORY.search(str(error)))
    return isinstance(error, MemoryError | Skip | UserError)


def explain(name: str, error: BaseException) -> UserError:
    where = _own_line(error)
    if isinstance(error, StoppedWrite):
        return UserError(str(error))
    if _waited_for_input(error):
        return UserError(
            f"{name} waits for input{where}, and nobody can answer while it is measured. "
            "Give the answer as an argument, or remove the prompt or breakpoint."
        )
    if _in_argparse(error):
        said = _argparse_message(error) or "it printed its help or its version"
        return UserError(f"{name} stopped at its arguments: {said}. Correct the command.")
    if isinstance(error, SystemExit):
        how = f"code {error.code}" if isinstance(error.code, int) else repr(str(error.code))
        what = f"exited with {how}"
    else:
        what = f"raised {type(error).__name__}: {str(error)[:400].rstrip('.')}"
    if _NEEDS_RANKS.search(str(error)) and GROUP_VARIABLE not in os.environ:
        return UserError(
            f"{name} {what}{where}. If it is written for torchrun, add device.count=1 or more."
        )
    return UserError(
        f"{name} {what}{where}. Check that the command runs by itself. "
        "What it printed is in the point's log.txt."
    )


def _waited_for_input(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    files = {Path(frame.filename).name for frame in frames}
    if isinstance(error, EOFError):  # which an empty pickle raises too
        return "reading a line" in str(error) or "getpass.py" in files
    return isinstance(error, bdb.BdbQuit) or "pdb.py" in files


def _in_argparse(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, SystemExit) and frames[-1].filename == argparse.__file__


def _argparse_message(error: BaseException) -> str:
    """What ArgumentParser.exit was given to print, which its SystemExit does not carry."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    message = frame.f_locals.get("message") or ""
    return message.split("error: ", 1)[-1].strip()


def _own_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(part in frame.filename for part in _NOT_THE_USERS):
            return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
    return ""
