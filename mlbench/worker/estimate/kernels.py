"""What each device's kernels allocate beside their results, which no dispatch mode sees.

CUDA's choices of kernel are those of a card from the A100 on. Each names its source in torch.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlbench.worker import torch_private as private
from mlbench.worker.devices import allocations
from mlbench.worker.estimate.operators import Shape, shapes_key, tensors_among, traits_of
from mlbench.worker.estimate.refusal import refuse
from mlbench.worker.ledger import Ledger, round_up

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_WANT_CONTIGUOUS = (
    *private.SOFTMAXES,
    *private.SOFTMAX_BACKWARDS,
    *("native_layer_norm", "native_layer_norm_backward", "embedding_dense_backward"),
)

_FUSED_LAYERS = (
    *(private.MULTI_HEAD_ATTENTION, private.ENCODER_LAYER),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
)
# Their buffers depend on the processor and its threads, so a small call is tried once, on zeros.
_TRIED = (
    *_PRODUCTS,
    *(private.CPU_ATTENTION, private.CPU_ATTENTION_BACKWARD),
    *("convolution", "convolution_backward", "native_batch_norm_backward"),
    *(private.MULTI_HEAD_ATTENTION, private.ENCODER_LAYER),
)
_MOST_TRIED_BYTES = 2**25
_MOST_TRIED_MULTIPLICATIONS = 2**30

aten = torch.ops.aten

CUBLAS_WORKSPACE = 8_519_680  # for each thread, on an A100: pytorch#95668
_HALVES = (torch.float16, torch.bfloat16)


class Kernels:
    """What a device's kernels allocate beside their results."""

    is_host = True  # so every tensor is on the device
    replaced: Mapping[Any, Callable[..., Any]] = {}  # composite operators that differ there

    def scratch(self, operator: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        """The sizes of the buffers that live while the operator runs."""
        return []


def _input_copies(name: str, args: Any) -> list[int]:
    """On either device, the sizes of the inputs that the kernel cannot read as they lie."""
    if name in _PRODUCTS:
        return [t.nbytes for t in list(tensors_among(args))[-2:] if not _suits_blas(t)]
    if name in _WANT_CONTIGUOUS:
        return [t.nbytes for t in tensors_among(args) if not t.is_contiguous()]
    return []


def _suits_blas(matrices: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.stride()[-2:]
    by_rows = across == 1 and (rows == 1 or down >= columns)
    return by_rows or (down == 1 and (columns == 1 or across >= rows))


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
        return _input_copies(name, args)


def _is_small(name: str, args: Any, result: Any) -> bool:
    tensors = list(tensors_among([args, result]))
    if name in _PRODUCTS and result.numel() * args[-1].size(-2) > _MOST_TRIED_MULTIPLICATIONS:
        return False
    return sum(tensor.nbytes for tensor in tensors) <= _MOST_TRIED_BYTES


def _try(operator: Any, args: Any, kwargs: Any) -> int:
    args, kwargs = private.tree_map_only(Tensor, _zeros_laid_out_as, (args, kwargs))
    with allocations() as changes:
        result = operator(*args, **kwargs)
    del result  # only now, so that it is still held when the profile ends
    return max(accumulate(changes, initial=0)) - sum(changes)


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


class CudaKernels(Kernels):
    is_host = False

    def __init__(self, ledger: Ledger, notes: set[str]) -> None:
        self._ledger = ledger
        self._threads_with_cublas: set[bool] = set()
        self._notes = notes
        self.replaced = {
            aten.dropout.default: _dropout,
            aten.scaled_dot_product_attention.default: _attention,
            aten.softmax.int: partial(_softmax, aten.softmax.int, private.softmax_kernel),
            aten.log_softmax.int: partial(
                _softmax, aten.log_softmax.int, private.log_softmax_kernel
            ),
            aten.rms_norm.default: _rms_norm,
        }
        for recurrent in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            self.replaced |= {recurrent.input: _recurrent, recurrent.data: _recurrent}
        self.replaced |= {aten.lstm_cell.default: _recurrent, aten.gru_cell.default: _recurrent}

    @contextmanager
    def installed(self) -> Iterator[None]:
        kernels = {operator.name(): _unseen(kernel) for operator, kernel in self.replaced.items()}
        with private.replaced_kernels("AutogradCPU", kernels):
            yield

    def scratch(self, operator: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        name = traits_of(operator).name
        # The backward pass has a thread of its own.
        if name in _PRODUCTS and (thread := private.in_backward()) not in self._threads_with_cublas:
            self._threads_with_cublas.add(thread)
            self._ledger.hold(CUBLAS_WORKSPACE, "other")
        if name == "convolution":
            self._notes.add("cuDNN's workspace for convolutions is not counted")
        if name == private.FLASH_BACKWARD:
            return _flash_backward_scratch(*args[:3])
        if name == private.EFFICIENT_BACKWARD:
            return [4 * args[1].numel()]  # the queries' gradient is summed in fp32
        return _input_copies(name, args)


def _unseen(kernel: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with private.without_function_modes():
            return kernel(*args, **kwargs)

    return run


def _recurrent(*args: Any) -> None:
    refuse("runs a recurrent layer, whose memory on a GPU only its fused kernel knows.")


def _dropout(values: Tensor, p: float, train: bool) -> Tensor:
    """Dropout.cpp: the fused kernel keeps a mask of one byte."""
    if train and 0 < p < 1 and values.numel():
        return torch.native_dropout(values, p, train)[0]
    return private.run_composite(aten.dropout.default, values, p, train)


def _softmax(operator: Any, kernel: Any, values: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """SoftMax.cpp: fp16 is widened inside the kernel, while bf16 is converted first."""
    if values.dtype is torch.float16 and dtype is torch.float32:
        return kernel(values, dim, True)
    return private.run_composite(operator, values, dim, dtype)


class _FusedRmsNorm(torch.autograd.Function):
    """layer_norm.cpp: one kernel, which keeps its input and one number for each row."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor | None, axes: int) -> Tensor:
        scales = values.new_empty(values.shape[:-axes], dtype=torch.float32)
        context.save_for_backward(values, weight, scales)
        return values.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        _, weight, _ = context.saved_tensors
        return gradient.clone(), None if weight is None else weight.clone(), None


def _rms_norm(values: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Tensor:
    if weight is not None and weight.dtype is not values.dtype:
        return private.run_composite(aten.rms_norm.default, values, shape, weight, eps)
    return _FusedRmsNorm.apply(values, weight, len(shape))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """attention.cpp and cuda/sdp_utils.cpp: flash, else memory-efficient, else quadratic."""
    inputs, width = (query, key, value), query.size(-1)
    fusable = all(t.ndim == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in inputs)
    same_heads = fusable and query.size(1) == key.size(1) == value.size(1)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    if (
        torch.backends.cuda.flash_sdp_enabled()
        and (same_heads or (fusable and enable_gqa))
        and query.dtype in _HALVES
        and mask is None
        and width == value.size(-1) <= 256
        and not (is_causal and query.size(2) != key.size(2))
    ):
        padded = [pad(t, (0, -width % 8)) if width % 8 else t for t in inputs]
        output = private.flash_attention(*padded, dropout, is_causal, scale=scale)[0]
        return output[..., :width] if width % 8 else output
    if (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and same_heads
        and query.dtype in (*_HALVES, torch.float32)
        and all(t.size(-1) * t.itemsize % 16 == 0 for t in inputs)
        and (mask is None or mask.stride(-1) == 1)
    ):
        if mask is not None:
            mask = _aligned(mask).expand(*query.shape[:3], key.size(2))
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        results = private.efficient_attention(
            *inputs, mask, trains, dropout, is_causal, scale=scale
        )
        return results[0]
    return private.math_attention(
        *inputs, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _aligned(mask: Tensor) -> Tensor:
    if all(stride % 8 == 0 for stride in mask.stride()[:-1]):
        return mask
    length = mask.size(-1)
    return pad(mask, (0, 8 - length % 8))[..., :length]


def _flash_backward_scratch(gradient: Tensor, query: Tensor, key: Tensor) -> list[int]:
    """flash_api.cpp: the queries' gradient in fp32, and a key and value for each query head."""
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    sizes = [4 * rows, 4 * rows * round_up(width, 32)]
    if not gradient.transpose(1, 2).is_contiguous():
        sizes.append(gradient.nbytes)
    if key.size(1) != heads:
        sizes += [key.nbytes * heads // key.size(1)] * 2
    return sizes
