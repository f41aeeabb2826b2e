"""What a script's first steps compute and are fed, so that two runs of it can be compared."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mlbench.agent.patching import Patcher
from mlbench.workloads.batches import tensors_in

STEPS = 3  # enough to show a change to the update, before rounding has grown
_MOST_KEPT, _SAMPLED = 64, 256
_UNSCALED = "mlbench_unscaled"


class FirstStepsLog:
    """It keeps a script's losses. For one that does not train, it samples the model's outputs."""

    def __init__(self, is_on: bool, trains: bool) -> None:
        self.is_on, self._trains = is_on, trains
        self._outputs: list[Tensor] = []
        self._batches: list[Tensor] = []

    def watch(self, patcher: Patcher) -> None:
        patcher.wrap(torch.amp.GradScaler, "scale", self._scale)

    def note_batch(self, batch: Any) -> None:
        is_used = torch.is_grad_enabled() or not self._trains
        if self.is_on and is_used and len(self._batches) < _MOST_KEPT:
            samples = [_sample(tensor).cpu() for tensor in _plain_tensors(batch)]
            checksums = [one.nan_to_num(0, 0, 0).double().cumsum(0).sum() for one in samples]
            self._batches.append(torch.tensor(checksums).sum())

    def note_loss(self, loss: object) -> None:
        if self.is_on and type(loss) is Tensor and loss.numel() == 1:
            self._keep(getattr(loss, _UNSCALED, loss))

    def note_output(self, output: object) -> None:
        if self.is_on and not self._trains:
            for tensor in [one for one in _plain_tensors(output) if one.is_floating_point()][:1]:
                self._keep(tensor)

    def outputs(self) -> list[float | None]:
        """None for one that is not finite."""
        numbers = [number for tensor in self._outputs for number in tensor.tolist()]
        return [number if math.isfinite(number) else None for number in numbers]

    def batches(self) -> list[float]:
        return [checksum.item() for checksum in self._batches]

    def _keep(self, tensor: Tensor) -> None:
        if len(self._outputs) < _MOST_KEPT:
            self._outputs.append(_sample(tensor))

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if self.is_on and type(scaled) is Tensor and scaled is not outputs:
            setattr(scaled, _UNSCALED, outputs.detach())
        return scaled


def _plain_tensors(value: Any) -> list[Tensor]:
    found = [one for one in tensors_in(value) if type(one) in (Tensor, nn.Parameter)]
    dense = [one for one in found if one.layout == torch.strided and not one.is_nested]
    return [one for one in dense if not (one.is_complex() or one.is_quantized or one.is_meta)]


def _sample(tensor: Tensor) -> Tensor:
    """It copies no more than it keeps, since these steps' memory is watched."""
    tensor = tensor.detach()
    while tensor.numel() > _SAMPLED:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 2),)]
    return tensor.flatten().to(torch.float32, copy=True)
