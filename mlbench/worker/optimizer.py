"""The `optimizer` that a constructor receives, and the check that its settings take effect."""

import contextlib
import inspect
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from mlbench.core.errors import UserError
from mlbench.core.locate import locate

TRIAL_STEPS = 16  # some optimizers only gather statistics for their first ten

MakeOptimizer = Callable[[nn.Module, Mapping[str, Any]], Any]
# Keys of an optimizer's YAML that are not arguments of its constructor.
_DESCRIPTION = {"_target_", "_partial_", "_convert_", "_recursive_", "category", "computes_in"}


def named_settings(target: Any) -> list[str]:
    after_params = list(inspect.signature(target).parameters.values())[1:]
    return [p.name for p in after_params if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def takes_any_keyword(target: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


def inherited_settings(optimizer_class: type) -> set[str]:
    """The arguments that the class and its parents name, which `**kwargs` may reach."""
    names: set[str] = set()
    for ancestor in optimizer_class.__mro__:
        if ancestor not in torch.optim.Optimizer.__mro__ and not inspect.isabstract(ancestor):
            names.update(named_settings(ancestor))
    return names


def switches(target: Any) -> list[str]:
    """The arguments whose type allows a `bool` and no `str`."""
    try:
        hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError):  # annotations that only a type checker can read
        return []
    types = {name: typing.get_args(hint) or (hint,) for name, hint in hints.items()}
    return [name for name, allowed in types.items() if bool in allowed and str not in allowed]


def trial_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def settings_read(make: MakeOptimizer, settings: Mapping[str, Any]) -> set[str]:
    """The settings that the optimizer asks for by name, as it is made and as it steps."""
    # A second trial, since a setting may be read only when another is switched on.
    switched_on = {key: True if value is False else value for key, value in settings.items()}
    return _read_in_trial(make, settings) | _read_in_trial(make, switched_on)


def _read_in_trial(make: MakeOptimizer, settings: Mapping[str, Any]) -> set[str]:
    keys, model = [_WatchedKey(key) for key in settings], trial_model()
    # An optimizer that fails here may still suit a workload. What it read until then counts.
    with contextlib.suppress(Exception):
        optimizer = make(model, dict(zip(keys, settings.values(), strict=True)))
        parameters = list(model.parameters())
        for _ in range(TRIAL_STEPS):
            loss = model(torch.ones(2, 2)).square().mean()
            # With their graph, which second-order methods need.
            gradients = torch.autograd.grad(loss, parameters, create_graph=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    return {str(key) for key in keys if key.was_read}


class _WatchedKey(str):
    """A keyword that notes when code asks for it by name, as in `group.get("cautious")`.

    Many optimizers copy all of `**kwargs` into their groups, so a typo turns up there too.
    A copy passes this same object on, whereas a look-up by name has to compare with it.
    """

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        equal = str.__eq__(self, other) is True
        self.was_read |= equal and other is not self
        return equal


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
        optimizer = self._make(params, self._settings)
        self._made.add(optimizer)
        return optimizer

    def validate(self) -> None:
        """Refuse a target that cannot be imported, and a setting that it lacks or rejects."""
        target = self._target()
        named = named_settings(target)
        unnamed = sorted(self._settings.keys() - set(named))
        if unnamed and not takes_any_keyword(target):
            raise self._no_such_setting(unnamed[0], named)
        for key in switches(target):
            if isinstance(self._settings.get(key), str):  # any text is true, even "no"
                raise UserError(f"optimizer.{key} is {self._settings[key]!r}. Give true or false.")
        try:
            optimizer = self._make(trial_model(), self._settings)
        except Exception as error:  # libraries raise types of their own
            raise UserError(
                f"{self._path} rejects its settings: {str(error).rstrip('.')}. "
                f"Change one of {self._settings}."
            ) from error
        if not callable(getattr(optimizer, "step", None)):
            raise UserError(f"{self._path} does not make an optimizer. Fix optimizer._target_.")
        unknown = set(unnamed) - inherited_settings(type(optimizer))
        if unknown:
            unknown -= settings_read(self._make, self._settings)
        if unknown:
            raise self._no_such_setting(min(unknown), named)

    def warnings(self) -> list[str]:
        """What the optimizers made so far have to say about the way that they were used."""
        return [text for made in self._made for text in getattr(made, "warnings", list)()]

    def _make(self, params: nn.Module | Iterable[Any], settings: Mapping[str, Any]) -> Any:
        target = self._target()
        if isinstance(params, nn.Module):
            trainable = [param for param in params.parameters() if param.requires_grad]
            if not trainable:
                raise UserError("The model has nothing to train. Set requires_grad on some of it.")
            if not getattr(target, "takes_module", False):
                params = trainable
        return target(params, **settings)

    def _target(self) -> Any:
        try:
            return locate(self._path, "optimizer._target_")
        except UserError as error:
            raise UserError(f"Cannot import the optimizer. {error}") from error
        except Exception as error:  # its module may raise anything
            raise UserError(
                f"Cannot import the optimizer {self._path}: {error}. "
                "Fix optimizer._target_, or install its package."
            ) from error

    def _no_such_setting(self, key: str, offered: Iterable[str]) -> UserError:
        return UserError(
            f"{self._path} has no setting {key!r}. Remove optimizer.{key}, "
            f"or use one of: {', '.join(offered)}."
        )
