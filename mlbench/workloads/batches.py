"""Walking a batch, counting its samples and cutting it into micro-batches.

A batch is a tensor, or tuples, lists, dicts and dataclasses of them.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from mlbench.core.errors import Unpredictable, UserError
from mlbench.worker.torch_private import writes_to

_FINGERPRINT_VALUES = 256

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_GRAPH_NAMES = {"edge_index", "edges", "adj", "adjacency", "senders"}
_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_OWNER_NAMES = {"batch", "batch_index", "batch_idx", "graph_ids", "seq_idx"}

Named = list[tuple[str, Any]]


def _is_record(value: Any) -> bool:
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
    if _is_record(batch):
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


@dataclass(frozen=True)
class Samples:
    count: int | None
    on_first_axis: bool = False  # so that micro-batches can be cut along it
    why_unknown: str | None = None


def find_samples(
    module: nn.Module, arguments: Mapping[str, Any], targets: Any, forward: Callable[[], object]
) -> Samples:
    """`arguments` are those of the module's call, by name. `forward` makes that call."""
    named = list(_named_parts(arguments))
    tensors = [tensor for tensor in tensors_in(arguments) if tensor.ndim]
    if not tensors:
        return _unknown("the inputs hold no tensor with an axis")
    first = next((v for name, v in named if name == "input_ids" and _has_axes(v, 2)), tensors[0])
    if count := _count_in_container(module, named) or _count_in_flat_batch(module, named, first):
        return Samples(count)
    if any(name in _GRAPH_NAMES for name, _ in named) and first.ndim < 3:
        return _unknown("the batch is a graph, whose first axis may be its nodes")
    if _is_unbatched(module, first):
        return Samples(1)
    if found := _count_in_sequence_layer(module, first, forward):
        return found
    if _is_in_list(first, arguments):
        return _unknown("the inputs are a list, whose items may be samples or whole batches")
    length = first.size(0)
    is_text = any(name == "input_ids" and value is first for name, value in named)
    if not is_text and not all(_fits(tensor, first) for tensor in tensors):
        return _unknown("the inputs differ in the length of their first axis")
    lengths = [target.size(0) for target in targets if _has_axes(target, 1)]
    if any(other % length for other in lengths):
        return _unknown("the inputs and the target differ in the length of their first axis")
    return Samples(length, on_first_axis=True)


def _unknown(reason: str) -> Samples:
    return Samples(None, why_unknown=reason)


def _has_axes(value: Any, least: int) -> bool:
    return isinstance(value, Tensor) and value.ndim >= least


