"""Refusing the values that a config alone shows to be wrong."""

import contextlib
import sys
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from mlbench.core.command import GUARDS, STEP_KINDS, STEP_LINE, names_in
from mlbench.core.config import INJECTED, PARALLEL, Config, has_own_setup, select, show
from mlbench.core.device_kinds import CARD_GIB, KINDS, card_named
from mlbench.core.errors import UserError
from mlbench.plan.mistakes import did_you_mean


class Allowed(NamedTuple):
    """The values that a key takes, as a type and in words."""

    type: Any
    words: str

    def or_null(self) -> "Allowed":
        return Allowed(self.type | None, f"{self.words}, or null")


def _whole(least: int, most: int | None = None) -> Allowed:
    words = f"a whole number from {least}" + ("" if most is None else f" to {most}")
    return Allowed(Annotated[int, Meta(ge=least, le=most)], words)


def _one_of(*values: Any) -> Allowed:
    return Allowed(Literal[values], f"one of: {', '.join(map(show, values))}")


_FINITE = Meta(le=sys.float_info.max)
POSITIVE = Allowed(Annotated[float, Meta(gt=0), _FINITE], "a number above 0")
FROM_ZERO = Allowed(Annotated[float, Meta(ge=0), _FINITE], "a number from 0")
_FLAG = _one_of(False, True)
_COMPILE_MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_MOST_RANKS = 64  # more than one node has GPUs
_TOP_KEYS = {
    "seed": _whole(0, 2**32 - 1),
    "compile": _one_of(False, True, *_COMPILE_MODES, None),
    "parallel": _one_of(*PARALLEL, None),
}
_SECTIONS = {
    "measure": {
        "seconds": POSITIVE,
        "interval": FROM_ZERO,
        "timeout": POSITIVE,
        "memory_gib": POSITIVE.or_null(),
        "sets": _whole(1).or_null(),
        "steps": _whole(1).or_null(),
        "warmup": _whole(0).or_null(),
        "profile": _FLAG,
    },
    "device": {
        "type": _one_of("auto", *sorted(KINDS)),
        "index": _whole(0),
        "count": _whole(1, _MOST_RANKS),
        "threads": _whole(1, 4096).or_null(),
        "card": _one_of(*CARD_GIB, None),
    },
    "precision": {
        "weights": _one_of("fp32", "bf16", "fp16", None),
        "autocast": _one_of(None, "bf16", "fp16"),
        "tf32": _FLAG,
    },
}
_APPLY = {
    "optimizer": _one_of("fused", "foreach", None),
    "num_workers": _whole(0, 1024).or_null(),
    "batch_size": _whole(1).or_null(),
    **dict.fromkeys(["persistent_workers", "pin_memory", "channels_last"], _FLAG.or_null()),
    **dict.fromkeys(["cudnn_benchmark", "checkpointing", "detect_anomaly"], _FLAG.or_null()),
}


def validated(config: Any) -> Config:
    """The config, with each whole number that was typed as 1e6 turned into an int."""
    if "measure" not in config and "rules" not in config:
        raise UserError(
            "The primary config lacks mlbench's keys. Start it with: defaults: [mlbench, _self_]"
        )
    for section in (*_SECTIONS, "workload", "sweep", "rules"):
        if not isinstance(config.get(section), dict):
            raise UserError(f"{section} must hold keys, as in {section}.key=value. See --help.")
    config["device"].setdefault("count", 1)  # a user's own files may leave these out
    config.setdefault("parallel", None)
    config["device"]["card"] = card_named(config["device"].get("card"))
    for section, keys in _SECTIONS.items():
        validate_section(section, config[section], keys)
    for key, allowed in _TOP_KEYS.items():
        _convert(config, key, allowed)
    try:
        msgspec.convert(config, Config)
    except msgspec.ValidationError as error:
        raise UserError(f"The config is not valid: {error}. Correct that key.") from error
    _validate_arguments(config)
    _validate_variables(select(config, "env.vars", {}))
    _validate_revision(config)
    _validate_python(select(config, "env.python"))
    return config


def validate_section(section: str, node: dict[str, Any], keys: dict[str, Allowed]) -> None:
    if unknown := [key for key in node if key not in keys]:
        raise UserError(
            f"There is no {section}.{unknown[0]}.{did_you_mean(unknown[0], keys)} "
            f"The keys under {section} are: {', '.join(keys)}."
        )
    for key, allowed in keys.items():
        _convert(node, key, allowed, f"{section}.")


