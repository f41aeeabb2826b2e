"""Counting a workload's weights, with those that quantised layers keep packed outside tensors."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlbench.core.protocol import Parameters
from mlbench.worker.devices import allocations, live_objects, live_tensors
from mlbench.worker.torch_private import packed_class, packed_state, tree_leaves


class Weights(NamedTuple):
    parameters: Parameters
    packed_bytes: int  # on the host, where torch's allocator does not see them


def count_weights() -> Weights:
    modules = live_objects(nn.Module)
    scripted = [module for module in modules if isinstance(module, torch.jit.ScriptModule)]
    held: list[Tensor] = [t for t in live_tensors() if isinstance(t, nn.Parameter)]
    held = _without_gathered_copies(held)
    held += [t for module in scripted for t in module.parameters(recurse=False)]
    plain = {id(tensor): tensor for tensor in held}
    count, packed_bytes = sum(t.numel() for t in plain.values()), 0
    dtypes = {tensor.dtype for tensor in plain.values()}
    trainable = {key: t.numel() for key, t in plain.items() if t.requires_grad}
    for module, packed in _packed_objects(modules):
        size = 0
        for tensor in _unpacked(packed):
            is_matrix = tensor.dim() > 1
            is_half = is_matrix and getattr(module, "dtype", None) == torch.float16
            trainable.pop(id(tensor), None)  # no gradient reaches a packed bias
            if id(tensor) not in plain:
                count += tensor.numel()
                dtypes.add(torch.float16 if is_half else tensor.dtype)
            if is_matrix:
                size += tensor.numel() * (2 if is_half else tensor.element_size())
        packed_bytes += max(0, size - _seen_by_allocator(packed))
    if not count:
        return Weights(Parameters(params_reason="the workload holds no nn.Parameter"), 0)
    names = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return Weights(Parameters(count, sum(trainable.values()), names), packed_bytes)


def _without_gathered_copies(held: list[Tensor]) -> list[Tensor]:
    """FSDP's shard has the whole weight's shape. Its gathered twin is emptied between steps."""
    if not any(hasattr(tensor, "device_mesh") for tensor in held):
        return held
    plain = (t for t in held if type(t) is nn.Parameter and t.layout == torch.strided)
    emptied = {id(tensor) for tensor in plain if not tensor.untyped_storage().nbytes()}
    return [tensor for tensor in held if id(tensor) not in emptied]


def _packed_objects(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, torch.ScriptObject]]:
    seen = set()
    for module in modules:
        for value in vars(module).values():
            if type(value) is torch.ScriptObject and id(value) not in seen:
                seen.add(id(value))
                if "Params" in packed_class(value):
                    yield module, value


def _seen_by_allocator(packed: torch.ScriptObject) -> int:
    """Some backends pack into torch's memory, and some into their own. Packing again tells."""
    with allocations() as changes:
        twin = copy.deepcopy(packed)
    del twin  # only now, so that its memory is still held when the profile ends
    return sum(changes)


def _unpacked(packed: torch.ScriptObject) -> list[Tensor]:
    """The weights and biases in it. A recurrent layer's object holds further ones."""
    tensors = []
    for leaf in tree_leaves(packed_state(packed)):
        if type(leaf) is torch.ScriptObject:
            tensors += _unpacked(leaf)
        elif isinstance(leaf, Tensor) and (leaf.is_quantized or leaf.is_floating_point()):
            tensors.append(leaf)
    return tensors
