"""What both watches share: knowing where the step is, in its backward pass too."""

import pkgutil
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FrameType
from typing import Any
from unittest.mock import patch

from torch.overrides import TorchFunctionMode

from mlbench.core.protocol import Lines
from mlbench.worker import torch_private
from mlbench.worker.devices import Device
from mlbench.worker.lines.places import Place, Places

BACKWARD = "its backward pass"
_MOST_REMEMBERED = 200_000  # calls that made autograd nodes
_TAGGED = "mlbench"


class Watch(TorchFunctionMode, ABC):
    """A node of the backward pass is charged to the forward line that made it.

    The line that asked for the pass stands above that one, as its caller.
    """

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.places = places
        self.is_watching = self.is_mode_on = False
        # The nodes below each number, and from the one before it, were made at that place.
        self._numbers, self._makers = [0], [Place((), "")]
        self._node: Place | None = None  # whose node is running
        self._backward = Place((), "")  # where that pass was asked for
        _wrap(torch_private.RUN_BACKWARD, self._run_backward)
        _wrap(torch_private.LOADER_WORKER_LOOP, self._run_loader)

    @abstractmethod
    def begin(self, device: Device) -> None:
        """Before each slice."""

    @abstractmethod
    def end(self, steps: int) -> Lines: ...

    @abstractmethod
    def become_loader(self) -> None:
        """In a loader's worker."""

    def before_node(self) -> None:
        """The node that was running has ended, or the pass begins."""
        return

    def turn_mode_on(self) -> None:
        if not self.is_mode_on:
            self.is_mode_on = True
            self.__enter__()

    def where(self, frame: FrameType | None) -> Place:
        place = self.places.of(frame)
        # A hook or a checkpoint runs lines of its own. On a GPU the pass has a thread to itself.
        if self._node and (place.stack == self._backward.stack or not place.is_users):
            return self._node._replace(stack=self._backward.stack + self._node.stack)
        return place

    def note_new_nodes(self, frame: FrameType | None) -> None:
        number = torch_private.next_node_number()
        if number > self._numbers[-1] and self._node is None:
            self._makers.append(self.places.of(frame)._replace(inside=BACKWARD))
            self._numbers.append(number)
            if len(self._numbers) > _MOST_REMEMBERED:
                del self._numbers[: _MOST_REMEMBERED // 2], self._makers[: _MOST_REMEMBERED // 2]

    def _run_backward(self, run: Any, outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_watching or self._node:  # a checkpoint runs a pass within the pass
            return run(outputs, *args, **kwargs)
        self._backward = self.places.of(sys._getframe())
        self.tag_nodes([getattr(output, "grad_fn", None) for output in outputs])
        self._enter_node(self._backward)
        try:
            return run(outputs, *args, **kwargs)
        finally:
            self._enter_node(None)

    def tag_nodes(self, waiting: list[Any]) -> None:
        while waiting:
            node = waiting.pop()
            if node is None:
                continue
            at = bisect_right(self._numbers, torch_private.node_number(node))
            if at == len(self._numbers) and not node.next_functions:
                continue  # it accumulates a gradient, which counts with the node before it
            if _TAGGED not in node.metadata:
                node.metadata[_TAGGED] = True
                maker = self._makers[at] if 0 < at < len(self._makers) else self._backward
                node.register_prehook(partial(self._enter_node, maker))
                waiting += [child for child, _ in node.next_functions]

    def _enter_node(self, maker: Place | None, gradients: object = None) -> None:
        if self.is_watching:
            self.before_node()
        self._node = maker if self.is_watching else None

    def _run_loader(self, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.places.outermost = sys._getframe().f_code
        self.become_loader()
        return loop(*args, **kwargs)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = pkgutil.resolve_name(name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    patch(name, replacement).start()
