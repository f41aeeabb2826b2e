"""Refusing the values that a config alone shows to be wrong."""

import math
from typing import Any, NoReturn

from mlbench.errors import UserError
from mlbench.plan.compose import did_you_mean
from mlbench.point import SETTINGS, show

_POSITIVE = {"positive": True}
_FLAG = {"one_of": [False, True]}
_COMPILE_MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_RULES: dict[str, dict[str, dict[str, Any]]] = {
    "measure": {
        "seconds": _POSITIVE,
        "interval": _POSITIVE | {"zero": True},
        "timeout": _POSITIVE,
        "memory_gib": _POSITIVE | {"optional": True},
        "sets": {"min": 1, "optional": True},
        "steps": {"min": 1, "optional": True},
        "warmup": {"min": 0, "optional": True},
        "profile": _FLAG,
    },
    "device": {
        "type": {"one_of": ["auto", "cpu", "cuda", "mps"]},
        "index": {"min": 0},
        "threads": {"min": 1, "max": 4096, "optional": True},
    },
    "precision": {
        "weights": {"one_of": ["fp32", "bf16", "fp16", None]},
        "autocast": {"one_of": [None, "bf16", "fp16"]},
        "tf32": _FLAG,
    },
}


def validate(config: dict[str, Any]) -> None:
    """Also turns a whole number typed as 1e6 into an int."""
    for section in (*_RULES, "workload", "sweep", "rules"):
        if not isinstance(config.get(section), dict):
            raise UserError(f"{section} must hold keys, as in {section}.key=value. See --help.")
    for section, rules in _RULES.items():
        for key in config[section].keys() - rules.keys():
            raise UserError(
                f"There is no {section}.{key}.{did_you_mean(key, rules)} The keys under {section} "
                f"are: {', '.join(rules)}."
            )
        for key, rule in rules.items():
            _check(config[section], key, rule, f"{section}.")
    _check(config, "seed", {"min": 0, "max": 2**32 - 1})
    _check(config, "compile", {"one_of": [False, True, *_COMPILE_MODES]})
    if not isinstance(config["workload"].get("_target_"), str):
        raise UserError("The workload names no class. Give workload._target_=my_module.Train.")
    for section in ("sweep", "workload"):
        for key in config[section].keys() & set(SETTINGS):
            raise UserError(
                f"{section}.{key} has the name of a setting that mlbench passes itself. "
                f"Use {key}=… for that setting, or give your argument another name."
            )
        for key in config[section].keys() & config["rules"]["allowed"].keys():
            _check(config[section], key, config["rules"]["allowed"][key], f"{section}.")
    for key in config["sweep"].keys() & config["workload"].keys():
        raise UserError(f"sweep.{key} and workload.{key} are the same argument. Remove one.")


def _check(node: dict[str, Any], key: str, rule: dict[str, Any], prefix: str = "") -> None:
    value = node.get(key, "missing")

    def refuse(wanted: str) -> NoReturn:
        wanted += ", or null" if rule.get("optional") else ""
        raise UserError(f"{prefix}{key} is {show(value) or 'empty'}. Give {wanted}.")

    if value is None and rule.get("optional"):
        return
    if "one_of" in rule:
        if not any(value == one and type(value) is type(one) for one in rule["one_of"]):
            refuse(f"one of: {', '.join(map(show, rule['one_of']))}")
        return
    is_number = type(value) in (int, float) and math.isfinite(value)
    if "positive" in rule:
        if not is_number or value < 0 or (value == 0 and not rule.get("zero")):
            refuse("a number from 0" if rule.get("zero") else "a number above 0")
    elif is_number and value == int(value) and rule["min"] <= value <= rule.get("max", math.inf):
        node[key] = int(value)
    else:
        refuse(
            f"a whole number from {rule['min']}" + (f" to {rule['max']}" if "max" in rule else "")
        )
