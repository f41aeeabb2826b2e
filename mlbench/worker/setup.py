"""Finding a point's class, setting a worker up for it, and building its workload."""

import base64
import contextlib
import functools
import importlib
import inspect
import os
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from mlbench.core.config import Config, arguments, has_process_group
from mlbench.core.contract import Workload
from mlbench.core.errors import UserError
from mlbench.core.locate import locate
from mlbench.core.protocol import ClassInfo, Rank
from mlbench.worker import hooks, ranks
from mlbench.worker.cuda import Cuda, hide_cards
from mlbench.worker.devices import Device, open_device
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision

_DIRECTIVES = ("_target_", "_partial_", "_recursive_", "_convert_")


@dataclass(frozen=True)
class Setup:
    """A point's config, and the objects made from it that outlive the build."""

    config: Config
    pickled: str | None
    device: Device
    precision: Precision
    optimizer: OptimizerFactory | None
    writes_files: bool = True  # of several ranks, only the first does
    # Whether this rank or another wants a further step. All must take the same number.
    any_rank: Callable[[bool], bool] = bool


def configure(config: Config, pickled: str | None, cache: str) -> Setup:
    """Apply the point's threads, TF32 and memory cap to this process, and open its device."""
    device = open_device(config["device"]["type"], config["device"]["index"])
    if config["measure"]["memory_gib"] is not None:
        device.limit(int(config["measure"]["memory_gib"] * 2**30))
    return setup_on(device, config, pickled, cache)


def configure_rank(
    config: Config, pickled: str | None, cache: str, rank: Rank, vote: Callable[[bool], bool]
) -> Setup:
    """`configure`, for one rank of a process group."""
    setup = configure(ranks.as_rank(config, rank), pickled, cache)
    ranks.join_group(rank, setup.device.torch_device)
    return replace(setup, writes_files=rank.index == 0, any_rank=vote)


def setup_on(device: Device, config: Config, pickled: str | None, cache: str) -> Setup:
    """The part of `configure` that asks nothing of the device."""
    _use_cache(cache)
    if config["device"]["threads"] is not None:
        torch.set_num_threads(config["device"]["threads"])
    # The old flags: after a write to the new ones, Inductor's reading of these raises.
    torch.backends.cuda.matmul.allow_tf32 = config["precision"]["tf32"]
    torch.backends.cudnn.allow_tf32 = config["precision"]["tf32"]
    precision = Precision(device.torch_device, **config["precision"])
    optimizer = None if config["optimizer"] is None else OptimizerFactory(config["optimizer"])
    return Setup(config, pickled, device, precision, optimizer)


def _use_cache(cache: str) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}


def tf32_in_use() -> dict[str, bool]:
    """Where TF32 is on now. The workload may have changed what `configure` set."""
    cudnn: Any = torch.backends.cudnn
    if not hasattr(cudnn, "conv"):  # before torch 2.9, which has only the old flags
        matmul = torch.backends.cuda.matmul.allow_tf32
        return {"matmul": matmul, "conv": cudnn.allow_tf32, "rnn": cudnn.allow_tf32}
    return {
        "matmul": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "conv": cudnn.conv.fp32_precision == "tf32",
        "rnn": cudnn.rnn.fp32_precision == "tf32",
    }


def build_workload(setup: Setup) -> Workload:
    """Call the class with its sweep keys, and with the injected arguments that it names."""
    config = setup.config
    seed(config["seed"])  # a module may make tensors as it is imported
    cls = workload_class(config, setup.pickled)
    named = inspect.signature(cls).parameters
    # A class that takes no device still sees the cards, and the probe refuses it if it picks one.
    if "device" in named and not isinstance(setup.device, Cuda):
        hide_cards()
    injected: dict[str, Any] = {
        "device": setup.device.torch_device,
        "precision": setup.precision,
        "compile": config["compile"],
    }
    if has_process_group(config) and "parallel" not in arguments(config):
        injected["parallel"] = config["parallel"]
    if setup.optimizer is not None:
        injected["optimizer"] = setup.optimizer
    seed(config["seed"])
    if config["model"] is not None:
        injected["model"] = _as_argument(config["model"])
    keywords = {key: _as_argument(value) for key, value in arguments(config).items()}
    seed(config["seed"])  # again, so that the inputs do not depend on the model
    return cls(**keywords, **{key: value for key, value in injected.items() if key in named})


