"""Floating-point operations in a step: matrix products, convolutions and attention.

A multiply-add counts as two. Attention counts in full, causal or not, and its backward pass
includes recomputing the scores. Element-wise work and norms are left out, as is usual.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from mlbench.core.protocol import Flops
from mlbench.worker import torch_private as private
from mlbench.worker.timing import Steps, run_steps
from mlbench.worker.torch_private import HigherOrderOperator, TorchDispatchMode

# An operator of torch's with one of these words in its name has products inside.
_PRODUCT_WORDS = (
    *("mm", "matmul", "linear", "conv", "attention", "transformer", "rnn", "lstm", "gru"),
    *("linalg", "cholesky", "solve", "qr"),
)
# Unless it also has one of these. A fused cell is only the gates: its products come before it.
_PRODUCT_FREE_WORDS = (
    *("convert", "cummax", "cummin", "gamma", "hamming", "sqrt", "upsample"),
    *("linalg_vector_norm", "linalg_cross", "powsum", "check_errors"),
    *("prepack", "unpack", "flatten_weight", "fused_lstm_cell", "fused_gru_cell"),
)
_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "quantized")
_RANKS_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor", "fsdp")  # they only move numbers


def _may_hide_products(namespace: str, name: str) -> bool:
    if namespace in _RANKS_NAMESPACES:
        return False
    if namespace not in _OWN_NAMESPACES:
        return True
    if any(word in name for word in _PRODUCT_FREE_WORDS):
        return False
    return any(word in name for word in _PRODUCT_WORDS)


def _attention_kernel(name: str) -> str | None:
    """The kernel of scaled_dot_product_attention that an operator gives away, if any."""
    if name == private.UNFUSED_ATTENTION_SOFTMAX:
        return "unfused attention"
    if name.startswith(private.ATTENTION_KERNEL_PREFIX) and "backward" not in name:
        return name.removeprefix(private.ATTENTION_KERNEL_PREFIX)
    return None


class _Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.uncounted: set[str] = set()
        self.attention: set[str] = set()
        self._product_free: set[Any] = set()  # most operators: looking them up again is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._product_free:
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):  # flex_attention or cond: its inside is not seen
            self.uncounted.add(func.name())
            return func(*args, **kwargs)
        packet = func.overloadpacket
        name = str(packet).removeprefix("aten.")
        has_formula = name in _FORMULAS or packet in flop_registry
        # A nested tensor has kernels of its own, and the general ones fail on it.
        nested = any(isinstance(argument, torch.Tensor) and argument.is_nested for argument in args)
        if not has_formula and not nested and func is not torch.ops.prim.device.default:
            with self:  # under inference_mode, operators such as linear arrive whole
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if kernel := _attention_kernel(name):
            self.attention.add(kernel)
        if name in _FORMULAS:
            flops = _FORMULAS[name](result, *args)
            if flops is None:
                self.uncounted.add(f"{name} of nested or of two sparse tensors")
            else:
                self.total += flops
        elif packet in flop_registry and not nested:
            self.total += flop_registry[packet](*args, **kwargs, out_val=result)
        elif _may_hide_products(func.namespace, name):
            self.uncounted.add(name)
        elif not nested:
            self._product_free.add(func)
        return result


def count_flops(step: Callable[[], object], steps: int = 1) -> Flops:
    return run_steps(flops_of_steps(steps), step)


def flops_of_steps(steps: int) -> Steps[Flops]:
    with (
        torch.compiler.set_stance("force_eager"),
        _Counter() as counter,
        triton_launches() as packages,
    ):
        for _ in range(steps):
            yield
        if not private.dispatches_to_modes():
            return Flops(None, "a step begins inside inference_mode, whose end stops the counting")
    counter.uncounted |= {f"the Triton kernels of {package}" for package in packages}
    if counter.uncounted:
        reason = f"incomplete: no formula for {', '.join(sorted(counter.uncounted))}"
    elif not counter.total:
        reason = "the step has no matrix product, convolution or attention"
    else:
        return Flops(float(counter.total / steps), attention=sorted(counter.attention))
    return Flops(None, reason, attention=sorted(counter.attention))


@contextmanager
def triton_launches() -> Iterator[set[str]]:
    """The packages whose kernels have run. Torch's own are counted as their operators."""
    packages: set[str] = set()
    jit = sys.modules.get("triton.runtime.jit")
    if jit is None:  # the step has run before, so it would have imported Triton
        yield packages
        return
    launch = jit.JITFunction.run

    def noted_launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        package = kernel.fn.__module__.partition(".")[0]
        if package != "torch":
            packages.add(package)
        return launch(kernel, *args, **kwargs)

    jit.JITFunction.run = noted_launch
    try:
        yield packages
    finally:
        jit.JITFunction.run = launch