def _named_parts(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        yield str(name), value
        if isinstance(value, Mapping):
            yield from _named_parts(value)
        elif _is_record(value):
            yield from _named_parts(vars(value))
        elif hasattr(value, "_asdict") and not isinstance(value, PackedSequence):
            yield from _named_parts(value._asdict())


def _count_in_container(module: nn.Module, named: Named) -> int | None:
    """Packed sequences, nested tensors, and lists with a tensor for each sample."""
    for name, value in named:
        if name == "num_graphs" and type(value) is int:
            return value
        if isinstance(value, PackedSequence):
            return int(value.batch_sizes[0])
        if isinstance(value, Tensor) and value.is_nested:
            return value.size(0)
    leading = next((value for _, value in named if tensors_in(value)), None)
    if isinstance(leading, list) and all(_has_axes(item, 1) for item in leading):
        layer = _first_layer(module)
        are_images = isinstance(layer, nn.Conv2d) and all(
            item.ndim == 3 and len(item) == layer.in_channels for item in leading
        )
        are_sequences = len({len(item) for item in leading}) > 1 and (
            len({item.shape[1:] for item in leading}) == 1
        )
        if are_images or are_sequences:
            return len(leading)
    return None


def _count_in_flat_batch(module: nn.Module, named: Named, first: Tensor) -> int | None:
    """Sequences or graphs laid end to end, with a tensor that says where each one lies."""
    total = first.size(1) if first.ndim > 1 and first.size(0) == 1 else first.size(0)
    bag = next((part for part in module.modules() if isinstance(part, nn.EmbeddingBag)), None)
    for name, value in named:
        if value is first or not _is_index_vector(value):
            continue
        items = value.flatten().tolist()
        rises_from_zero = items[0] == 0 and items == sorted(items)
        if bag is not None and first.ndim == 1 and name == "offsets":
            return len(items) - bag.include_last_offset
        is_per_item = len(items) == total and not name.startswith("cu_seq")
        if rises_from_zero and items[-1] == total and not is_per_item:
            return len(items) - 1
        if len(items) != total and "len" in name and sum(items) == total:
            return len(items)
        if len(items) == total and name in _OWNER_NAMES and rises_from_zero:
            return items[-1] + 1
        is_one_row = first.ndim == 1 or first.size(0) == 1
        if name in ("position_ids", "positions") and is_one_row and _restarts(items):
            return items.count(0)
    return None


def _restarts(positions: list[int]) -> bool:
    """Whether positions restart, as in 0 1 2 0 1. Padding on the left repeats its 0 instead."""
    return any(a > 0 and b == 0 for a, b in pairwise(positions))


def _is_index_vector(value: Any) -> bool:
    if not _has_axes(value, 1) or value.dtype not in (torch.int32, torch.int64):
        return False
    return value.layout == torch.strided and 0 < value.numel() == value.size(-1)


def _first_layer(module: nn.Module) -> nn.Module | None:
    return next((part for part in module.modules() if list(part.parameters(recurse=False))), None)


def _is_unbatched(module: nn.Module, first: Tensor) -> bool:
    """One image or one vector, which torch's layers take without an axis of samples."""
    layer = _first_layer(module)
    if isinstance(layer, _CONVOLUTIONS):
        has_axes_of_one = first.ndim == len(layer.kernel_size) + 1
        return has_axes_of_one and first.size(0) == layer.in_channels > 1
    if isinstance(layer, nn.Linear):
        return first.is_floating_point() and first.shape == (layer.in_features,)
    return False


class _Reached(BaseException):
    """Ends a forward pass at its first sequence layer, past any `except Exception` of the user."""


def _count_in_sequence_layer(
    module: nn.Module, first: Tensor, forward: Callable[[], object]
) -> Samples | None:
    """See what the first sequence layer gets, since the module may transpose its input."""
    layers = [part for part in module.modules() if isinstance(part, _SEQUENCE_LAYERS)]
    seen: list[Samples | None] = []

    def look(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.append(_count_at_layer(layer, (*args, *kwargs.values())[0], first))
        raise _Reached

    if layers:
        with contextlib.ExitStack() as stack, contextlib.suppress(_Reached):
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(look, with_kwargs=True))
            forward()
    return seen[0] if seen else None


def _count_at_layer(layer: nn.Module, given: Any, first: Tensor) -> Samples | None:
    """None if the layer gives no cause to doubt the first axis of the input."""
    if isinstance(given, PackedSequence):
        count = int(given.batch_sizes[0])
    elif given.is_nested:
        return None
    elif isinstance(layer, nn.RNNCellBase):
        count = given.size(0) if given.ndim == 2 else 1
    elif given.ndim == 2:
        count = 1
    elif layer.batch_first:
        was_transposed = given.shape[:2] == first.shape[:2][::-1] != first.shape[:2]
        return Samples(given.size(0)) if was_transposed else None
    elif given.shape[:2] == first.shape[:2]:
        return Samples(given.size(1))
    else:
        count = given.size(1)
    if count == first.size(0):
        return Samples(count, on_first_axis=True)
    if count == 1 or first.shape[1:2] == (count,):
        return Samples(count)
    return _unknown("a sequence layer gets another number of samples than the inputs show")


def _is_in_list(first: Tensor, arguments: Mapping[str, Any]) -> bool:
    """Whether it comes from a list, with no tensor outside to confirm its length."""
    parts = [value for _, value in _named_parts(arguments)]
    lists = [part for part in parts if isinstance(part, list)]
    if not any(tensor is first for tensor in tensors_in(lists)):
        return False
    return not any(_has_axes(part, 1) and len(part) == len(first) for part in parts)


def _fits(other: Tensor, first: Tensor) -> bool:
    """Whether it has the same samples, or is plainly shared between them."""
    if other.size(0) == first.size(0):
        return True
    if first.ndim == 1:
        return False
    is_broadcast = other.size(0) == 1
    is_mask = other.shape == (first.size(1), first.size(1)) and other.dtype != torch.int64
    is_recurrent_state = other.ndim == 3 and other.size(1) == first.size(0) > 1
    return is_broadcast or is_mask or is_recurrent_state
