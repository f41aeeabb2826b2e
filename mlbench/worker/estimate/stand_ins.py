"""Stand-ins for the parts of torch that reach a tensor's memory without an operator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.hollow import HollowMode
from mlbench.worker.estimate.refusal import needs_values, refuse

COMPILED = "A compiled step fuses its temporaries, so its memory can only be measured."

_READERS = (
    *("tolist", "numpy", "__dlpack__", "__reduce_ex__", "__repr__", "apply_", "share_memory_"),
    *("__float__", "__int__", "__index__", "__bool__"),  # torch.tensor calls them below any mode
)


@contextmanager
def stand_ins(hollow: HollowMode, modes: list[AbstractContextManager[Any]]) -> Iterator[None]:
    def guarded(read: Any) -> Any:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with private.without_function_modes():
                if not hollow.entry_of(tensor).known:
                    needs_values()
                with private.without_dispatch_modes():
                    return read(tensor, *args, **kwargs)

        return method

    start = threading.Thread.start

    def start_in_modes(thread: Any) -> None:
        thread.run = _within(modes, thread.run)  # a mode holds for one thread only
        start(thread)

    replacements = {f"torch.Tensor.{name}": guarded(getattr(Tensor, name)) for name in _READERS}
    replacements |= {
        "torch.Tensor.__deepcopy__": _deep_copy,
        "torch.compile": _compile,
        "torch.save": lambda *args, **kwargs: needs_values(),
        "threading.Thread.start": start_in_modes,
        private.TRUNCATED_NORMAL: _truncated_normal,
        private.LOADER_ITERATOR: _loader_iterator,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        yield


def _within(modes: list[AbstractContextManager[Any]], run: Callable[[], None]) -> Any:
    def run_within() -> None:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            run()

    return run_within


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _truncated_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's own draws again until it has seen that every value is in range."""
    with torch.no_grad():
        return tensor.normal_()


def _loader_iterator(loader: Any) -> Any:
    """In this process, since no hollow tensor can be sent from another."""
    loader.num_workers, loader.timeout, loader.pin_memory = 0, 0, False
    return private.single_process_iterator(loader)


def _compile(model: Any = None, *, disable: bool = False, **options: Any) -> Any:
    if model is None:
        return lambda function: _compile(function, disable=disable)
    if disable:
        return model
    if isinstance(model, nn.Module):
        refuse(f"compiles a module. {COMPILED}")

    @wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> None:  # libraries compile much that never runs
        refuse(f"calls a compiled function. {COMPILED}")

    return compiled
