"""Following a script's loop through the calls that it makes to torch."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from itertools import count
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from mlbench.agent import COMPILER, first_steps, lines, modules
from mlbench.agent.changes import Changes
from mlbench.agent.patching import Patcher
from mlbench.agent.samples import Pass, SampleCount, size_of_index
from mlbench.agent.steps import LONGEST, Cycle, Finder
from mlbench.core import phases
from mlbench.core.command import STEP_KINDS, Orders
from mlbench.core.protocol import Epoch
from mlbench.worker import torch_private
from mlbench.worker.torch_private import DataLoaderIterator
from mlbench.workloads.batches import tensors_in

_OTHER, _FORWARD = "other", ("forward", 1)
_NEVER_COMPILED: tuple[str, ...] = ("loop", "samples", "steps", "serving", "clock", "patching")
_NEVER_COMPILED += ("changes", "first_steps")


class Loop:
    """Names the phases of the script's loop, and calls `at_step` between each two steps.

    Where a loader feeds the loop, a step ends as the first batch after an update is asked for.
    Otherwise it ends with the update that completes a cycle. In a script that makes no updates,
    its backward passes, batches or calls of modules take their place.
    """

    def __init__(self, orders: Orders, finder: Finder, at_step: Callable[[], None]) -> None:
        self.kind, self.cycle, self.samples = orders.step, Cycle(), SampleCount()
        self.changes, self.trains = Changes(orders), orders.step not in STEP_KINDS[:2]
        is_compared = not (orders.watching or orders.predicts)
        self.first_steps = first_steps.FirstStepsLog(is_compared, self.trains)
        short_epoch = Epoch(**orders.short_epoch) if orders.short_epoch else None
        self.steps = 0
        self.has_started = False  # the steps so far were the script's start, and are not measured
        self.calls: Counter[str] = Counter()  # of each kind
        self.skipped = 0  # updates, by a loss scaler
        self.is_fed: bool | None = None  # by a loader. None until that is known
        self.is_in_call = False
        self.updates: Counter[Hashable] = Counter()  # by optimizer
        self.input_rows = 0  # of the first call of a module before each backward pass
        self.epochs = 0  # that have ended
        self.on_epoch: Callable[[], None] = lambda: None
        self.on_batch: Callable[[Pass], None] = lambda of: None  # it may raise StopIteration
        self._awaits_input, self._short_epoch, self._loaders = True, short_epoch, count()
        self._finder, self._at_step = finder, at_step
        self._thread: int | None = get_ident()
        self._is_due = self._awaits_batch = False
        self._updating = self._in_backward = self._loading = False
        self._compiled_calls = 0  # that have yet to return
        self._last_pass: Pass | None = None
        self._timer: phases.Listener | None = None
        self._open = [(_OTHER, 1)]
        self._timed: list[AbstractContextManager[object]] = []

    def watch(self, patcher: Patcher) -> None:
        """Wrap torch's functions for the rest of this process's life."""
        self.changes.watch(patcher)
        self.first_steps.watch(patcher)
        patcher.wrap(Optimizer, "__init__", self._make_optimizer)
        patcher.wrap(Optimizer, "__setstate__", self._make_optimizer)  # as it is unpickled
        patcher.wrap(torch.amp.GradScaler, "step", self._scaled_update)
        patcher.wrap(torch.autograd, "backward", self._backward)
        patcher.wrap(torch.autograd, "grad", self._backward)
        patcher.wrap(DataLoader, "__iter__", self._start_pass)
        patcher.wrap(DataLoader, "__len__", self._length)
        patcher.wrap(DataLoaderIterator, "__next__", self._next_batch)
        patcher.wrap(DataLoaderIterator, torch_private.NEXT_INDEX, _note_index)
        patcher.wrap(DataLoaderIterator, torch_private.RESET_PASS, _forget_indices)
        patcher.wrap(torch, "compile", self._compile)
        self._wrap_step = partial(patcher.wrap, name="step", wrapper=self._update)
        call = modules.watch_calls(self)
        lines.on_reaching(self._reach_line)

        def hide_from_compiler(_: object) -> None:
            for name in _NEVER_COMPILED:
                torch_private.never_compile(f"mlbench.agent.{name}")
            torch_private.never_compile("mlbench.worker")
            torch_private.compile_only_inline(call)

        patcher.on_import(COMPILER, hide_from_compiler)

    def after_fork(self) -> None:
        """A fork of a script that has begun is its helper. One from before may be a rank."""
        self._thread = None if self.calls or self._loading else get_ident()
        self.is_in_call = self._thread is None

    def _is_script(self) -> bool:
        """False in the script's other threads and helpers, and in code that is being compiled."""
        return get_ident() == self._thread and not is_compiling()

    def forward(self, call: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._loading or self._in_backward or not self._is_script():
            self.changes.models.recomputes |= self._in_backward
            return call(module, *args, **kwargs)
        self._end_step_if_due()
        self.changes.before_call(module)
        if self._awaits_input and torch.is_grad_enabled():
            self._awaits_input = False
            shapes = (tensor.shape for tensor in tensors_in((args, kwargs)) if not tensor.is_nested)
            self.input_rows += next((shape[0] for shape in shapes if shape), 0)
        self.is_in_call = True
        self._open.append(_FORWARD)
        self._start_timing(*_FORWARD)
        try:
            result = call(module, *args, **kwargs)
        finally:
            self._stop_timing()
            self.is_in_call = False
            self.changes.precision.after_call()
        self.first_steps.note_output(result)
        # A loss or an activation is a module too, and may be made anew for each call.
        is_counted = self.kind in (None, "forward")
        if is_counted and (not isinstance(module, nn.Module) or _has_tensors(module)):
            self._note("forward", id(module))
        self._end_step_if_due()
        return result

    def _compile(self, compile: Any, *args: Any, **kwargs: Any) -> Any:
        """A step ends only after a compiled call, which puts back the dispatcher's old state."""
        compiled = compile(*args, **kwargs)
        if not args or not isinstance(compiled, FunctionType):
            return compiled

        def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._compiled_calls += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._compiled_calls -= 1

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.is_in_call:
                return run(compiled, *args, **kwargs)
            return self.forward(run, compiled, *args, **kwargs)

        return call

    def _make_optimizer(
        self, make: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        make(optimizer, *args, **kwargs)
        self._finder.has_optimizer = True
        self.changes.note_optimizer(optimizer)
        if self.kind in (None, "update") and _actor(optimizer) not in self.cycle.members:
            self.cycle.expected.add(_actor(optimizer))
        # Not a hook of torch's: those run inside a profiler's block, which a pause must not split.
        if not hasattr(type(optimizer).step, "watched_by_mlbench"):
            self._wrap_step(type(optimizer))
            vars(type(optimizer).step)["watched_by_mlbench"] = True

    def _update(self, step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        has_closure = any(map(callable, (*args[:1], kwargs.get("closure"))))
        if args and callable(args[0]):
            args = (partial(self._outside_optimizer, args[0]), *args[1:])
        if callable(kwargs.get("closure")):
            kwargs["closure"] = partial(self._outside_optimizer, kwargs["closure"])

        def update() -> Any:
            self._has_updated = True
            return self._take_turn(optimizer, partial(step, optimizer, *args, **kwargs))

        is_changed = self._is_script() and not self._updating
        return self.changes.update(optimizer, update, has_closure) if is_changed else update()

    def _scaled_update(
        self, step: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """A skipped update ends a step too, or that step would hold two batches."""

        def update_or_skip() -> Any:
            self._has_updated = False
            result = step(scaler, optimizer, *args, **kwargs)
            self.skipped += not self._has_updated
            return result

        return self._take_turn(optimizer, update_or_skip)

    def _take_turn(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        # An optimizer may run in a gradient's hook, which a GPU calls on a thread of its own.
        is_ours = self._is_script() or (self._in_backward and not is_compiling())
        if self._updating or not is_ours:  # a wrapper or a scaler calls the optimizer that it holds
            return update()
        self._updating = True
        try:
            result = self._in_phase("optimizer", update)
        finally:
            self._updating = False
        actor = _actor(optimizer)
        self.updates[actor] += 1
        self._note("update", actor)
        self._end_step_if_due()
        return result

    def _outside_optimizer(self, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._in_phase(_OTHER, closure, *args, **kwargs)

    def _backward(self, backward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._loading or not self._is_script():
            return backward(*args, **kwargs)
        self._end_step_if_due()
        self.changes.before_backward()
        self._awaits_input = True
        if self.samples.note_backward():
            self.epochs += 1
            self.on_epoch()
        self.first_steps.note_loss(args[0] if args else None)
        self._in_backward = True
        try:
            result = self._in_phase("backward", backward, *args, **kwargs)
        finally:
            self._in_backward = False
        self._note("backward", "backward")
        self._end_step_if_due()
        return result

    @property
    def loader(self) -> DataLoader[Any] | None:
        """The one that feeds the steps."""
        feeding = self.samples.training if self.samples.trains else self._last_pass
        return feeding.loader if feeding else None

    def _start_pass(self, start: Any, loader: DataLoader[Any]) -> Any:
        if self._loading or not self._is_script():
            return start(loader)
        self.number_of(loader)
        self._before_batch(None)
        iterator = self._wait_for(start, loader)
        if isinstance(iterator, DataLoaderIterator):
            vars(iterator)["mlbench_pass"] = Pass(iterator, loader, _indices(iterator))
        return iterator

    def number_of(self, loader: DataLoader[Any]) -> int:
        """The same in every run of the script, so that a later run can shorten this loader."""
        if "mlbench_number" not in vars(loader):
            vars(loader)["mlbench_number"] = next(self._loaders)
        return vars(loader)["mlbench_number"]

    def _most_batches(self, loader: DataLoader[Any]) -> int:
        number, short = self.number_of(loader), self._short_epoch
        return short.batches if short and short.loader == number else sys.maxsize

    def _length(self, length: Any, loader: DataLoader[Any]) -> int:
        """A framework validates after the batch that the length says is the last."""
        return min(length(loader), self._most_batches(loader))

    def _next_batch(self, fetch: Any, iterator: Any) -> Any:
        current: Pass | None = vars(iterator).get("mlbench_pass")
        if current is None or self._loading or not self._is_script():
            return fetch(iterator)
        self._before_batch(current)
        try:
            self.on_batch(current)
            if self.kind is None and self._finder.cuts(current.batches):
                raise StopIteration
            if self._short_epoch and current.batches >= self._most_batches(current.loader):
                raise StopIteration
            batch = self._wait_for(fetch, iterator)
        except StopIteration:
            current.is_exhausted = True
            raise
        current.batches += 1
        self._last_pass = current
        self.samples.note_batch(current, batch, torch.is_grad_enabled())
        self.first_steps.note_batch(batch)
        self._note("batch", "batch")
        return batch

    def _before_batch(self, current: Pass | None) -> None:
        self.changes.precision.leave_block()
        if self._awaits_batch and (self.is_fed or current is self._last_pass):
            self.is_fed = self._is_due = True
            self._awaits_batch = False
        self._end_step_if_due()

    def _wait_for(self, load: Any, source: Any) -> Any:
        self._loading = True  # a dataset may call modules, or read from a DataLoader of its own
        try:
            return self._in_phase("data", load, source)
        finally:
            self._loading = False

    def _reach_line(self) -> None:
        if self._is_script() and get_worker_info() is None:
            self._is_due = self.cycle.is_settled = True
            self._end_step_if_due()

    def _note(self, kind: str, actor: Hashable) -> None:
        if not self.has_started and get_worker_info() is not None:
            self._thread = None  # a loader's worker that was started afresh
            return
        self.calls[kind] += 1
        if self.kind is None and self._finder.note(kind):
            self.kind = kind
        if kind != self.kind:
            return
        completes_cycle = self.cycle.ends_with(actor)
        has_loader = kind != "forward" and self._last_pass is not None and self._last_pass.goes_on
        if self.is_fed is None and (not has_loader or self.calls[kind] > LONGEST):
            self.is_fed = False
        self._awaits_batch = has_loader and self.is_fed is not False
        self._is_due |= completes_cycle and not self._awaits_batch

    def _end_step_if_due(self) -> None:
        """Where that is unsafe, a later call ends it."""
        if not self._is_due or self._updating or self._in_backward or self._compiled_calls:
            return
        # Leaving inference mode puts back the dispatcher's old state, without the FLOP counter.
        if self.kind in STEP_KINDS[2:] and torch.is_inference_mode_enabled():
            return
        self._is_due = False
        self.steps += 1
        if self.steps == first_steps.STEPS:
            self.first_steps.is_on = False
            self.changes.end_first_steps()
        self.samples.end_step()
        self.has_started = self.has_started or bool(self.is_fed) or self.cycle.is_settled
        if self.has_started:
            self.hand_over()

    def hand_over(self) -> None:
        """Phases that are open go on in the next step."""
        while self._timed:
            self._timed.pop().__exit__(None, None, None)
        if self.is_in_call:  # a module that holds the whole loop is no forward pass
            self.is_in_call = False
            self._open = [(_OTHER, 1) if one == _FORWARD else one for one in self._open]
        phases.listener = self._timer
        self._at_step()
        self._timer, phases.listener = phases.listener, self._own_phase
        for name, every in self._open:
            self._start_timing(name, every)

    def _in_phase(self, name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """No step ends inside one of these."""
        if self._timer is None:
            return call(*args, **kwargs)
        with self._timer(name, 1):
            return call(*args, **kwargs)

    def _own_phase(self, name: str, every: int) -> AbstractContextManager[object]:
        """For a script that calls `mlbench.phase`."""
        return self._phase(name, every) if self._is_script() else nullcontext()

    @contextmanager
    def _phase(self, name: str, every: int) -> Iterator[None]:
        self._open.append((name, every))
        self._start_timing(name, every)
        try:
            yield
        finally:
            self._stop_timing()

    def _start_timing(self, name: str, every: int) -> None:
        if self._timer is not None:
            self._timed.append(self._timer(name, every))
            self._timed[-1].__enter__()

    def _stop_timing(self) -> None:
        self._open.pop()
        if self._timed:
            self._timed.pop().__exit__(None, None, None)


def _actor(optimizer: Optimizer) -> int:
    """Its first parameter, so that one made anew for each epoch is still the same actor."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            return id(parameter)
    return id(optimizer)


def _has_tensors(module: nn.Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())


def _indices(iterator: Any) -> deque[int | None]:
    if "mlbench_indices" not in vars(iterator):
        iterator.mlbench_indices = deque()
    return iterator.mlbench_indices


def _note_index(draw: Any, iterator: Any) -> Any:
    index = draw(iterator)
    _indices(iterator).append(size_of_index(index))
    return index


def _forget_indices(reset: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
    _indices(iterator).clear()
    return reset(iterator, *args, **kwargs)
