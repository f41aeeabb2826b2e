"""Fitting a point to its class's constructor, and refusing what would have no effect."""

import copy
from collections.abc import Collection
from dataclasses import replace

from mlbench.core.config import INJECTED, PARALLEL, arguments, has_own_setup, has_process_group
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import ClassInfo
from mlbench.plan.mistakes import did_you_mean


def fitted_to_class(point: Point, described: ClassInfo, pinned: Collection[str]) -> Point:
    """The point without a default model or optimizer that its class does not take.

    `pinned` are the keys that the user set.
    """
    _refuse_wrong_arguments(point, described)
    if has_own_setup(point.config):
        _refuse_settings_out_of_reach(point, pinned)
    _refuse_unused_injections(point, described, pinned)
    config, choices = copy.deepcopy(point.config), dict(point.choices)
    if has_own_setup(config):
        config["precision"] = {"weights": None, "autocast": None, "tf32": False}
        choices["precision"] = None
    if "model" not in described.named:
        config["model"] = choices["model"] = None
    if "optimizer" not in described.named:
        config["optimizer"] = choices["optimizer"] = None
    return replace(point, config=config, choices=choices)


def refuse_labels_named_as_arguments(
    point: Point, named: Collection[str], labels: list[str]
) -> None:
    for label in labels:
        if label in named:
            raise UserError(
                f"+{label} would only label the rows, and not reach {point.target}. "
                f"Did you mean +sweep.{label}?"
            )


def _refuse_wrong_arguments(point: Point, described: ClassInfo) -> None:
    given = arguments(point.config)
    own = [name for name in described.named if name not in INJECTED]
    unknown = [key for key in given if key not in own]
    if unknown and not described.takes_any:
        raise UserError(
            f"{point.target} takes no argument {unknown[0]!r}, so it would have no effect."
            f"{did_you_mean(unknown[0], own)} It takes: {', '.join(own) or 'no sweep keys'}."
        )
    for key in described.required:
        if key == "parallel" and key not in given:
            if not has_process_group(point.config):
                raise UserError(
                    f"{point.target} needs the argument 'parallel'. Add +sweep.parallel=…, or "
                    "device.count=… if it is for mlbench's ranks."
                )
        elif key not in given and key not in INJECTED:
            raise UserError(f"{point.target} needs the argument {key!r}. Add +sweep.{key}=…")
        if key in ("model", "optimizer") and point.config.get(key) is None:
            raise UserError(f"{point.target} needs the argument {key!r}. Choose one with {key}=…")


def _refuse_settings_out_of_reach(point: Point, pinned: Collection[str]) -> None:
    groups = {key.partition(".")[0] for key in pinned}
    is_set = {name: name in groups for name in ("precision", "model", "optimizer")}
    is_set["parallel"] = point.config.get("parallel") in PARALLEL[1:]
    for name, was_set in (is_set | {"compile": bool(point.config["compile"])}).items():
        if was_set:
            raise UserError(
                f"The setting {name} cannot reach a script, which chooses its own. Remove it. If "
                f"the script has an argument for it, sweep that: +sweep.choice=a,b -m -- "
                f"train.py --{name} {{choice}}"
            )


def _refuse_unused_injections(point: Point, described: ClassInfo, pinned: Collection[str]) -> None:
    config, groups = point.config, {key.partition(".")[0] for key in pinned}
    precision = config["precision"]
    needs_class = {
        "device": not point.device_kind.is_host,
        "precision": precision["weights"] != "fp32" or precision["autocast"] is not None,
        "compile": bool(config["compile"]),
        "model": config["model"] is not None and "model" in groups,
        "optimizer": config["optimizer"] is not None and "optimizer" in groups,
    }
    takes_parallel = "parallel" in described.named and "parallel" not in arguments(config)
    if config.get("parallel") in PARALLEL[1:] and not takes_parallel:
        raise UserError(
            f"{point.target} takes no `parallel` argument from mlbench, so parallel="
            f"{config['parallel']} would have no effect. Remove the setting, or add the argument "
            "to the constructor and use it."
        )
    for name in INJECTED:
        if needs_class[name] and name not in described.named:
            raise UserError(
                f"{point.target} takes no `{name}` argument, so setting {name} would have no "
                "effect. Remove the setting, or add the argument to the constructor and use it."
            )
