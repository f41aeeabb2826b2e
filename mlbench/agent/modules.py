"""Seeing the calls of modules. The compiler traces through this file, unlike the agent's others."""

from typing import Any

from torch import nn
from torch.compiler import is_compiling


def watch_calls(loop: Any) -> Any:
    """Hand each call that is inside no other to `loop.forward`. Returns the new `__call__`."""
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or loop.is_in_call:
            return original(module, *args, **kwargs)
        return loop.forward(original, module, *args, **kwargs)

    nn.Module.__call__ = call  # type: ignore[method-assign]
    return call
