"""CUDA's autocast, applied to CPU tensors. The lists are those of ATen/autocast_mode.h."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.operators import tensors_among

LOWER_PRECISION = """
    _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
"""
FP32_SET_OPT_DTYPE = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
PROMOTE = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""

# Both devices lower these. The CPU's own kernels are kept, as they have the cache of cast weights.
_LOWERED_BY_BOTH = """
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    prelu addmm matmul mm linalg_vecdot linear addbmm baddbmm bmm scaled_dot_product_attention
"""
_SWITCHES = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)
_SWAPPED = {"cuda": "cpu", "cpu": "cuda"}
_get_dtype = torch.get_autocast_dtype


@contextmanager
def cuda_autocast() -> Iterator[None]:
    """Give the CPU's autocast CUDA's rules, and have `torch.autocast("cuda")` switch it."""
    kernels: dict[str, Any] = dict.fromkeys(
        private.operators_with_kernel("AutocastCPU"), torch.library.fallthrough_kernel
    )
    cudas = private.operators_with_kernel("AutocastCUDA")  # an older torch has fewer
    for names, rule in (
        (LOWER_PRECISION, _lowered),
        (FP32, _in_fp32),
        (FP32_SET_OPT_DTYPE, _with_fp32_result),
        (PROMOTE, _promoted),
    ):
        kernels |= {name: _kernel(name, rule) for name in cudas.intersection(names.split())}
    for name in _LOWERED_BY_BOTH.split():
        del kernels[name]
    with ExitStack() as stack:
        stack.enter_context(private.replaced_kernels("AutocastCPU", kernels))
        stack.callback(torch.set_autocast_dtype, "cpu", _get_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
        for name in _SWITCHES:
            stack.enter_context(patch.object(torch, name, partial(_swap, getattr(torch, name))))
        old_name = partial(_get_dtype, "cpu")
        stack.enter_context(patch.object(torch, "get_autocast_gpu_dtype", old_name))
        yield


def _swap(switch: Callable[..., Any], *args: Any, device_type: str = "cuda") -> Any:
    if args and isinstance(args[0], str):
        device_type, args = args[0], args[1:]
    return switch(_SWAPPED.get(device_type, device_type), *args)


def _kernel(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def run(*args: Any, **kwargs: Any) -> Any:
        with private.below_cpu_autocast(), private.without_function_modes():
            return rule(operator, args, kwargs)

    return run


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(dtype: torch.dtype, operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = private.tree_map_only(
        Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t, (args, kwargs)
    )
    return operator(*args, **kwargs)


def _lowered(operator: Any, args: Any, kwargs: Any) -> Any:
    return _cast(_get_dtype("cpu"), operator, args, kwargs)


def _in_fp32(operator: Any, args: Any, kwargs: Any) -> Any:
    return _cast(torch.float32, operator, args, kwargs)


def _promoted(operator: Any, args: Any, kwargs: Any) -> Any:
    has_fp32 = any(tensor.dtype is torch.float32 for tensor in tensors_among(args))
    return (_in_fp32 if has_fp32 else _lowered)(operator, args, kwargs)


def _with_fp32_result(operator: Any, args: Any, kwargs: Any) -> Any:
    """A dtype that the caller gave stands. So cross-entropy's log-softmax stays in 16 bits."""
    stated = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _is_eligible(args[0]) and not stated:
        kwargs = kwargs | {"dtype": torch.float32}
    return operator(*args, **kwargs)
