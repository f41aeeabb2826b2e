"""Following a training loop through the calls that it makes to torch."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mlbench.worker.torch_private import DataLoaderIterator, never_compile
from mlbench.workloads.script.cycle import Cycle
from mlbench.workloads.script.samples import SampleCount
from mlbench.workloads.script.turns import OTHER, Turns

MOST_BACKWARDS = 5000  # in one step, which is more than any accumulation
_LOSSES_KEPT = 64


class Loop:
    """Names the phases of the script's loop, and pauses it at the end of each step."""

    def __init__(self, turns: Turns) -> None:
        self.cycle, self.samples = Cycle(), SampleCount()
        self.steps = 0
        self.updates = 0  # that reached an optimizer
        self.skipped = 0  # by a loss scaler
        self.backwards = 0  # in this step
        self.devices: set[torch.device] = set()  # of the parameters that were updated
        self.first_losses: list[Tensor] = []
        self._turns = turns
        self._updating = self._in_backward = self._loading = False
        self._compiled_calls = 0  # that have yet to return

    def watch(self) -> None:
        """Wrap torch's functions for the rest of this process's life."""
        _wrap(Optimizer, "__init__", self._make_optimizer)
        _wrap(torch.amp.GradScaler, "step", self._scaled_update)
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.autograd, "grad", self._backward)
        _wrap(DataLoader, "__iter__", self._start_pass)
        _wrap(DataLoaderIterator, "__next__", self._next_batch)
        _wrap(torch, "compile", self._compile)
        never_compile("mlbench.workloads.script")
        never_compile("mlbench.worker")

    def _compile(self, compile: Any, *args: Any, **kwargs: Any) -> Any:
        """A step ends only after a compiled call, which puts back the dispatcher's old state."""
        compiled = compile(*args, **kwargs)
        if not args or not isinstance(compiled, FunctionType):  # a module makes no update
            return compiled

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._turns.in_script():
                return compiled(*args, **kwargs)
            self._compiled_calls += 1
            try:
                result = compiled(*args, **kwargs)
            finally:
                self._compiled_calls -= 1
            self._pause_if_due()
            return result

        return call

    def _make_optimizer(self, init: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self.cycle.unused.add(optimizer)
        # Not a hook of torch's: those run inside a profiler's block, which a pause must not split.
        if not hasattr(type(optimizer).step, "watched_by_mlbench"):
            _wrap(type(optimizer), "step", self._update)

    def _update(self, step: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self.updates += 1
        if optimizer in self.cycle.unused:
            self.cycle.unused.remove(optimizer)
            self.devices |= {p.device for group in optimizer.param_groups for p in group["params"]}
        if args and callable(args[0]):
            args = (self._outside_optimizer(args[0]), *args[1:])
        if callable(kwargs.get("closure")):
            kwargs["closure"] = self._outside_optimizer(kwargs["closure"])
        return self._take_turn(optimizer, partial(step, optimizer, *args, **kwargs))

    def _scaled_update(
        self, step: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """A skipped update ends a step too, or that step would hold two batches."""

        def update_or_skip() -> Any:
            before = self.updates
            result = step(scaler, optimizer, *args, **kwargs)
            self.skipped += self.updates == before
            return result

        return self._take_turn(optimizer, update_or_skip)

    def _take_turn(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        if self._updating:  # a wrapper or a scaler has called the optimizer that it holds
            return update()
        self._updating = True
        try:
            with self._turns.phase("optimizer"):
                result = update()
        finally:
            self._updating = False
        self.cycle.note_update(optimizer)
        self._pause_if_due()
        return result

    def _outside_optimizer(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._turns.phase(OTHER):
                return closure(*args, **kwargs)

        return run

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._loading or not self._turns.in_script():
            return backward(*args, **kwargs)
        self._pause_if_due()
        self.backwards += 1
        self.samples.note_backward()
        if args and len(self.first_losses) < _LOSSES_KEPT:
            self._keep_loss(args[0])
        self._in_backward = True
        try:
            with self._turns.phase("backward"):
                result = backward(*args, **kwargs)
        finally:
            self._in_backward = False
        self._pause_if_due()  # an optimizer may have run in a gradient's hook
        if self.backwards > MOST_BACKWARDS and self._turns.can_pause():
            self._turns.pause()
        return result

    def _keep_loss(self, loss: object) -> None:
        if type(loss) is Tensor and loss.numel() == 1:
            self.first_losses.append(loss.detach().clone())

    def _start_pass(self, start: Any, loader: DataLoader[Any]) -> Any:
        if self._loading or not self._turns.in_script():
            return start(loader)
        iterator = self._wait_for(partial(start, loader))
        self.samples.note_pass(iterator, loader)
        return iterator

    def _next_batch(self, fetch: Any, iterator: Any) -> Any:
        if self._loading or not self._turns.in_script():
            return fetch(iterator)
        try:
            batch = self._wait_for(partial(fetch, iterator))
        except StopIteration:
            self.samples.note_end(iterator)
            raise
        self.samples.note_batch(iterator, batch)
        return batch

    def _wait_for(self, load: Callable[[], Any]) -> Any:
        self._pause_if_due()
        self._loading = True  # a dataset may read from a DataLoader of its own
        try:
            with self._turns.phase("data"):
                return load()
        finally:
            self._loading = False

    def _pause_if_due(self) -> None:
        """End the step if its updates are done. Where that is unsafe, a later call ends it."""
        if self._updating or self._in_backward or self._compiled_calls:
            return
        if self.cycle.is_complete() and self._turns.can_pause():
            self.cycle.begin_next()
            self.samples.end_step()
            self.steps, self.backwards = self.steps + 1, 0
            self._turns.pause()


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls of a function to `around`, which gets the function and then the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(watched)["watched_by_mlbench"] = True
    setattr(owner, name, watched)
