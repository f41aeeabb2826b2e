"""What the CPU's kernels allocate beside their results."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.hollow import Kernels
from mlbench.worker.estimate.operators import tensors_among, traits_of
from mlbench.worker.estimate.refusal import refuse
from mlbench.worker.estimate.scratch import PRODUCTS, input_copies
from mlbench.worker.estimate.shapes import Shape, shapes_key

_FUSED_LAYERS = (
    *(private.MULTI_HEAD_ATTENTION, private.ENCODER_LAYER),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
)
# Their buffers depend on the processor and its threads, so a small call is tried once, on zeros.
_TRIED = (
    *PRODUCTS,
    *(private.CPU_ATTENTION, private.CPU_ATTENTION_BACKWARD),
    *("convolution", "convolution_backward", "native_batch_norm_backward"),
    *(private.MULTI_HEAD_ATTENTION, private.ENCODER_LAYER),
)
_MOST_TRIED_BYTES = 2**25
_MOST_TRIED_MULTIPLICATIONS = 2**30


class CpuKernels(Kernels):
    def __init__(self) -> None:
        self._tried: dict[Any, int] = {}

    def scratch(self, operator: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        name = traits_of(operator).name
        if name in _TRIED and "out" not in kwargs and _is_small(name, args, result):
            if (key := shapes_key(operator, args, kwargs)) not in self._tried:
                self._tried[key] = _try(operator, args, kwargs)
            return [self._tried[key]]
        if name in _FUSED_LAYERS:
            refuse(f"calls {name}, a fused kernel whose working memory cannot be seen.")
        if name == "convolution":  # oneDNN works in a layout of its own
            return [max(args[0].nbytes, result.nbytes), args[1].nbytes]
        if name == "convolution_backward":
            return [tensor.nbytes for tensor in args[:3]]
        if name == "native_batch_norm_backward":
            return [args[0].nbytes]
        if torch.Tag.pointwise in operator.tags and isinstance(result, Tensor):
            return _promoted(args, result)
        return input_copies(name, args)


def _is_small(name: str, args: Any, result: Any) -> bool:
    tensors = list(tensors_among([args, result]))
    if name in PRODUCTS and result.numel() * args[-1].size(-2) > _MOST_TRIED_MULTIPLICATIONS:
        return False
    return sum(tensor.nbytes for tensor in tensors) <= _MOST_TRIED_BYTES


def _try(operator: Any, args: Any, kwargs: Any) -> int:
    args, kwargs = private.tree_map_only(Tensor, _zeros_laid_out_as, (args, kwargs))
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = operator(*args, **kwargs)
    del result  # only now, so that it is still held when the profile ends
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    held = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return max(held) - held[-1]


def _zeros_laid_out_as(tensor: Tensor) -> Tensor:
    shape = Shape.of(tensor)
    zeros = torch.zeros(shape.bytes // tensor.itemsize, dtype=tensor.dtype)
    return zeros.as_strided(shape.size, shape.stride)


def _promoted(args: Any, result: Tensor) -> list[int]:
    """The CPU converts each input to the common dtype first, where CUDA does so as it reads."""
    if not result.is_floating_point():
        return []
    inputs = [t for t in tensors_among(args) if t.dtype is not torch.bool and t.ndim]
    return [t.numel() * result.itemsize for t in inputs if t.dtype is not result.dtype]
