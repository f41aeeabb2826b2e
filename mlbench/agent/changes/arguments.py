"""Changing the arguments with which a script makes its optimizers and its training loader."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mlbench.agent.changes import sites
from mlbench.agent.changes.work import Work
from mlbench.agent.patching import Patcher
from mlbench.core.changes import BATCH_SIZE, LOADER_KEYS, OPTIMIZER, PERSISTENT, PINNED, WORKERS

_KINDS = ("fused", "foreach")  # the faster first
_ORIGIN = "mlbench_origin"
# What DataLoader insists on when it has no workers.
_WITHOUT_WORKERS = {
    "persistent_workers": False,
    "prefetch_factor": None,
    "multiprocessing_context": None,
    "timeout": 0,
}


class Optimizers:
    def __init__(self, work: Work) -> None:
        self._work = work

    def watch(self, patcher: Patcher) -> None:
        kind = self._work.left.get(OPTIMIZER)
        for cls in vars(torch.optim).values() if kind else ():
            is_optimizer = isinstance(cls, type) and issubclass(cls, Optimizer)
            if is_optimizer and kind in inspect.signature(cls).parameters:
                patcher.wrap(cls, "__init__", self._make)

    def ran_with(self) -> dict[str, Any]:
        groups = [group for one in self._work.optimizers for group in one.param_groups]
        kinds = {self._kind(group) for group in groups if "foreach" in group}
        return {OPTIMIZER: next((k for k in _KINDS if k in kinds), "plain")} if kinds else {}

    def _kind(self, options: dict[str, Any]) -> str | None:
        is_default = options.get("foreach") is None and options.get("fused") is None
        by_default = "foreach" if is_default and self._work.device == "cuda" else None
        return next((kind for kind in _KINDS if options.get(kind)), by_default)

    def _make(self, make: Any, optimizer: Optimizer, /, *args: Any, **options: Any) -> None:
        kind = self._work.left.get(OPTIMIZER)
        if kind not in (None, self._kind(options)):
            values = {other: None for other in _KINDS if options.get(other)} | {kind: True}
            self._work.editor.arguments([OPTIMIZER], sites.innermost_site(), optimizer, values)
            options |= values
        make(optimizer, *args, **options)


class Loaders:
    """Which loader trains shows only later. Until a run has shown it, the first is changed.

    A loader's origin is the user's line that makes it.
    """

    def __init__(self, work: Work, origin: str | None) -> None:
        self._work, self._origin = work, origin
        self._origins: dict[int, str] = {}  # by the id of the dataset

    def watch(self, patcher: Patcher) -> None:
        if self._work.left.keys() & LOADER_KEYS:
            patcher.wrap(DataLoader, "__init__", self._make)

    def other_origin(self, training: DataLoader[Any] | None) -> str | None:
        """That of the training loader, if another one was changed in its place."""
        origin = vars(training).get(_ORIGIN) if training is not None else None
        return None if origin == self._origin else origin

    def ran_with(self, training: DataLoader[Any] | None) -> dict[str, Any]:
        if training is None:
            return {}
        ran: dict[str, Any] = {WORKERS: training.num_workers}
        ran[PERSISTENT] = training.persistent_workers
        ran[PINNED] = training.pin_memory and self._work.device == "cuda"
        sampler = getattr(training.batch_sampler, "batch_sampler", training.batch_sampler)
        if size := training.batch_size or getattr(sampler, "batch_size", None):
            ran[BATCH_SIZE] = size
        return ran

    def _make(self, make: Any, loader: DataLoader[Any], /, *args: Any, **options: Any) -> None:
        if not self._work.left.keys() & LOADER_KEYS:
            return make(loader, *args, **options)
        bound = inspect.signature(make).bind(loader, *args, **options)
        bound.apply_defaults()
        site, dataset = sites.innermost_site(), id(bound.arguments["dataset"])
        origin = f"{site.file}:{site.line}" if site else "a library"
        is_users = site is not None and self._work.editor.call_that_makes(site, loader)
        if dataset in self._origins and not is_users:  # a framework copies a loader to shard it
            origin = self._origins[dataset]
        else:
            self._origins.setdefault(dataset, origin)
            self._origin = self._origin or origin
            if origin == self._origin:
                self._change(loader, bound.arguments, site)
        make(*bound.args, **bound.kwargs)
        vars(loader)[_ORIGIN] = origin

    def _change(self, loader: object, given: dict[str, Any], site: sites.Site | None) -> None:
        keys = {key.removeprefix("apply."): key for key in LOADER_KEYS if key in self._work.left}
        wanted = {name: self._work.left[key] for name, key in keys.items()}
        if not (given | wanted)["num_workers"]:
            wanted |= _WITHOUT_WORKERS
        if given["batch_sampler"] is not None or given["batch_size"] is None:
            wanted.pop("batch_size", None)
        values = {name: value for name, value in wanted.items() if given[name] != value}
        changed = [key for name, key in keys.items() if name in values]
        self._work.editor.arguments(changed, site, loader, values, positions=list(given)[1:])
        given |= values
