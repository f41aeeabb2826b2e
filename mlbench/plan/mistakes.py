"""Saying what was meant by a name that the config lacks, or by a file that does nothing."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.plugins.config_source import ConfigResult

from mlbench.core.config import GROUPS, PRECISION_ALIASES, flatten
from mlbench.core.errors import UserError

# Keys that only make sense at the top of the config, by the group whose file holds them.
_TOP_LEVEL_KEYS = {"workload": {"workload", "rules"}, "sweep": {"sweep", "hydra"}}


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
    hint = did_you_mean(key, [*keys, *GROUPS, "experiment"])
    owner = {"sweep": f"workload={choices['workload']}"}.get(group)
    owner = owner or (f"{group}={choices[group]}" if choices.get(group) else "The config")
    message = f"{owner} has no key {key}.{hint}"
    if siblings := [k.partition(".")[2] for k in keys if k.startswith(f"{group}.")]:
        message += f" The keys under {group} are: {', '.join(siblings)}."
    if key == "model.name":
        message += " For a Hugging Face model, add model=hf."
    elif group in ("sweep", "workload", "model", "optimizer") and config[group] is not None:
        message += "" if hint else f" To add a key, write +{key}=…"
    elif not hint and not siblings:
        message += " See --help for the keys."
    return UserError(message)


def refuse_misleading_label(config: Mapping[str, Any], key: str) -> None:
    """A free label changes nothing, so it must not look like a setting."""
    known = [*_public_keys(config), *GROUPS, "experiment"]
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


def refuse_misplaced_file(group: str, option: str, file: ConfigResult) -> None:
    """Hydra reads the package line only at the very top, and else nests the file in its group."""
    if file.header["package"] is not None:
        return
    keys: Any = file.config
    if group == "experiment" or _TOP_LEVEL_KEYS.get(group, set()) & set(keys):
        raise missing_package_line(f"{group}/{option}.yaml")


def missing_package_line(file: str) -> UserError:
    return UserError(
        f"{file} would do nothing, since its first line is not `# @package _global_`. Put that "
        "line first, with no comment, `---` or byte-order mark before it."
    )


def _public_keys(config: Mapping[str, Any]) -> list[str]:
    return [key for key, _ in flatten(config) if not key.startswith("rules.") and "._" not in key]
