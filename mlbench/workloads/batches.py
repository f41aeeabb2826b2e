"""A batch is a tensor, or tuples, lists, dicts and dataclasses of them."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from mlbench.core.errors import Unpredictable, UserError
from mlbench.worker.torch_private import writes_to

_FINGERPRINT_VALUES = 256


def is_record(value: Any) -> bool:
    """Whether it is a plain holder of named fields."""
    if callable(value) or isinstance(value, Tensor) or not hasattr(value, "__dict__"):
        return False
    holds_tensor = any(isinstance(field, Tensor) for field in vars(value).values())
    return holds_tensor or dataclasses.is_dataclass(value)


def map_tensors(change: Callable[[Tensor], Any], batch: Any) -> Any:
    """The same structure with every tensor changed. Any mapping becomes a dict."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(change, value) for key, value in batch.items()}
    if isinstance(batch, PackedSequence):  # its batch_sizes must stay on the CPU
        data, sizes, *orders = batch
        return PackedSequence(change(data), sizes, *map_tensors(change, orders))
    if is_record(batch):
        changed = copy.copy(batch)
        vars(changed).update(map_tensors(change, vars(batch)))
        return changed
    if isinstance(batch, tuple | list):
        items = [map_tensors(change, item) for item in batch]
        return getattr(batch, "_make", type(batch))(items)  # _make is a named tuple's
    return batch


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def fingerprint(batch: Any) -> str:
    """Text that changes when the batch does, without a copy of the batch."""
    marks: list[object] = []
    for tensor in tensors_in(batch):
        marks.append(writes_to(tensor))
        if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized):
            # A write through .data or NumPy is not counted, so some values are kept too.
            stride = tensor.numel() // _FINGERPRINT_VALUES + 1
            with contextlib.suppress(Unpredictable):  # in an estimate there are no values
                marks.append(tensor.reshape(-1)[::stride].tolist())
    return repr(marks)


def samples_in(batch: Any) -> int:
    """The length of the first tensor that has one."""
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return tensor.size(0)
    raise UserError("The batch holds no tensor. Give tensors whose first axis is the samples.")


def check_accumulate(accumulate: int, samples: int) -> None:
    if type(accumulate) is not int or not 1 <= accumulate <= samples:
        raise UserError(
            f"accumulate={accumulate!r} cannot split a batch of {samples}. "
            f"Give a whole number from 1 to {samples}, or a larger batch."
        )


def split(batch: Any, accumulate: int) -> list[Any]:
    """Micro-batches as even as can be. A tensor of another length goes whole to each of them."""
    if accumulate == 1 and type(accumulate) is int:
        return [batch]
    samples = samples_in(batch)
    check_accumulate(accumulate, samples)

    def part(index: int) -> Any:
        return map_tensors(
            lambda t: torch.tensor_split(t, accumulate)[index] if t.shape[:1] == (samples,) else t,
            batch,
        )

    return [part(index) for index in range(accumulate)]
