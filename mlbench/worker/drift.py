"""The default measure of how far an output lies from the baseline's, whatever holds its numbers."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Real
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from mlbench.core.contract import SHAPE_CHANGED

_CHUNK = 2**22  # elements at a time: logits in float64 may not fit whole


def numbers_in(output: Any) -> list[Tensor]:
    """Its tensors, arrays and Python numbers as dense CPU tensors, in a fixed order."""
    return list(_walk(output, ()))


def _walk(value: Any, parents: tuple[int, ...]) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and not value.is_nested:
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        yield dense.detach().cpu()
    elif isinstance(value, complex):
        yield torch.tensor(value, dtype=torch.complex128)
    elif isinstance(value, Real):
        yield torch.tensor(float(value), dtype=torch.float64)
    elif _is_row_of_numbers(value):
        yield torch.tensor(value, dtype=torch.float64)
    elif _is_array(value) and (array := value.__array__()).dtype.kind in "biufc":
        # A copy, since torch takes no reversed or byte-swapped array.
        yield torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    elif id(value) not in parents:
        for part in _parts(value):
            yield from _walk(part, (*parents, id(value)))


def _is_row_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(item) in (int, float) for item in value)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and not isinstance(value, Tensor | str | bytes)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return list(value.unbind())
    if isinstance(value, PackedSequence):  # its other fields are bookkeeping
        return [value.data]
    if _is_array(value):
        return list(value.__array__().flat) if value.__array__().dtype.kind == "O" else []
    if callable(value) or isinstance(value, ModuleType):
        return []
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple | deque | Iterator):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if type(value).__name__.endswith("Cache"):  # a transformer's keys and values are not a result
        return []
    return list(getattr(value, "__dict__", {}).values())


def on_cpu(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output.detach().cpu()
    if isinstance(output, Mapping):
        return {key: on_cpu(value) for key, value in output.items()}
    if type(output) in (list, tuple):
        return type(output)(map(on_cpu, output))
    return output


def default_drift(output: Any, reference: Any) -> dict[str, Any]:
    """The largest difference, and the norm of the difference over the baseline's norm."""
    own, other = numbers_in(output), numbers_in(reference)
    if change := _shape_change(own, other):
        return _unknown(f"{SHAPE_CHANGED}: {change}")
    if not any(tensor.numel() for tensor in own):
        return _unknown("the output holds no tensor, array or number")
    largest = difference = size = 0.0
    for a, b in zip(own, other, strict=True):
        if not a.numel():
            continue
        for x, y in zip(a.flatten().split(_CHUNK), b.flatten().split(_CHUNK), strict=True):
            wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
            x, y = x.to(wide), y.to(wide)
            masked = x.isinf() & (x == y)  # as logits often are, on both sides
            gap = (x - y).abs().masked_fill(masked, 0)
            largest = max(largest, gap.max().item())
            difference += gap.square().sum().item()
            size += y.abs().masked_fill(masked, 0).square().sum().item()
    if not math.isfinite(difference):
        return _unknown("this output or the baseline's is not finite")
    if difference and not size:
        return _unknown("the baseline's output is all zero") | {"drift_max": largest}
    return {"drift_max": largest, "drift_rel": difference and math.sqrt(difference / size)}


def _shape_change(own: list[torch.Tensor], other: list[torch.Tensor]) -> str | None:
    if len(own) != len(other):
        return f"its number of arrays is {len(own)}, not {len(other)}"
    for a, b in zip(own, other, strict=True):
        if a.shape != b.shape:
            return f"{list(a.shape)}, not {list(b.shape)}"
    return None


def _unknown(reason: str) -> dict[str, Any]:
    return {"drift_max": None, "drift_rel": None, "drift_reason": reason}
