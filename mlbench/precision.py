"""The `precision` that a workload's constructor receives."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Precision:
    """Weights, autocast and loss scaling for one point. `weights=None` leaves them as stored."""

    def __init__(
        self,
        device: torch.device,
        weights: str | None = "fp32",
        autocast: str | None = None,
        tf32: bool = False,  # part of the config, which the worker applies to the whole process
    ) -> None:
        self._device = device
        self._weights = DTYPES[weights] if weights else None
        self._autocast = DTYPES[autocast] if autocast else None
        self._used: set[str] = set()

    def autocast(self) -> AbstractContextManager[object]:
        """The context for the forward pass and the loss, and for nothing else."""
        self._used.add("autocast")
        if self._autocast is None:
            return nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    def cast(self, module: ModuleT) -> ModuleT:
        """Convert the module's state in place, and return the module.

        Buffers outside the state dict (RoPE frequencies, statistics) are not weights: they stay.
        """
        self._used.add("cast")
        if self._weights is not None:
            for tensor in module.state_dict(keep_vars=True).values():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.data = tensor.data.to(self._weights)
        return module

    def scaler(self) -> torch.amp.GradScaler:
        """A loss scaler for this device, which does nothing unless the precision is `fp16`."""
        self._used.add("scaler")
        return torch.amp.GradScaler(self._device.type, enabled=self._scales_loss)

    @property
    def _scales_loss(self) -> bool:
        return self._autocast is torch.float16 and self._weights is torch.float32

    @property
    def _trainable(self) -> bool:
        """False for fp16 weights, in which an optimizer's epsilon and small updates vanish."""
        return self._weights is not torch.float16