# Formulas, where torch has none or a wrong one. Each takes an operator's result and then its
# arguments. None means that the count is unknown.


def _is_sparse(tensor: Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def _stored(tensor: Tensor) -> int:
    """How many of a tensor's values take part in a product."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    return tensor.values().numel() if _is_sparse(tensor) else tensor.numel()


def _product(_: Any, left: Tensor, right: Tensor, *rest: Any) -> int | None:
    """Matrices, batches of them or vectors, of which one may be sparse."""
    if left.is_nested or right.is_nested or (_is_sparse(left) and _is_sparse(right)):
        return None
    if _is_sparse(right):
        terms = _stored(right) * left.shape[-2]
    else:
        terms = _stored(left) * (right.shape[-1] if right.ndim > 1 else 1)
    return (8 if left.is_complex() else 2) * terms


def _added_product(result: Any, _: Tensor, left: Tensor, right: Tensor, *rest: Any) -> int | None:
    return _product(result, left, right)


def _sampled_product(result: Tensor, _: Tensor, left: Tensor, *rest: Any) -> int:
    return 2 * _stored(result) * left.shape[-1]


def _linear(result: Tensor, inputs: Tensor, *rest: Any) -> int:
    """Read from the result, since a packed weight does not have its true shape."""
    return 2 * result.numel() * inputs.shape[-1]


def _linear_backward(_: Any, inputs: Tensor, gradient: Tensor, __: Any, wanted: list[bool]) -> int:
    return _linear(gradient, inputs) * sum(wanted[:2])


def _grouped(_: Any, left: Tensor, right: Tensor, ends: Tensor | None = None, *rest: Any) -> int:
    """The groups lie along one axis, and whatever follows the last group's end is skipped."""
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    if ends is None:
        return 2 * left.numel() * columns
    used = int(ends[-1])
    if right.ndim == 3:
        return 2 * used * inner * columns
    if left.ndim == 3:
        return 2 * rows * inner * used
    return 2 * rows * used * columns


def _scaled_grouped(result: Any, left: Tensor, right: Tensor, *scales_and_rest: Any) -> int:
    return _grouped(result, left, right, *scales_and_rest[2:])


def _convolution(outputs: Tensor, inputs: Tensor, weight: Tensor, transposed: bool) -> int:
    """Each output value takes one filter. If transposed, each input value gives one."""
    return 2 * (inputs if transposed else outputs).numel() * prod(weight.shape[1:])


def _convolution_backward(
    _: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *settings: Any
) -> int:
    """The input's gradient and the weight's each cost as much as the forward pass."""
    transposed, wanted = settings[4], settings[7]
    return _convolution(gradient, inputs, weight, transposed) * sum(wanted[:2])


def _packed_convolution(result: Tensor, inputs: Tensor, packed: Any, *rest: Any) -> int:
    return _convolution(result, inputs, packed.weight(), packed.transpose())


def _attention(query: Tensor, key: Tensor, value: Tensor, scores: int, values: int) -> int:
    pairs = query.shape[:-1].numel() * key.shape[-2]
    return 2 * pairs * (scores * query.shape[-1] + values * value.shape[-1])


def _self_attention_layer(inputs: Tensor, width: int, *weights: Tensor) -> int:
    """Every token meets every weight, and every token of its own sequence."""
    lengths = [len(sequence) for sequence in inputs.unbind()]  # they differ in a nested tensor
    per_token = sum(weight.numel() for weight in weights)
    return sum(2 * length * per_token + 4 * length**2 * width for length in lengths)


_PACKED_LINEAR = [
    *("linear", "linear_relu", "linear_leaky_relu", "linear_tanh", "matmul"),
    *("linear_dynamic", "linear_relu_dynamic", "linear_dynamic_fp16", "linear_relu_dynamic_fp16"),
]
_PACKED_CONVOLUTIONS = [
    f"{kind}{axes}d{fused}"
    for kind in ("conv", "conv_transpose")
    for axes in (1, 2, 3)
    for fused in ("", "_relu", "_dynamic")
]

# By the operator's name, which has its namespace in front unless that is aten.
_FORMULAS: dict[str, Callable[..., int | None]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "hspmm"], _product),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm", "sspaddmm"], _added_product),
    **dict.fromkeys(["addmm_", "addmv_", "addbmm_", "baddbmm_"], _added_product),
    **dict.fromkeys([private.ADDMM_ACTIVATION, private.SPARSE_ADDMM], _added_product),
    private.SPARSE_MM_REDUCE: _product,
    "sparse_sampled_addmm": _sampled_product,
    **dict.fromkeys([*private.QUANTIZED_PRODUCTS, private.EUCLIDEAN_DISTANCE], _linear),
    **dict.fromkeys([f"quantized.{name}" for name in _PACKED_LINEAR], _linear),
    "linear_backward": _linear_backward,
    **dict.fromkeys([private.GROUPED_MM, "transformers.grouped_mm_fallback"], _grouped),
    "transformers.grouped_mm_fallback_backward": lambda *a: 2 * _grouped(*a),
    private.SCALED_GROUPED_MM: _scaled_grouped,
    "linalg_solve_triangular": lambda _, matrix, values: matrix.shape[-1] * values.numel(),
    "convolution_backward": _convolution_backward,
    **dict.fromkeys([f"quantized.{name}" for name in _PACKED_CONVOLUTIONS], _packed_convolution),
    private.CPU_ATTENTION: lambda _, *a: _attention(a[0], a[1], a[2], 1, 1),
    private.MPS_ATTENTION: lambda _, *a: _attention(a[0], a[1], a[2], 1, 1),
    private.CPU_ATTENTION_BACKWARD: lambda _, *a: _attention(a[1], a[2], a[3], 3, 2),
    private.MULTI_HEAD_ATTENTION: lambda _, *a: _self_attention_layer(a[0], a[3], a[5], a[7]),
    private.ENCODER_LAYER: lambda _, *a: _self_attention_layer(*a[:2], a[3], a[5], a[14], a[16]),
}


