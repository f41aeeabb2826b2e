"""Stand-ins for the parts of torch and transformers that reach memory without an operator."""

import importlib.machinery
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mlbench.core.errors import COMPILED
from mlbench.worker import torch_private as private
from mlbench.worker.estimate.hollow import HollowMode
from mlbench.worker.estimate.refusal import needs_values, refuse

_READERS = (
    *("tolist", "numpy", "__dlpack__", "__reduce_ex__", "__repr__", "apply_", "share_memory_"),
    *("__float__", "__int__", "__index__", "__bool__"),  # torch.tensor calls them below any mode
)

_MODELING = "transformers.modeling_utils"


@contextmanager
def stand_ins(hollow: HollowMode, modes: list[AbstractContextManager[Any]]) -> Iterator[None]:
    def guarded(read: Any) -> Any:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with private.without_function_modes():
                if not hollow.entry_of(tensor).known:
                    needs_values()
                with private.without_dispatch_modes():
                    return read(tensor, *args, **kwargs)

        return method

    start, detect_anomalies = threading.Thread.start, torch.set_anomaly_enabled

    def start_in_modes(thread: Any) -> None:
        thread.run = _within(modes, thread.run)  # a mode holds for one thread only
        start(thread)

    replacements = {f"torch.Tensor.{name}": guarded(getattr(Tensor, name)) for name in _READERS}
    replacements |= {
        "torch.Tensor.__deepcopy__": _deep_copy,
        "torch.compile": _compile,
        "torch.set_anomaly_enabled": lambda is_on, finds_nan=True: detect_anomalies(is_on, False),
        "torch.save": lambda *args, **kwargs: needs_values(),
        "threading.Thread.start": start_in_modes,
        private.TRUNCATED_NORMAL: _truncated_normal,
        private.LOADER_ITERATOR: _loader_iterator,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        yield


def _within(modes: list[AbstractContextManager[Any]], run: Callable[[], None]) -> Any:
    def run_within() -> None:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            run()

    return run_within


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _truncated_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's own draws again until it has seen that every value is in range."""
    with torch.no_grad():
        return tensor.normal_()


def _loader_iterator(loader: Any) -> Any:
    """In this process, since no hollow tensor can be sent from another."""
    loader.num_workers, loader.timeout, loader.pin_memory = 0, 0, False
    return private.single_process_iterator(loader)


def _compile(model: Any = None, *, disable: bool = False, **options: Any) -> Any:
    if model is None:
        return lambda function: _compile(function, disable=disable)
    if disable:
        return model
    if isinstance(model, nn.Module):
        refuse(f"compiles a module. {COMPILED}")

    @wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> None:  # libraries compile much that never runs
        refuse(f"calls a compiled function. {COMPILED}")

    return compiled


@contextmanager
def without_checkpoints(notes: set[str]) -> Iterator[None]:
    """Have `from_pretrained` build its model from the config, and read no weights."""

    def from_pretrained(cls: Any, name: Any, *args: Any, **options: Any) -> Any:
        return _from_config(cls, name, args, options, notes)

    with ExitStack() as stack:

        def replace(module: ModuleType) -> None:
            method = classmethod(from_pretrained)
            stack.enter_context(patch.object(module.PreTrainedModel, "from_pretrained", method))

        if _MODELING in sys.modules:
            replace(sys.modules[_MODELING])
        else:
            finder = _AfterImport(replace)
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    """Importing transformers takes seconds, which a workload that has no use for it is spared."""

    def __init__(self, then: Callable[[ModuleType], None]) -> None:
        self._then = then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _MODELING and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = exec_module
        return spec


def _from_config(cls: Any, name: Any, args: Any, options: dict[str, Any], notes: set[str]) -> Any:
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    config = options.pop("config", None)
    attention = options.pop("attn_implementation", None)
    if not hasattr(config, "to_dict"):
        config, options = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **options
        )
    if options.get("quantization_config") or getattr(config, "quantization_config", None):
        refuse("loads a quantised model, whose kernels an estimate cannot follow.")
    is_old = sys.modules["transformers"].__version__.startswith("4.")
    if dtype is None and is_old:
        dtype = torch.float32  # the default became the stored dtype in version 5
    if dtype in (None, "auto"):
        dtype = getattr(config, "dtype", None) or vars(config).get("torch_dtype")
        if dtype is None:
            notes.add(f"the config of {name} names no dtype, so its weights are taken to be fp32")
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32
    if args:
        refuse("passes a model arguments beside its config, which an estimate cannot follow.")
    chosen = {"torch_dtype" if is_old else "dtype": dtype}
    chosen |= {"attn_implementation": attention} if attention else {}
    model = cls._from_config(config, **chosen).eval()
    if (placement := options.get("device_map")) is not None:
        model.to(_one_device(placement))
    if options.get("output_loading_info"):
        return model, {f"{kind}_keys": [] for kind in ("missing", "unexpected", "mismatched")}
    return model


def _one_device(placement: Any) -> Any:
    if isinstance(placement, dict):
        if len(set(placement.values())) > 1:
            refuse("spreads a model over several devices, and an estimate is for one.")
        placement = next(iter(placement.values()))
    if placement in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    return f"cuda:{placement}" if isinstance(placement, int) else placement
