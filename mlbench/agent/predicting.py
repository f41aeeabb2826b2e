"""Predicting a script's memory: its own loop runs on hollow tensors until that stops growing."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mlbench.agent.loop import Loop
from mlbench.agent.patching import Patcher
from mlbench.agent.samples import Pass
from mlbench.core.command import Orders
from mlbench.core.errors import Unpredictable
from mlbench.core.protocol import LEAST_GROWTH_BYTES, Epoch, Flops, Prediction
from mlbench.worker import ledger
from mlbench.worker.estimate.made_up import made_up_values
from mlbench.worker.estimate.prediction import simulated
from mlbench.worker.timing import Steps
from mlbench.worker.weights import count_weights

_LEVEL_STEPS = 10  # without a rise, or half as many as it rose for if that is more
_MOST_STEPS, _MOST_BUDGETS = 2000, 3  # after which memory that still grows is left growing
_MOST_EPOCHS = 5  # for a validation that only some epochs have
_NO_END = "it does not include a validation: no epoch of a DataLoader came to its end"


class _Growth:
    """Follows the bytes that are held after each step or batch."""

    def __init__(self) -> None:
        self.count = self._last_rise = self._most = 0

    def note(self, size: int) -> None:
        self.count += 1
        if size > self._most + LEAST_GROWTH_BYTES:
            self._last_rise = self.count
        self._most = max(self._most, size)

    @property
    def is_level(self) -> bool:
        return self.count - self._last_rise >= max(_LEVEL_STEPS, self._last_rise // 2)


class Predictor:
    """Made as the script imports torch, whose tensors are hollow from then on."""

    def __init__(self, loop: Loop, orders: Orders, patcher: Patcher) -> None:
        self._loop, self._orders = loop, orders
        self._device = torch.device(orders.config["device"]["type"], 0)
        self._notes: set[str] = set()
        self._heartbeat: Callable[[], None] = lambda: None
        self._validations: WeakKeyDictionary[Pass, _Growth] = WeakKeyDictionary()
        self._for_good = ExitStack()
        self._hollow = self._for_good.enter_context(simulated(self._device, self._notes))
        self._for_good.enter_context(
            made_up_values(self._hollow, self._notes, self._is_between_epochs)
        )
        patcher.wrap(torch, "save", lambda save, content, f, *args, **options: _save_nothing(f))
        patcher.on_import(
            "safetensors.torch",
            lambda found: patcher.wrap(found, "save_file", _save_no_tensors),
        )
        loop.on_batch = self._cut_validation

    def predict(self, heartbeat: Callable[[], None]) -> Steps[Prediction]:
        self._heartbeat, book, loop = heartbeat, self._hollow.ledger, self._loop
        gc.collect()
        startup_peak, operators = book.peak, self._hollow.device_operators
        growth = _Growth()
        with ledger.telling_updates_apart(book):
            ledger.label_gradients(book)
            book.restart_peak()
            began = time.monotonic()
            while self._goes_on(growth, time.monotonic() - began):
                yield
                self._hollow.close_sum()
                book.settle()
                growth.note(book.live + book.peak)  # either may be the one that grows
                heartbeat()
        loop.changes.checked(loop.loader)
        if self._hollow.device_operators == operators and self._device.type == "cuda":
            raise Unpredictable(
                "The script's steps do nothing on a GPU. For its CPU, add device=cpu."
            )
        ledger.label_lasting(book)
        flops = Flops(None, "those of a script are only measured")
        found = Prediction(
            book.peak, book.parts_at_peak(), startup_peak, count_weights().parameters, flops
        )
        found.is_growing = not (growth.is_level or self._orders.short_epoch)
        if loop.epochs:
            found.notes.append("it includes what follows an epoch, such as a validation")
        elif loop.trains:
            found.notes.append(_NO_END)
            if loop.loader is not None and not self._orders.short_epoch:
                found.short_epoch = Epoch(loop.samples.batches, loop.number_of(loop.loader))
        found.notes.append("it leaves out rare work, such as an evaluation on every 500th step")
        found.notes += sorted(self._notes)
        return found

    def _goes_on(self, growth: _Growth, seconds: float) -> bool:
        budget, epochs = self._orders.config["measure"]["seconds"], self._loop.epochs
        if not (short := self._orders.short_epoch):
            is_late = growth.count >= _MOST_STEPS or seconds > _MOST_BUDGETS * budget
            return not growth.is_level and not (is_late and growth.count > _LEVEL_STEPS)
        is_overdue = growth.count > (epochs + 2) * short["batches"]
        return not is_overdue and (not epochs or (epochs < _MOST_EPOCHS and seconds < budget / 4))

    def _is_between_epochs(self) -> bool:
        training = self._loop.samples.training
        return training is not None and not training.goes_on

    def _cut_validation(self, current: Pass) -> None:
        self._heartbeat()
        is_training = current is self._loop.samples.training or torch.is_grad_enabled()
        if self._loop.trains and not is_training:
            growth = self._validations.setdefault(current, _Growth())
            growth.note(self._hollow.ledger.live)
            if growth.is_level:
                raise StopIteration


def _save_nothing(file: Any) -> None:
    """A script may go on to rename the file."""
    if isinstance(file, str | os.PathLike):
        Path(file).touch()


def _save_no_tensors(save: Any, tensors: Any, filename: Any, *args: Any, **options: Any) -> None:
    save({}, filename, *args, **options)