# Fused recurrent layers count as they would unfused, so a gradient that nothing needs is left out.


def _tokens(inputs: Tensor) -> int:
    return inputs.shape[:-1].numel()


def _matrices(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.ndim == 2]


def _forward(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    """Every token meets every matrix once, whatever the gates, layers and directions."""
    return 2 * _tokens(inputs) * sum(matrix.numel() for matrix in _matrices(weights))


def _backward(inputs: Tensor, weights: Sequence[Tensor], state: Tensor, bidirectional: bool) -> int:
    """`state` is the first hidden state, with a row for each layer and direction."""
    matrices = _matrices(weights)
    per_cell = len(matrices) // len(state)  # the input's, the state's, and perhaps a projection
    total = _forward(inputs, matrices) + _forward(inputs, [m for m in matrices if m.requires_grad])
    if not inputs.requires_grad:
        total -= _forward(inputs, matrices[::per_cell][: 2 if bidirectional else 1])
    if not state.requires_grad:
        total -= _forward(state[0], matrices[1::per_cell])
    return total


def _mkldnn_backward(_: Any, inputs: Tensor, *rest: Any) -> int:
    """One layer in one direction."""
    weights, state = rest[:2], rest[4]
    total = _forward(inputs, weights[1:])
    total += _forward(inputs, [weight for weight in weights if weight.requires_grad])
    if inputs.requires_grad:
        total += _forward(inputs, weights[:1])
    if not state.requires_grad:
        total -= _forward(state, weights[1:])
    return total


def _quantized(gates: int, result: Any, inputs: Tensor, *rest: Any) -> int:
    """From the shapes of the output and the last state, since the weights are packed."""
    output, state = result[:2]
    cells, hidden = len(state), state.shape[-1]
    directions = output.shape[-1] // hidden
    widths = directions * inputs.shape[-1] + (cells - directions) * output.shape[-1]
    return 2 * _tokens(inputs) * gates * hidden * (widths + cells * hidden)


def _quantized_cell(gates: int, result: Any, inputs: Tensor, *rest: Any) -> int:
    state = result if isinstance(result, Tensor) else result[0]
    return 2 * gates * state.numel() * (inputs.shape[-1] + state.shape[-1])


_FORMULAS |= {
    "mkldnn_rnn_layer": lambda _, *a: _forward(a[0], a[1:3]),
    "mkldnn_rnn_layer_backward": _mkldnn_backward,
    private.CUDNN_RNN: lambda _, *a: _forward(a[0], a[1]),
    private.CUDNN_RNN_BACKWARD: lambda _, *a: _backward(a[0], a[1], a[4], bidirectional=a[17]),
    private.MPS_LSTM: lambda _, *a: _forward(a[0], a[2]),
    "lstm_mps_backward": lambda _, *a: _backward(a[5], a[8], a[7][0], bidirectional=a[13]),
    "quantized_lstm": partial(_quantized, 4),
    "quantized_gru": partial(_quantized, 3),
    "quantized.quantized_lstm_cell_dynamic": partial(_quantized_cell, 4),
    "quantized.quantized_gru_cell_dynamic": partial(_quantized_cell, 3),
    "quantized.quantized_rnn_relu_cell_dynamic": partial(_quantized_cell, 1),
    "quantized.quantized_rnn_tanh_cell_dynamic": partial(_quantized_cell, 1),
}