def _validate_revision(config: Any) -> None:
    revision = select(config, "env.revision")
    if revision is None and select(config, "env.commit") is not None:
        raise UserError("env.commit is filled in by mlbench. Choose one with env.revision.")
    build = select(config, "env.build")
    if build is not None and (revision is None or not isinstance(build, str)):
        raise UserError(
            "env.build is one shell command, which runs in the copy of each env.revision. Give "
            "both, as in env.revision=main,worktree env.build=make."
        )
    if revision is not None and not (isinstance(revision, str) and revision.isprintable()):
        raise UserError(
            f"env.revision is {show(revision)}. Give a branch, a tag, a commit or worktree as "
            "text, in quotes if it looks like a number."
        )


def _validate_python(python: Any) -> None:
    if python is not None and not (isinstance(python, str) and python and python.isprintable()):
        raise UserError(
            f"env.python is {show(python) or 'empty'}. Give an environment's folder, its "
            "bin/python, or a name on PATH such as python3.12."
        )


def _validate_variables(variables: Any) -> None:
    if not isinstance(variables, dict):
        raise UserError("env.vars must hold keys, as in +env.vars.NAME=value.")
    for name, value in variables.items():
        if isinstance(value, dict | list) or "=" in str(name) or "\0" in f"{name}{value}":
            raise UserError(
                f"env.vars.{name} is {show(value)}. Give one value, in quotes if need be."
            )


def _validate_arguments(config: Any) -> None:
    if not isinstance(config["workload"].get("_target_"), str):
        raise UserError("The workload names no class. Give workload._target_=my_module.Train.")
    for section in ("sweep", "workload"):
        taken = [key for key in config[section] if key in INJECTED]
        if taken and not has_own_setup(config):
            raise UserError(
                f"{section}.{taken[0]} has the name of a setting that mlbench passes itself. Use "
                f"{taken[0]}=… for that setting, or give your argument another name."
            )
        for key, rule in config["rules"]["allowed"].items():
            if key in config[section]:
                _convert(config[section], key, _from_rule(rule), f"{section}.")
    if has_own_setup(config):
        _validate_command(config["workload"], config["sweep"])
        _validate_changes(config)
    elif twice := [key for key in config["sweep"] if key in config["workload"]]:
        raise UserError(
            f"sweep.{twice[0]} and workload.{twice[0]} are the same argument. Remove one."
        )


def _validate_command(workload: dict[str, Any], sweep: dict[str, Any]) -> None:
    if not isinstance(workload["command"], list):
        raise UserError("workload.command must be a list of words. Put the command after --.")
    for key, allowed in {"guard": _one_of(*GUARDS), "network": _FLAG}.items():
        if key in workload:
            _convert(workload, key, allowed, "workload.")
    step = workload.get("step")
    if step is not None and step not in STEP_KINDS and not STEP_LINE.fullmatch(str(step)):
        raise UserError(
            f"workload.step is {show(step)}. Give one of {', '.join(STEP_KINDS)}, or a line of "
            "the loop, as in train.py:42."
        )
    used = names_in(workload["command"])
    if unused := [key for key in sweep if key not in used]:
        strays = [f"{{{name}}}" for name in used if name not in sweep]
        hint = f" It has {', '.join(strays)}, which no sweep key fills." if strays else ""
        raise UserError(
            f"The command never uses sweep.{unused[0]}, so it would have no effect. Write "
            f"{{{unused[0]}}} where its value goes.{hint}"
        )


def _validate_changes(config: Any) -> None:
    if "apply" in config:
        validate_section("apply", config["apply"], _APPLY)
    file, values = config["workload"].get("config"), config.get("config")
    if values and not isinstance(file, str):
        raise UserError(
            "A config key replaces a value in the script's own file. Name that file, as in "
            "workload.config=configs/small.yaml."
        )
    if values and config["workload"].get("guard") == "none":
        raise UserError(
            f"With workload.guard=none, the edited copy would replace your {file}. Remove that key."
        )


def _from_rule(rule: dict[str, Any]) -> Allowed:
    """From an entry of `rules.allowed`."""
    allowed = _one_of(*rule["one_of"]) if "one_of" in rule else _whole(rule["min"], rule.get("max"))
    return allowed.or_null() if rule.get("optional") else allowed


def _convert(node: dict[str, Any], key: str, allowed: Allowed, prefix: str = "") -> None:
    given = value = node.get(key, "missing")
    if isinstance(given, str) and allowed.type not in (str, str | None):
        with contextlib.suppress(ValueError):  # a number in quotes
            value = float(given)
    is_whole = isinstance(value, float) and value.is_integer()
    try:
        converted = msgspec.convert(int(value) if is_whole else value, allowed.type)
    except msgspec.ValidationError:
        is_quoted = isinstance(given, str) and given.lower() in ("true", "false", "null")
        said = f'the text "{given}", because of its quotes' if is_quoted else show(given) or "empty"
        raise UserError(f"{prefix}{key} is {said}. Give {allowed.words}.") from None
    if type(converted) is int or value is not given:
        node[key] = converted
