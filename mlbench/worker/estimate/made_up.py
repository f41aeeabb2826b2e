"""Letting a script log values that an estimate does not have, but not branch on them."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from mlbench.core.errors import Unpredictable
from mlbench.worker.estimate.hollow import HollowMode
from mlbench.worker.estimate.refusal import caller, refuse, running_line

# Their branches choose what to log or save, and not what the model computes.
_LOGGERS = (
    *("lightning.", "pytorch_lightning.", "lightning_utilities.", "torchmetrics.", "tqdm."),
    *("transformers.trainer", "accelerate.", "tensorboard", "wandb.", "rich.", "numpy."),
)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_DECISIONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "index", "trunc", "floor", "ceil")
_CHECKS = {"isnan": False, "isinf": False, "isfinite": True}  # as in a run that goes well
_BRANCHES = (
    "branches on a tensor's value or hands it to NumPy, and an estimate has none. Only log it, or "
    "measure the point."
)


class MadeUp(float):
    """What `.item()` gives. It can be printed, and all that is computed from it is made up too."""

    decide: Callable[[], None]  # raises, unless the running line may go by such a value

    def __format__(self, style: str) -> str:
        return format(1 if style.endswith("d") else 1.0, style)

    def __round__(self, digits: Any = None) -> Any:
        return self

    __hash__ = float.__hash__


def _computed(value: MadeUp, *others: Any) -> Any:
    return value if all(isinstance(one, int | float) for one in others) else NotImplemented


def _decided(name: str) -> Any:
    def method(value: MadeUp, *others: Any) -> Any:
        if not _is_formatting(sys._getframe(1)):
            MadeUp.decide()
        return getattr(1.0 if others else 1, name)(*others)

    return method


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "abs"):
    setattr(MadeUp, f"__{_name}__", _computed)
for _name in _DECISIONS:
    setattr(MadeUp, f"__{_name}__", _decided(f"__{_name}__"))


@contextmanager
def made_up_values(
    hollow: HollowMode, notes: set[str], is_between_epochs: Callable[[], bool]
) -> Iterator[None]:
    """Between epochs a branch decides whether to save or to stop, so either side will do."""

    def decide() -> None:
        if _is_logger(caller()):
            return
        if not is_between_epochs():
            refuse(_BRANCHES)
        notes.add(f"{running_line()} goes by a value that was made up")

    def as_float(tensor: Tensor) -> float:
        """Python makes a plain float of it, whose later use cannot be seen."""
        if (frame := caller()) and _has_branch(frame):
            decide()
        elif not _is_logger(frame):
            notes.add(f"the float at {running_line()} is made up, and taken to be only logged")
        return 1.0

    def as_array(tensor: Tensor, **options: Any) -> Any:
        if tensor.numel() > 1:
            decide()
        else:
            as_float(tensor)
        dtype = "float32" if tensor.is_floating_point() else "int64"
        return sys.modules["numpy"].ones(tuple(tensor.shape), dtype)

    def checked(check: Any, answer: bool, tensor: Tensor) -> Tensor:
        if hollow.entry_of(tensor).known:
            return check(tensor)
        if not _is_logger(caller()):
            notes.add(f"{running_line()} is taken to find only finite values")
        return torch.full_like(tensor, answer, dtype=torch.bool)

    MadeUp.decide = staticmethod(decide)
    stand_ins = {
        "item": lambda tensor: MadeUp(1),
        "tolist": lambda tensor: _nested(tensor.shape),
        "numpy": as_array,
        "__float__": as_float,
        "__int__": lambda tensor: int(MadeUp(1)),
        "__bool__": lambda tensor: not MadeUp(1),
        "__repr__": lambda tensor, **options: f"tensor(size={list(tensor.shape)})",
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(
                patch.object(Tensor, name, _or_else(getattr(Tensor, name), stand_in))
            )
        for name, answer in _CHECKS.items():
            check = partial(checked, getattr(torch, name), answer)
            stack.enter_context(patch.object(torch, name, check))
            stack.enter_context(
                patch.object(Tensor, name, lambda tensor, check=check: check(tensor))
            )
        yield


def _or_else(read: Any, stand_in: Any) -> Any:
    def method(tensor: Tensor, *args: Any, **options: Any) -> Any:
        try:
            return read(tensor, *args, **options)
        except Unpredictable:
            pass
        return stand_in(tensor, *args, **options)

    return method


def _nested(shape: tuple[int, ...]) -> Any:
    return [_nested(shape[1:]) for _ in range(shape[0])] if shape else MadeUp(1)


def _is_logger(frame: FrameType | None) -> bool:
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return f"{module}.".startswith(_LOGGERS)


def _is_formatting(frame: FrameType) -> bool:
    """As in "%d" % correct."""
    running = (one for one in dis.get_instructions(frame.f_code) if one.offset == frame.f_lasti)
    return any(one.opname == "BINARY_OP" and one.argrepr == "%" for one in running)


def _has_branch(frame: FrameType) -> bool:
    """Whether the rest of the running line compares what it has."""
    later = (one for one in dis.get_instructions(frame.f_code) if one.offset > frame.f_lasti)
    on_line = (one for one in later if one.positions and one.positions.lineno == frame.f_lineno)
    return any(one.opname == "COMPARE_OP" for one in on_line)
