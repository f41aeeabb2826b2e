"""Overrides in Hydra's grammar: the axes of a grid, and Hydra's own settings."""

import functools
import itertools
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from mlbench.core.command import names_in
from mlbench.core.config import PRECISION_ALIASES, flatten, show
from mlbench.core.errors import UserError
from mlbench.plan.config_tree import ConfigTree
from mlbench.plan.request import MOST_DEPTH, Axis, ConfigFiles, Override, refuse_too_long, too_deep

# Hydra reads 0012345 and 12e4567 as numbers, and cannot read HEAD~1, main@{1} or ~/venv.
_BARE_NAMES = re.compile(
    r"(\+*(?:env|baseline|baseline\.env)\.(?:revision|python))=([^'\"\s(\[$]+)"
)
_INTERPOLATION = re.compile(r"(\\*)\$\{")
_PLAIN_NUMBER = re.compile(r"[1-9][0-9]*")
_CHOICE = re.compile(r"^choice\((.*)\)$")
_LISTED_VALUE = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\[[^][]*\]|\\.|[^,])+""")
_NESTING = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)
_PARAMS = "hydra.sweeper.params."
_ENV_SET = "hydra.job.env_set."
_LAUNCHERS = ("basic", "submitit_local", "submitit_slurm")
_OWN_LOG = "what a worker prints goes to its point's log.txt, and Hydra's logging is not set up"
_NO_EFFECT = {
    "job.chdir": "workers stay in this directory, so that your paths and imports hold",
    "job.name": "there is no Hydra job to name. Use it in hydra.sweep.dir, or add +tag=NAME",
    "job.id": "points are known by their own ids",
    "job.num": "points are known by their own ids",
    "sweep.subdir": "a point's folder is named by its id, which resuming relies on",
    "sweeper.max_batch_size": "mlbench groups the points itself, to time them in turns",
    "callbacks": "points are timed in turns, so no Hydra job starts or ends",
    "verbose": _OWN_LOG,
    "job_logging": _OWN_LOG,
    "hydra_logging": _OWN_LOG,
    "help": "--help is made from the config tree, not from Hydra's template",
}


def parse(text: str, loader: ConfigLoader | None = None) -> Axis:
    """An override for each of its values. `loader` is what glob() asks for a group's options."""
    if bare := _BARE_NAMES.fullmatch(text):
        names = [name if name == "null" else quoted(name) for name in bare[2].split(",")]
        text = f"{bare[1]}={','.join(names)}"
    parsed = _parse_one(text, loader)
    key = parsed.get_key_element().lstrip("+~")
    prefix = "~" if parsed.is_delete() else "+" if text.startswith("+") else ""
    if not parsed.is_sweep_override():
        return [Override(key, parsed.value(), prefix, text.partition("=")[2])]
    _refuse_other_than_a_grid(text, parsed)
    texts = list(parsed.sweep_string_iterator())
    if key == "precision" and isinstance(parsed.value(), types.Glob):
        texts = [name for name in texts if PRECISION_ALIASES.get(name) not in texts]
    if not texts:
        raise UserError(f"{text} has no values. Give at least one.")
    values = [_value(key, one) for one in texts]
    # Hydra spells each value anew, so that 3.10 would become 3.1.
    listed = _CHOICE.sub(r"\1", text.partition("=")[2])
    typed = [one.strip() for one in _LISTED_VALUE.findall(listed)]
    if "(" not in listed and len(typed) == len(texts):
        texts = typed
    return [Override(key, value, prefix, one) for value, one in zip(values, texts, strict=True)]


def as_typed(override: Override) -> str:
    """As one would type it."""
    if override.prefix == "~":
        return f"~{override.key}"
    text = _value_text(override.value) if override.text is None else override.text
    return f"{override.prefix}{override.key}={text}"


def quoted(text: str) -> str:
    return types.QuotedString(text, types.Quote.single).with_quotes()


def uninterpolated(text: str) -> str:
    """With each ${ kept as text. OmegaConf halves the backslashes before one."""
    return _INTERPOLATION.sub(lambda match: match[1] * 2 + r"\${", text)


