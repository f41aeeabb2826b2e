"""Mixed precision for a script: autocast from a model's call to the backward pass, and TF32."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer

from mlbench.agent.changes import sites
from mlbench.agent.changes.models import Models
from mlbench.agent.changes.work import Work
from mlbench.agent.patching import Patcher
from mlbench.core.changes import PRECISION
from mlbench.worker import torch_private
from mlbench.worker.precision import DTYPES
from mlbench.worker.setup import tf32_in_use

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


class MixedPrecision:
    def __init__(self, work: Work, models: Models, trains: bool) -> None:
        self._work, self._models, self._trains = work, models, trains
        self._asked = work.left.get(PRECISION)
        self._autocasts: set[str] = set()  # those that were entered, by anyone
        self._block = ExitStack()
        self._opened_at: list[sites.Site] = []
        self._scaler: torch.amp.GradScaler | None = None
        self._is_updating = False
        self.is_first_steps = True

    def watch(self, patcher: Patcher) -> None:
        patcher.wrap(torch.autocast, "__enter__", self._note_autocast)
        if self._asked == "fp16":
            patcher.wrap(torch.autograd, "backward", self._backward)
            for name in _CLIPS:
                patcher.wrap(torch.nn.utils, name, self._clip)

    def set_tf32(self) -> None:
        if self._work.device != "cuda" or self._asked is None:
            return
        wanted, in_use = self._asked != "fp32", tf32_in_use()
        if in_use["matmul"] != wanted:
            level = "high" if wanted else "highest"
            torch.set_float32_matmul_precision(level)
            self._work.add_lines(PRECISION, [f'torch.set_float32_matmul_precision("{level}")'])
        if in_use["conv"] != wanted and self._models.uses_cudnn():
            torch.backends.cudnn.allow_tf32 = wanted
            self._work.add_lines(PRECISION, [f"torch.backends.cudnn.allow_tf32 = {wanted}"])

    def before_call(self) -> None:
        """In a script that trains, what runs without gradients stays as it is."""
        name, device = self._work.left.get(PRECISION), self._work.device
        if name not in ("bf16", "fp16") or torch.is_autocast_enabled(device):
            return
        if self._trains and not torch.is_grad_enabled():
            return
        self._block.enter_context(torch.autocast(device, DTYPES[name]))
        self._opened_at = sites.sites() if self.is_first_steps else []
        if self.is_first_steps:
            self._work.editor.changed.add(PRECISION)
            if name == "fp16" and self._trains and self._scaler is None:
                self._scaler = torch.amp.GradScaler(device)

    def after_call(self) -> None:
        if not self._trains:
            self._block.close()
            self._edit(next(iter(self._opened_at), None), None)

    def before_backward(self) -> None:
        self._block.close()
        if self._opened_at:
            opened = {site.frame: site for site in self._opened_at}
            shared = next((site for site in sites.sites() if site.frame in opened), None)
            self._edit(opened[shared.frame] if shared else None, shared)

    def leave_block(self) -> None:
        """For a call that no backward pass followed."""
        self._block.close()
        self._opened_at = []

    def update(self, optimizer: Optimizer, step: Callable[[], Any], has_closure: bool) -> Any:
        if has_closure and self._work.left.get(PRECISION) == "fp16":
            self._work.obstacles[PRECISION] = "a loss scaler cannot serve an optimizer's closure"
        if self._scaler is None or self._is_updating or has_closure:
            return step()
        if self.is_first_steps:
            new = "scaler.step({})\nscaler.update()".format
            self._work.editor.instead(PRECISION, sites.innermost_site(), ["step"], new)
        self._is_updating = True
        try:
            result = self._scaler.step(optimizer)
        finally:
            self._is_updating = False
        self._scaler.update()
        return result

    def ran_with(self) -> dict[str, Any]:
        if self._scaler and not self._work.optimizers:
            self._work.obstacles[PRECISION] = "a loss scaler needs an optimizer of torch.optim"
        dtypes = {weight.dtype for model in self._models.seen for weight in model.parameters()}
        if dtypes and torch.float32 not in dtypes:
            names = (_NAMES.get(dtype, str(dtype).removeprefix("torch.")) for dtype in dtypes)
            return {PRECISION: f"{min(names)}_weights"}
        has_tf32 = self._work.device == "cuda" and tf32_in_use()["matmul"]
        return {
            PRECISION: " and ".join(sorted(self._autocasts)) or ("tf32" if has_tf32 else "fp32")
        }

    def _edit(self, first: sites.Site | None, after: sites.Site | None) -> None:
        if self._opened_at:
            header = f'with torch.autocast("{self._work.device}", {DTYPES[str(self._asked)]}):'
            self._work.editor.around(PRECISION, first, after, header)
            self._opened_at = []

    def _note_autocast(self, enter: Any, autocast: Any) -> Any:
        result = enter(autocast)
        if not is_compiling() and self.is_first_steps and autocast.device == self._work.device:
            is_counted = torch.is_grad_enabled() or not self._trains
            if is_counted and torch.is_autocast_enabled(autocast.device):
                self._autocasts.add(_NAMES[torch.get_autocast_dtype(autocast.device)])
        return result

    def _backward(self, backward: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_inner = (
            torch_private.in_backward()
        )  # as for a checkpoint, whose gradients are scaled already
        if self._scaler is None or is_inner:
            return backward(loss, *args, **kwargs)
        if self.is_first_steps:
            editor, site = self._work.editor, sites.innermost_site()
            editor.at_top_level(
                PRECISION, site, [f'scaler = torch.amp.GradScaler("{self._work.device}")']
            )
            editor.instead(PRECISION, site, ["backward"], "scaler.scale({}).backward()".format)
        return backward(self._scaler.scale(loss), *args, **kwargs)

    def _clip(self, clip: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clipped = set(map(id, parameters))
        for optimizer in self._work.optimizers if self._scaler else ():
            owned = (id(one) for group in optimizer.param_groups for one in group["params"])
            if not clipped.isdisjoint(owned):
                self._unscale(optimizer)
        return clip(parameters, *args, **kwargs)

    def _unscale(self, optimizer: Optimizer) -> None:
        assert self._scaler is not None
        with suppress(RuntimeError):  # an earlier clip of this step has done it
            self._scaler.unscale_(optimizer)
            for site, names, _ in (
                sites.scopes(leaves_loops=False)[:1] if self.is_first_steps else ()
            ):
                line = f"scaler.unscale_({names.get(id(optimizer), 'optimizer')})"
                self._work.editor.before(PRECISION, site, [line])
