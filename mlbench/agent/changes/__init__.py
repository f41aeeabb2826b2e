"""Making the changes that a point's keys ask for, inside a script that has no edits.

A row's label must be what ran. So each key is checked against what the first steps were seen to do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mlbench.agent.changes import frameworks, sites
from mlbench.agent.changes.arguments import Loaders, Optimizers
from mlbench.agent.changes.models import Models
from mlbench.agent.changes.precision import MixedPrecision
from mlbench.agent.changes.work import Work
from mlbench.agent.patching import Patcher
from mlbench.core import changes
from mlbench.core.command import STEP_KINDS, Orders
from mlbench.core.config import show
from mlbench.core.errors import Skip

_NO_LOADER = "the steps take no batch from a DataLoader"
# Why a key has no effect, where the first steps show nothing of its kind.
_NOTHING_TO_CHANGE = {
    changes.OPTIMIZER: "the script has no optimizer of torch.optim with that option",
    changes.WORKERS: _NO_LOADER,
    changes.PERSISTENT: "the steps take no batch from a DataLoader with workers",
    changes.PINNED: "it needs a DataLoader, and a CUDA device to copy to",
    changes.BATCH_SIZE: "the steps take no batch from a DataLoader that has a batch_size",
    changes.CHANNELS_LAST: "the model has no 2-D convolution",
    changes.CUDNN_BENCHMARK: "it needs a convolution on a CUDA device",
    changes.CHECKPOINTING: "no repeated blocks train in a ModuleList or Sequential",
    changes.COMPILE: "the compiler made no graph of any module that the script calls",
    changes.ANOMALY: "mlbench only turns it off, and for a script that has a backward pass",
}


class Changes:
    """The loop tells it of the script's calls."""

    def __init__(self, orders: Orders) -> None:
        device = orders.config["device"]["type"]
        # The run that finds the device cannot know how to change the script.
        self._asked = {} if device == "auto" else changes.asked_changes(orders.config)
        self.work = Work(device, dict(self._asked))
        self.models, self._optimizers = Models(self.work), Optimizers(self.work)
        self.loaders = Loaders(self.work, orders.loader)
        self.precision = MixedPrecision(self.work, self.models, orders.step not in STEP_KINDS[:2])
        self._detects_anomalies: bool | None = None

    def watch(self, patcher: Patcher) -> None:
        for part in (self.precision, self._optimizers, self.loaders):
            part.watch(patcher)
        frameworks.watch(self.work, patcher)
        if self._asked.get(changes.ANOMALY) is False:
            patcher.wrap(
                torch, "set_anomaly_enabled", lambda switch, on, *rest: switch(False, *rest)
            )
            for cls in (torch.autograd.set_detect_anomaly, torch.autograd.detect_anomaly):
                patcher.wrap(cls, "__init__", self._make_anomaly_switch)

    def end_first_steps(self) -> None:
        """What the script first uses after this stays as it is, and needs no edit."""
        self.precision.is_first_steps = False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if self.precision.is_first_steps:
            self.work.optimizers.add(optimizer)
            self.work.scopes += sites.scopes(leaves_loops=False) if self._asked else []

    def before_call(self, called: object) -> None:
        if self.precision.is_first_steps and isinstance(called, nn.Module):
            self.models.note_call(called)
        if self._asked:
            if self.precision.is_first_steps:
                self.precision.set_tf32()
            self.precision.before_call()

    def before_backward(self) -> None:
        self._detects_anomalies = self._detects_anomalies or torch.is_anomaly_enabled()
        self.precision.before_backward()

    def update(self, optimizer: Optimizer, step: Callable[[], Any], has_closure: bool) -> Any:
        self.precision.leave_block()
        return self.precision.update(optimizer, step, has_closure)

    def checked(self, training: DataLoader[Any] | None) -> dict[str, Any]:
        """What the first steps ran with. It raises `Skip` unless that is what was asked for."""
        ran = self.precision.ran_with() | self.models.ran_with()
        ran |= self._optimizers.ran_with() | self.loaders.ran_with(training)
        if self._detects_anomalies is not None:
            ran[changes.ANOMALY] = self._detects_anomalies
        if ran[changes.COMPILE] and changes.COMPILE in self.work.editor.changed:
            ran[changes.COMPILE] = self._asked[changes.COMPILE] or True
        for key, value in self._asked.items():
            if reason := self.work.obstacles.get(key) or _why_not(key, value, ran.get(key)):
                raise Skip(f"{key}={show(value)} cannot take effect: {reason}")
        return ran

    def _make_anomaly_switch(self, make: Any, switch: Any, /, *args: Any, **options: Any) -> None:
        make(switch, *args, **options)
        is_on = isinstance(switch, torch.autograd.detect_anomaly) or options.get(
            "mode", any(args[:1])
        )
        if is_on and changes.ANOMALY in self.work.left and not sites.is_called_by_torch():
            off = "torch.autograd.set_detect_anomaly(False)"
            site, name = sites.innermost_site(), type(switch).__name__
            self.work.editor.instead(changes.ANOMALY, site, [name], lambda owner: off)


def _why_not(key: str, asked: Any, ran: Any) -> str | None:
    if asked == ran or (asked is False and ran is None):
        return None
    if ran is None or ran is False or (key == changes.OPTIMIZER and ran != "fused"):
        return _NOTHING_TO_CHANGE[key]
    return f"the script or its framework sets that itself, and it ran with {show(ran)}"