def _value(key: str, text: str) -> Any:
    """Hydra's parser would take seconds over a long range."""
    return int(text) if _PLAIN_NUMBER.fullmatch(text) else _parse_one(f"{key}={text}").value()


def _value_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_value_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_value_text, value)) + "]"
    if isinstance(value, str):
        return quoted(value)
    return repr(value) if isinstance(value, float) else show(value)


def _parse_one(text: str, loader: ConfigLoader | None = None) -> types.Override:
    key, equals, typed = text.partition("=")
    if max(itertools.accumulate(_NESTING.get(char, 0) for char in text), default=0) > MOST_DEPTH:
        raise too_deep(key[:80])
    try:
        return OverridesParser.create(loader).parse_overrides([text])[0]
    except HydraException as error:
        if not equals:
            raise UserError(
                f"{text!r} is neither a command nor an override. Write key=value, with no space "
                "around = or after a comma. To measure a command of your own, put -- before it."
            ) from error
        example = shlex.quote(f'{key}="{typed}"')
        raise UserError(
            f"Cannot read {text!r}. Separate values with single commas. If the value is one text "
            f"or path, quote it: {example}"
        ) from error


def _refuse_other_than_a_grid(text: str, parsed: types.Override) -> None:
    key = text.partition("=")[0]
    if not parsed.is_discrete_sweep():
        raise UserError(f"{text} is not a grid. List the values, as in {key}=1,2,4.")
    sweep: Any = parsed.value()
    if not isinstance(sweep, types.RangeSweep):
        return
    if not sweep.step:
        raise UserError(f"{text} has a step of 0. Give another.")
    refuse_too_long(key, math.ceil(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step))
    # Hydra turns a range round by its stop, not by its last value.
    if inner := re.search(r"sort\(.*?(range\([^()]*\))", text):
        meant: Any = list(_parse_one(f"{key}={inner[1]}").sweep_iterator())
        got: Any = list(parsed.sweep_iterator())
        if strays := [a for a in got if not any(math.isclose(a, b, abs_tol=1e-12) for b in meant)]:
            listed = ",".join(map(str, sorted(meant, reverse=sweep.step < 0)))
            raise UserError(
                f"Hydra's sort() turns {inner[1]} into values outside that range, such as "
                f"{strays[0]}. List them instead: {key}={listed}"
            )


def config_tree(files: ConfigFiles, overrides: Sequence[str]) -> ConfigTree:
    paths = [parse(text)[0].value for text in overrides if _key(text) == "hydra.searchpath"]
    return ConfigTree(files, paths[-1] if paths else None)


def hydra_overrides(overrides: Iterable[str], tree: ConfigTree) -> list[str]:
    """Those that go to Hydra as they are."""
    texts = [text for text in overrides if not is_axis(text) and not _is_param(text)]
    for text in texts:
        if len(parse(text, tree.loader)) > 1:
            raise UserError(
                f"{_key(text)} is one of Hydra's own settings, which cannot be swept. Give one "
                "value. If it holds commas, put it in quotes."
            )
    return [text for text in texts if _key(text) != "hydra.searchpath"]


def is_axis(text: str) -> bool:
    return not is_hydras(text) or text.lstrip("+").startswith(_ENV_SET)


def parse_axis(text: str, tree: ConfigTree) -> Axis:
    key = _key(text)
    if key.startswith(_ENV_SET):
        text = f"+env.vars.{key.removeprefix(_ENV_SET)}={text.partition('=')[2]}"
    elif is_hydras(key):
        raise UserError(f"{key} is one of Hydra's own settings, which cannot be swept. Remove it.")
    return parse(text, tree.loader)


