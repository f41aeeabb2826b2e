"""A GPU that Python code believes in. Its tensors are CPU tensors that the ledger has marked."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.hollow import HollowMode
from mlbench.worker.estimate.operators import tensors_among
from mlbench.worker.estimate.refusal import refuse

NO_SUCH_CARD = "uses a part of CUDA that an estimate cannot stand in for. Measure the point."

_Tensor: Any = Tensor
_HOST, _META = torch.device("cpu"), torch.device("meta")
_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "device_count": 1,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "set_device": None,
    "synchronize": None,
    "empty_cache": None,
    "reset_peak_memory_stats": None,
    "memory_stats": {},
}

# Autocast's lists for CUDA, from ATen/autocast_mode.h.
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


class _A100:
    """What code that chooses its kernels asks of a card, from NVIDIA's A100 whitepaper."""

    name, major, minor = "NVIDIA A100", 8, 0
    memory_clock_rate, memory_bus_width = 1_215_000, 5120  # kHz and bits

    def __getattr__(self, name: str) -> None:
        refuse(f"asks for the GPU's {name}, which an estimate does not know.")


class PlacingMode(TorchFunctionMode):
    """Turns each request for the GPU into one for the CPU, and tells the ledger what was meant."""

    def __init__(self, hollow: HollowMode, card: torch.device) -> None:
        super().__init__()
        self._hollow, self._card = hollow, card
        self._answers_on_card = {
            _Tensor.device.__get__: card,
            _Tensor.is_cuda.__get__: True,
            _Tensor.is_cpu.__get__: False,
            Tensor.get_device: card.index,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in self._answers_on_card and self._is_on_card(args[0]):
            return self._answers_on_card[func]
        if isinstance(func, private.OpOverload) and kwargs.get("device", _HOST) == _HOST:
            return func(*args, **kwargs)  # from a dispatch mode, to which every tensor is the CPU's
        if func is private.parse_to:  # it only reads its arguments
            return func(*[self._named(value) for value in args[:1]], *args[1:], **kwargs)
        if func is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        func, args, device = self._with_device_named(func, args, kwargs)
        if device is None or device.type not in ("cuda", "cpu"):
            inputs = tensors_among([args, list(kwargs.values())])
            with self._hollow.placing(None, any(map(self._is_on_card, inputs))):
                return func(*args, **kwargs)
        to_card = device.type == "cuda"
        if to_card and device.index not in (None, self._card.index):
            refuse(f"uses {device}, and an estimate is for {self._card} alone.")
        for tensor in tensors_among(args):
            self._hollow.entry_of(tensor)  # one that is new to the ledger is on the host
        with self._hollow.placing(to_card, to_card):
            result = func(*args, **kwargs | {"device": _HOST})
            if isinstance(result, Tensor) and self._hollow.entry_of(result).on_device != to_card:
                return result.clone()
        return result

    def _is_on_card(self, tensor: Tensor) -> bool:
        entry = self._hollow.ledger.find(tensor) if private.has_real_storage(tensor) else None
        return entry is not None and entry.on_device

    def _device_of(self, tensor: Tensor) -> torch.device:
        return self._card if self._is_on_card(tensor) else tensor.device

    def _named(self, device: Any) -> Any:
        """A bare number means a GPU, which torch would go and look for."""
        return f"cuda:{device}" if type(device) is int else device

    def _with_device_named(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call with any device taken out of its positional arguments, and that device."""
        device = kwargs.get("device")
        if func in (Tensor.cuda, Tensor.cpu):
            named = args[1] if len(args) > 1 else device
            device = _HOST if func is Tensor.cpu else self._card if named is None else named
            func, args = Tensor.to, args[:1]
        elif func in (Tensor.to, Tensor.type_as) and len(args) > 1:
            if isinstance(args[1], Tensor):
                kwargs["dtype"] = args[1].dtype
                func, args, device = Tensor.to, args[:1], self._device_of(args[1])
            elif isinstance(args[1], str | int | torch.device) and args[1] not in ("meta", _META):
                kwargs |= zip(("dtype", "non_blocking", "copy"), args[2:], strict=False)
                args, device = args[:1], args[1]
        elif device is None:
            device = private.default_device_of(func)
        if func is torch.device or device is None:
            return func, args, None
        return func, args, torch.device(self._named(device))


@contextmanager
def pretend_cuda(mode: PlacingMode, card: torch.device, notes: set[str]) -> Iterator[None]:
    run_backward = pkgutil.resolve_name(private.RUN_BACKWARD)

    def backward_in_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:  # a mode is off inside a call that it handles, and checkpoints run there
            return run_backward(*args, **kwargs)

    def properties(device: object = None) -> _A100:
        notes.add("the workload asked which GPU it has, and was answered as by an A100")
        return _A100()

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.cuda, "get_device_properties", properties))
        for name, answer in (_ANSWERS | {"current_device": card.index}).items():
            stack.enter_context(patch.object(torch.cuda, name, _always(answer)))
        for module in (torch.cuda, torch.cuda.random):
            stack.enter_context(patch.object(module, "get_rng_state", _no_state))
            stack.enter_context(patch.object(module, "set_rng_state", _always(None)))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", _accelerator))
        stack.enter_context(patch.object(torch.accelerator, "is_available", _has_accelerator))
        stack.enter_context(patch(private.START_CUDA, lambda: refuse(NO_SUCH_CARD)))
        stack.enter_context(patch(private.RUN_BACKWARD, backward_in_mode))
        # A checkpoint would compare a device that it read inside such a call with one read outside.
        checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
        stack.enter_context(patch.dict(private.CHECKPOINT_CHECKS, checks))
        with mode:
            yield


def _accelerator(*args: Any, **kwargs: Any) -> torch.device | None:
    return None if _is_torch(sys._getframe(1)) else torch.device("cuda")


def _has_accelerator() -> bool:
    return not _is_torch(sys._getframe(1))


def _is_torch(caller: FrameType) -> bool:
    """Torch is told of no accelerator, or its optimizers would ask the card for its stream."""
    return str(caller.f_globals.get("__name__")).startswith("torch.")


def _no_state(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(16, dtype=torch.uint8)


def _always(answer: object) -> Any:
    return lambda *args, **kwargs: answer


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
