"""A batch is a tensor, or tuples, lists and dicts of them, with samples on the first axis."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlbench.errors import UserError


def map_tensors(change: Callable[[Tensor], Any], batch: Any) -> Any:
    """The same structure with every tensor changed. Any mapping becomes a dict."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(change, value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        items = [map_tensors(change, item) for item in batch]
        return getattr(batch, "_make", type(batch))(items)  # _make is a named tuple's
    return batch


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def samples_in(batch: Any) -> int:
    """The length of the first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    raise UserError("The batch holds no tensor. Give tensors whose first axis is the samples.")


def check_accumulate(accumulate: int, samples: int) -> None:
    if type(accumulate) is not int or not 1 <= accumulate <= samples:
        raise UserError(
            f"accumulate={accumulate!r} cannot split a batch of {samples}. "
            f"Give a whole number from 1 to {samples}, or a larger batch."
        )


def split(batch: Any, accumulate: int) -> list[Any]:
    """Micro-batches as even as can be. A tensor of another length goes whole to each of them."""
    samples = samples_in(batch)
    check_accumulate(accumulate, samples)

    def part(index: int) -> Any:
        return map_tensors(
            lambda t: torch.tensor_split(t, accumulate)[index] if t.shape[:1] == (samples,) else t,
            batch,
        )

    return [batch] if accumulate == 1 else [part(index) for index in range(accumulate)]
