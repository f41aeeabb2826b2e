"""The `optimizer` that a workload's constructor receives."""

import contextlib
import inspect
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn

from mlbench.errors import UserError

# Keys of an optimizer's YAML that are not arguments of its constructor.
_DESCRIPTION = {"_target_", "_partial_", "_convert_", "_recursive_", "category", "computes_in"}


class OptimizerFactory:
    """Makes the configured optimizer, when called with a module or with parameters."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._path = str(config.get("_target_"))
        self._settings = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in config.items()
            if key not in _DESCRIPTION
        }
        # Weak, so that an optimizer that the workload dropped does not count as live memory.
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, params: nn.Module | Iterable[Any]) -> torch.optim.Optimizer:
        target = self._target()
        if isinstance(params, nn.Module):
            trainable = [param for param in params.parameters() if param.requires_grad]
            if not trainable:
                raise UserError("The model has nothing to train. Set requires_grad on some of it.")
            if not getattr(target, "takes_module", False):
                params = trainable
        optimizer = target(params, **self._settings)
        self._made.add(optimizer)
        return optimizer

    def check(self) -> None:
        """Refuse a target that cannot be imported, and a setting that it lacks or rejects."""
        target = self._target()
        named = _named_settings(target)
        if not _takes_any_keyword(target):
            self._refuse_all_but(named, named)
        for key, value in self._settings.items():
            # Any text is true, so "no" would switch a setting on.
            annotation = str(named[key].annotation) if key in named else ""
            if isinstance(value, str) and "bool" in annotation and "str" not in annotation:
                raise UserError(f"optimizer.{key} is {value!r}. Give true or false.")
        try:
            optimizer = self(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
        except Exception as error:  # libraries raise types of their own
            raise UserError(
                f"{self._path} rejects its settings: {str(error).rstrip('.')}. "
                f"Change one of {self._settings}."
            ) from error
        if not callable(getattr(optimizer, "step", None)):
            raise UserError(f"{self._path} does not make an optimizer. Fix optimizer._target_.")
        self._made.discard(optimizer)
        self._refuse_all_but({*named, *_names_read_by(type(optimizer))}, named)

    def warnings(self) -> list[str]:
        """What the optimizers made so far have to say about the way that they were used."""
        return [text for made in self._made for text in getattr(made, "warnings", list)()]

    def _target(self) -> Any:
        try:
            target = get_object(self._path)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"Cannot import the optimizer {self._path}: {error.__cause__ or error}. "
                "Fix optimizer._target_, or install its package."
            ) from error
        if not callable(target):
            raise UserError(f"{self._path} does not make an optimizer. Fix optimizer._target_.")
        return target

    def _refuse_all_but(self, known: Iterable[str], offered: Iterable[str]) -> None:
        for key in sorted(self._settings.keys() - set(known)):
            raise UserError(
                f"{self._path} has no setting {key!r}. Remove optimizer.{key}, "
                f"or use one of: {', '.join(offered)}."
            )


def _named_settings(target: Any) -> dict[str, inspect.Parameter]:
    after_params = list(inspect.signature(target).parameters.values())[1:]
    return {p.name: p for p in after_params if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _takes_any_keyword(target: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


def _names_read_by(optimizer_class: type) -> set[str]:
    """What can have an effect after `**kwargs`: a parent's argument, or a key the class reads."""
    names: set[str] = set()
    for ancestor in optimizer_class.__mro__:
        if ancestor not in torch.optim.Optimizer.__mro__ and not inspect.isabstract(ancestor):
            names.update(_named_settings(ancestor))
            with contextlib.suppress(OSError, TypeError):  # a class typed at a prompt has no source
                names.update(re.findall(r"""[\[(]["'](\w+)["']""", inspect.getsource(ancestor)))
    return names
