"""Saying what was meant by a name, a file or an argument that would have no effect."""

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from mlbench.core.config import (
    GROUPS,
    INJECTED,
    PARALLEL,
    PRECISION_ALIASES,
    Config,
    arguments,
    flatten,
    has_own_setup,
    has_process_group,
)
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import ClassInfo

_OF_MODES = ("tune.", "bisect.", "gate.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [key for key in known if key.rpartition(".")[2] == word.rpartition(".")[2]]
    close = close or difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def unknown_option(group: str, value: str, options: list[str]) -> UserError:
    options = [name for name in options if group != "precision" or name not in PRECISION_ALIASES]
    hint = did_you_mean(value, options)
    if group == "model" and not hint:
        hint = f" For a Hugging Face model, use model=hf model.name={value}."
    if group == "device" and value.startswith("cuda:"):
        hint = f" Use device=cuda device.index={value[5:]}."
    return UserError(
        f"There is no {group} named {value!r}.{hint} The choices are: {', '.join(options)}."
    )


def unknown_key(config: Mapping[str, Any], key: str, choices: Mapping[str, Any]) -> UserError:
    keys = _public_keys(config)
    group = key.partition(".")[0]
    name = key.removeprefix("sweep.")
    # Another mode's keys and a script's changes are meant only by one who names their section.
    own = [
        k for k in keys if not k.startswith((*_OF_MODES, "apply.")) or k.partition(".")[0] == group
    ]
    hint = did_you_mean(key, [*own, *GROUPS, "experiment"])
    if "." not in name and (group == "sweep" or not hint):
        if choices["workload"] == "script":
            applied = f" To have mlbench set it, write apply.{name}=…" * (f"apply.{name}" in keys)
            return UserError(
                f"The command has no {{{name}}}, so {key} would have no effect. Write {{{name}}} "
                f"where its value goes.{applied}"
            )
        if choices["workload"] == "custom":
            return UserError(
                f"{key} is a new key. For your class's argument, write +sweep.{name}=…"
            )
    owner = {"sweep": f"workload={choices['workload']}"}.get(group)
    owner = owner or (f"{group}={choices[group]}" if choices.get(group) else "The config")
    message = f"{owner} has no key {key}.{hint}"
    if siblings := [k.partition(".")[2] for k in keys if k.startswith(f"{group}.")]:
        message += f" The keys under {group} are: {', '.join(siblings)}."
    if group == "apply" and group not in config:
        message += " The apply keys change a script, whose command follows --."
    elif key == "model.name":
        message += " For a Hugging Face model, add model=hf."
    elif group in ("sweep", "workload", "model", "optimizer") and config[group] is not None:
        message += "" if hint else f" To add a key, write +{key}=…"
    elif not hint and not siblings:
        message += " See --help for the keys."
    return UserError(message)


def refuse_misleading_label(config: Mapping[str, Any], key: str) -> None:
    """A free label changes nothing, so it must not look like a setting."""
    known = [*_public_keys(config), *GROUPS, "experiment"]
    known = [k for k in known if "." in key or not k.startswith(_OF_MODES)]
    if "." in key:
        sections = did_you_mean(key.partition(".")[0], config)
        hint = did_you_mean(key, known) or sections if sections else ""
    else:
        hint = did_you_mean(key, [k for k in known if k.rpartition(".")[2] == key])
        hint = hint or did_you_mean(key, [k for k in known if "." not in k])
    if hint:
        raise UserError(
            f"+{key} would only label the rows, and change nothing.{hint} "
            "For a label, choose a name that is unlike the config's keys."
        )


def _public_keys(config: Mapping[str, Any]) -> list[str]:
    return [key for key, _ in flatten(config) if not key.startswith("rules.") and "._" not in key]


def fitted_to_class(point: Point, described: ClassInfo, pinned: Collection[str]) -> Point:
    """The point without a default model or optimizer that its class does not take.

    `pinned` are the keys that the user set.
    """
    _refuse_wrong_arguments(point, described)
    if not has_own_setup(point.config):
        _refuse_unused_injections(point, described, pinned)
    config, choices = copy.deepcopy(point.config), dict(point.choices)
    if has_own_setup(config) and choices["precision"] == "stored":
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


def refuse_settings_out_of_reach(config: Config, pinned: Collection[str]) -> None:
    groups = {key.partition(".")[0] for key in pinned}
    is_set = {name: name in groups for name in ("model", "optimizer")}
    is_set["parallel"] = config.get("parallel") in PARALLEL[1:]
    for name, was_set in is_set.items():
        if was_set:
            raise UserError(
                f"The setting {name} cannot reach a script, which chooses its own. Remove it. If "
                f"the script has an argument for it, sweep that: {name}=a,b -- "
                f"train.py --{name} {{{name}}}"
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