def _as_argument(value: Any) -> Any:
    return instantiate(value) if is_target(value) else value


def is_target(node: Any) -> bool:
    return isinstance(node, dict) and "_target_" in node


def instantiate(node: Any, recursive: bool = True) -> Any:
    """The node, with each dict that has a `_target_` replaced by what calling that returns."""
    if isinstance(node, list):
        return [instantiate(item, recursive) for item in node]
    if not isinstance(node, dict):
        return node
    recursive = _flag(node, "_recursive_", recursive)
    if not is_target(node):
        return {key: instantiate(value, recursive) for key, value in node.items()}
    target = locate(str(node["_target_"]), "_target_")
    keywords = {key: value for key, value in node.items() if key not in _DIRECTIVES}
    if recursive:
        keywords = instantiate(keywords)
    positional = keywords.pop("_args_", [])
    if not isinstance(positional, list):
        raise UserError(f"_args_ of {node['_target_']} is {positional!r}. Give a list.")
    if _flag(node, "_partial_", False):
        return functools.partial(target, *positional, **keywords)
    return target(*positional, **keywords)


def _flag(node: dict[str, Any], key: str, default: bool) -> bool:
    value = node.get(key, default)
    if not isinstance(value, bool):
        raise UserError(f"{key} is {value!r}. Give true or false.")
    return value


def seed(value: int) -> None:
    random.seed(value)
    torch.manual_seed(value)
    # A worker does not need NumPy, but the user's code may import it after this.
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random").seed(value)


def workload_class(config: Config, pickled: str | None) -> Any:
    if pickled is not None:
        return pickle.loads(base64.b64decode(pickled))
    return locate(str(config["workload"]["_target_"]), "workload._target_")


def describe_class(cls: Any) -> ClassInfo:
    """The constructor's arguments, and a digest of the file that defines the class."""
    if not callable(getattr(cls, "step", None)):
        raise UserError(
            f"{getattr(cls, '__name__', cls)} is not a class with a step() method. Add one, or "
            "wrap a function that returns a module and a batch in mlbench.training or "
            "mlbench.inference."
        )
    parameters = inspect.signature(cls).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return ClassInfo(
        named=[p.name for p in named],
        required=[p.name for p in named if p.default is p.empty],
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def preflight(cls: Any, config: Config) -> dict[str, Any]:
    """Refuse what can be seen without building. Returns sweep values that the class resolved."""
    seed(config["seed"])
    commit = None
    if config["model"] is not None:
        _validate_model(config["model"])
        commit = _commit_of(config["model"])
    if config["optimizer"] is not None:
        OptimizerFactory(config["optimizer"]).validate()
    injected = {
        "model": config["model"],
        "optimizer": config["optimizer"],
        "compile": config["compile"],
        "sweep": config["sweep"],
    }
    ranks = {"parallel": config.get("parallel")}
    resolved = hooks.preflight(cls, ranks | arguments(config) | injected)
    return resolved | ({"model.commit": commit} if commit else {})


def _commit_of(model: dict[str, Any]) -> str | None:
    """The builder of hub models says which commit a name and a revision stand for."""
    builder = locate(str(model.get("_target_")), "model._target_")
    return builder.resolve_commit(model) if hasattr(builder, "resolve_commit") else None


def _validate_model(model: dict[str, Any]) -> None:
    builder = locate(str(model.get("_target_")), "model._target_")
    values = {key: value for key, value in model.items() if not key.startswith("_")}
    try:
        inspect.signature(builder).bind_partial(**values)
    except TypeError as error:
        raise UserError(f"The model {error}. Remove that key, or correct it.") from error
