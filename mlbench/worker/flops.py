"""Floating-point operations in a step: matrix products, convolutions and attention.

A multiply-add counts as two. Attention counts in full, causal or not, and its backward pass
includes recomputing the scores. Element-wise work and norms are left out, as is usual.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from mlbench.core.protocol import Flops
from mlbench.worker import flop_formulas
from mlbench.worker import torch_private as private
from mlbench.worker.torch_private import HigherOrderOperator, TorchDispatchMode

_FORMULAS = flop_formulas.FORMULAS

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
    with (
        torch.compiler.set_stance("force_eager"),
        _Counter() as counter,
        triton_launches() as packages,
    ):
        for _ in range(steps):
            step()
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