def sweeper_params(whole: DictConfig, overrides: Iterable[str], tree: ConfigTree) -> list[str]:
    """hydra.sweeper.params as overrides: the files', and over them the command line's."""
    node: Any = OmegaConf.to_container(whole.hydra.sweeper)
    params = {}
    for key, value in flatten(node["params"] or {}):
        params[key.lstrip("+")] = f"{key}={value if isinstance(value, str) else show(value)}"
    # Hydra would nest a dotted key, and take the commas for a sweep over its own settings.
    for text in filter(_is_param, overrides):
        key = _key(text).removeprefix(_PARAMS)
        if text.startswith("~"):
            if params.pop(key, None) is None:
                raise UserError(f"hydra.sweeper.params has no {key}. It has: {', '.join(params)}.")
            continue
        listed = text.partition("=")[2]
        values = parse(f"{key}={listed}", tree.loader)
        if len(values) == 1 and isinstance(values[0].value, str):
            listed = values[0].value  # without the quotes that Hydra itself needs here
        adds = text.startswith("+") and key.startswith(("sweep.", "env.vars."))
        params[key] = f"{'+' * (adds or params.get(key, '').startswith('+'))}{key}={listed}"
    return list(params.values())


def with_implied(axes: Sequence[Axis], tree: ConfigTree) -> list[Axis]:
    """What goes without saying: +sweep. for a name in a command's braces, and workload=custom."""
    first = {axis[0].key: axis[0].value for axis in axes}
    command = first.get("workload.command")
    names = names_in(command) if isinstance(command, list) else []

    def in_full(one: Override) -> Override:
        if one.prefix == "~":
            return one
        if (name := one.key.removeprefix("sweep.")) in names and f"sweep.{one.key}" not in first:
            return one._replace(key=f"sweep.{name}", prefix="+")
        return one._replace(prefix="+") if command and one.key.startswith("config.") else one

    is_chosen = tree.has_own_primary or first.keys() & {"workload", "experiment", "sweep"}
    custom = [parse("workload=custom")] if "workload._target_" in first and not is_chosen else []
    return [*custom, *(list(map(in_full, axis)) for axis in axes)]


def by_key(axes: Iterable[Axis]) -> dict[str, Axis]:
    """The last word on a key counts, as in Hydra."""
    return {axis[0].key: axis for axis in axes}


def _is_param(text: str) -> bool:
    return _key(text).startswith(_PARAMS)


def _key(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def is_hydras(key: str) -> bool:
    return key.lstrip("+~").startswith(("hydra.", "hydra/"))


def refuse_other_plugins(overrides: Sequence[str], tree: ConfigTree) -> None:
    for key, _, value in (text.lstrip("+").partition("=") for text in overrides):
        if key == "hydra/sweeper" and value != "basic":
            raise UserError(
                f"hydra/sweeper={value} cannot work: mlbench plans the whole grid and its "
                "baselines before it measures. List the values with commas, and remove the sweeper."
            )
        if key == "hydra/launcher" and value not in _LAUNCHERS:
            raise UserError(
                f"hydra/launcher={value} cannot work: its jobs would run at once and disturb each "
                f"other's times. Use one of: {', '.join(_LAUNCHERS)}."
            )
        if key == "hydra/launcher" and value not in tree.options(key):
            raise UserError(
                f"hydra/launcher={value} needs the cluster extra. In the checkout, run: "
                "pip install '.[cluster]'"
            )


def without_effect(whole: DictConfig) -> list[str]:
    """A warning for each such setting that is not at Hydra's default."""
    config: Any = OmegaConf.to_container(whole)
    hydra = config.pop("hydra")
    given, plain = dict(flatten(hydra)), _plain_settings()
    changed = [key for key in given | plain if (given.get(key) or None) != (plain.get(key) or None)]
    users = repr([config, hydra["run"], hydra["sweep"], hydra["launcher"], hydra["job"]])
    return [
        f"hydra.{name} has no effect: {why}."
        for name, why in _NO_EFFECT.items()
        if any(key == name or key.startswith(f"{name}.") for key in changed)
        if not (name == "job.name" and "job.name}" in users)
    ]


@functools.cache
def _plain_settings() -> dict[str, Any]:
    hydra: Any = OmegaConf.to_container(ConfigTree(ConfigFiles()).compose([]).hydra)
    return dict(flatten(hydra))
