"""Every private name of torch that mlbench uses. Look here first when a new torch breaks it."""

import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data.dataloader import _BaseDataLoaderIter

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "is_fake",
    "tree_leaves",
    "tree_map_only",
]

DataLoaderIterator = _BaseDataLoaderIter  # the base of what iter(loader) returns
NEXT_INDEX, RESET_PASS = "_next_index", "_reset"  # its methods

LOADER_WORKER_LOOP = "torch.utils.data._utils.worker._worker_loop"
NEXT_FROM_WORKERS = "_MultiProcessingDataLoaderIter._next_data"

BROADCAST_COALESCED = "_broadcast_coalesced"  # in torch.distributed: how DDP sends its weights

# Operators, as a dispatch mode sees them.
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
CPU_ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"
ADDMM_ACTIVATION = "_addmm_activation"
MPS_ATTENTION = "_scaled_dot_product_attention_math_for_mps"
UNFUSED_ATTENTION_SOFTMAX = "_safe_softmax"  # only the math kernel of SDPA calls it
ATTENTION_KERNEL_PREFIX = "_scaled_dot_product_"
MULTI_HEAD_ATTENTION = "_native_multi_head_attention"
ENCODER_LAYER = "_transformer_encoder_layer_fwd"
SPARSE_ADDMM = "_sparse_addmm"
SPARSE_MM_REDUCE = "_sparse_mm_reduce_impl"
GROUPED_MM = "_grouped_mm"
SCALED_GROUPED_MM = "_scaled_grouped_mm"
EUCLIDEAN_DISTANCE = "_euclidean_dist"
CUDNN_RNN = "_cudnn_rnn"
CUDNN_RNN_BACKWARD = "_cudnn_rnn_backward"
MPS_LSTM = "_lstm_mps"
QUANTIZED_PRODUCTS = (
    "_int_mm",
    "_weight_int8pack_mm",
    "_weight_int4pack_mm",
    "_weight_int4pack_mm_for_cpu",
    "_dyn_quant_matmul_4bit",
)

# One operation on each tensor of a list.
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_reciprocal_ = torch._foreach_reciprocal_


def import_compiler() -> None:
    """Import Dynamo, which torch otherwise does on first use, and which takes seconds."""
    importlib.import_module("torch._dynamo.utils")


def compile_without_a_pool() -> None:
    """Or Inductor starts up to 32 processes, even when its cache has every kernel."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if config := sys.modules.get("torch._inductor.config"):  # it has read the variable already
        config.compile_threads = 1  # type: ignore[attr-defined]


def never_compile(package: str) -> None:
    """Have Dynamo run this package's functions as they are, but compile those that they call."""
    importlib.import_module("torch._dynamo.trace_rules").add(package)


def compile_only_inline(function: Any) -> None:
    """Have Dynamo trace through the function, but never compile it as a frame of its own."""
    importlib.import_module("torch._dynamo.eval_frame").skip_code(function.__code__)


def dispatches_to_modes() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.Python)


def compiled_graphs() -> int:
    """How many graphs this process has compiled."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def is_compiled(module: Any) -> bool:
    """By `torch.compile` of it or of its `forward`, or by its own `compile`."""
    has_own_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return has_own_forward or "_orig_mod" in module._modules or bool(module._compiled_call_impl)


def compile_seconds() -> float:
    return float(torch._dynamo.utils.calculate_time_spent()["total_wall_time"])


def record_operators(enabled: bool) -> None:
    """Switch the profiler's operator events on or off. Its memory events go on either way."""
    torch.autograd._enable_record_function(enabled)


next_node_number = torch.autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Autograd numbers its nodes as it makes them. One that accumulates a gradient comes last."""
    return node._sequence_nr()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def has_real_storage(tensor: torch.Tensor) -> bool:
    """False for the wrappers that torch.func and the compiler make."""
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def storage_holders(tensor: torch.Tensor) -> int:
    """How many tensors and other objects refer to its memory, on any thread."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def packed_class(packed: torch.ScriptObject) -> str:
    """The C++ class of an object such as a quantised layer's packed weights."""
    return packed._type().name()  # type: ignore[attr-defined]


def packed_state(packed: torch.ScriptObject) -> object:
    """What pickling would save of it, with its weights unpacked."""
    return packed.__getstate__()


def writes_to(tensor: torch.Tensor) -> int:
    """How often it was changed in place. A tensor made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def forked_after_cuda_started() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


def cpu_has(dtype: str) -> bool:
    """Whether the CPU has hardware for `bf16` or `fp16`."""
    if not torch.backends.mkldnn.is_available():
        return False
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if dtype == "bf16" and is_x86 and not torch.cpu._is_avx512_bf16_supported():
        return False  # oneDNN says yes for any AVX-512, on which it emulates
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported")())


# What a prediction needs.

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
NO_SHAPE_FUNCTION = (UnsupportedOperatorException, NotImplementedError)

# Functions that it replaces.
RUN_BACKWARD = "torch.autograd._engine_run_backward"
START_CUDA = "torch.cuda._lazy_init"
TRUNCATED_NORMAL = "torch.nn.init._no_grad_trunc_normal_"
CHECKPOINT_CHECKS = "torch.utils.checkpoint._allowed_determinism_checks_to_fns"
LOADER_ITERATOR = "torch.utils.data.DataLoader._get_iterator"

# Operators.
READ_SCALAR = "_local_scalar_dense"
UNSAFE_VIEW = "_unsafe_view"
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
SOFTMAXES = ("_softmax", "_log_softmax")
SOFTMAX_BACKWARDS = ("_softmax_backward_data", "_log_softmax_backward_data")
FLASH_BACKWARD = "_scaled_dot_product_flash_attention_backward"
EFFICIENT_BACKWARD = "_scaled_dot_product_efficient_attention_backward"
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
math_attention = torch.ops.aten._scaled_dot_product_attention_math
softmax_kernel = torch.ops.aten._softmax
log_softmax_kernel = torch.ops.aten._log_softmax

without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes
parse_to = torch._C._nn._parse_to  # how Module.to reads its arguments
single_process_iterator = torch.utils.data.dataloader._SingleProcessDataLoaderIter


def storage_at(address: int, size: int) -> Any:
    """A CPU storage that claims these bytes, and owns none."""
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Whether it has no kernel of its own, and only calls other operators."""
    name, has = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name):
        return False
    return has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Its own C++ code. `decompose` prefers the compiler's version, which allocates otherwise."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operators_with_kernel(key: str) -> set[str]:
    names = torch._C._dispatch_get_all_op_names()
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return {n.removeprefix("aten::") for n in names if n.startswith("aten::") and has(n, key)}


@contextmanager
def replaced_kernels(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


def below_cpu_autocast() -> AbstractContextManager[object]:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    return torch._C._ExcludeDispatchKeyGuard(keys)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def default_device_of(function: Any) -> torch.device | None:
    """Where `with torch.device(...)` or `set_default_device` sends this function's result."""
    contexts = importlib.import_module("torch.utils._device")
    return contexts.CURRENT_DEVICE if function in contexts._device_constructors() else None


def has_own_operators(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def in_adafactor() -> bool:
    """Whether torch's Adafactor is updating. It reads norms, but only to scale its step."""
    module = importlib.import_module("torch.optim._adafactor")
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_globals is vars(module) and f.f_code.co_name == "adafactor" for f in frames)


def collectives_so_far() -> int:
    """How many collective calls this process has made, in all its groups."""
    groups = importlib.import_module("torch.distributed.distributed_c10d")._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)
