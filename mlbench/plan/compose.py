"""One config from a list of overrides. Hydra composes it; this file words what it is handed."""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlbench.core.config import GROUPS, PRECISION_ALIASES, flatten, select
from mlbench.core.errors import UserError
from mlbench.plan import mistakes
from mlbench.plan.config_tree import ConfigTree, as_current_job
from mlbench.plan.grammar import as_typed, quoted, uninterpolated
from mlbench.plan.request import Override, refuse_too_deep

Choices = dict[str, Any]
OUR_GROUPS = (*GROUPS, "sweep", "experiment")
_OPTIONAL_GROUPS = ("model", "optimizer", "experiment")


class Composer:
    """`hydra_overrides` are those of Hydra's own settings, which every config shares."""

    def __init__(self, tree: ConfigTree, hydra_overrides: Sequence[str] = ()) -> None:
        self.tree, self._hydra_overrides = tree, hydra_overrides
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._resolved: dict[str, tuple[dict[str, Any], Choices]] = {}
        self._resolver_cache = OmegaConf.create()  # so that ${now:…} is one moment for all

    def groups_only(self, values: Iterable[Override]) -> DictConfig:
        """With the `hydra` node. The caller must not change it."""
        return self._compose(self._group_overrides(values))

    def whole(self, values: Sequence[Override], lenient: Collection[str] = ()) -> DictConfig:
        """With the `hydra` node, and unresolved. Keys that the `lenient` groups lack are ignored.

        The caller must not change it.
        """
        base = self.groups_only(values)
        keyed = [
            override
            for override in last_of_each_key(values)
            if not self.tree.is_group(override.key)
            if override.key.partition(".")[0] not in lenient or _has(base, override.key)
        ]
        self._refuse_unknown_keys(base, keyed)
        groups = self._group_overrides(values)
        typed = [one for one in keyed if one.text is not None]
        # Composing is slow, so configs that differ only in numbers are copies of one with zeros.
        numbers = [one for one in typed if _is_lone_number(one, keyed)]
        zeroed = [one._replace(value=0, text="0") if one in numbers else one for one in typed]
        config = self._compose([*groups, *_for_hydra(zeroed)])
        if later := [*numbers, *(one for one in keyed if one.text is None)]:
            config = copy.deepcopy(config)
            config.hydra.overrides.task = [*groups, *_for_hydra(typed)]
            for key, value, *_ in later:
                OmegaConf.update(config, key, value, force_add=True)
        return config

    def compose(
        self, values: Sequence[Override], lenient: Collection[str] = ()
    ) -> tuple[dict[str, Any], Choices]:
        """The resolved config, and the option chosen in each group."""
        asked = repr((last_of_each_key(values), sorted(lenient)))
        if asked not in self._resolved:
            whole = self.whole(values, lenient)
            config = {"model": None, "optimizer": None, "sweep": {}} | self.resolve(whole, values)
            refuse_too_deep("The config", config)
            if isinstance(config.get("rules"), dict):
                config["rules"].pop("choices", None)
            if variables := self._env_set(whole, values):
                config["env"]["vars"] = variables | config["env"]["vars"]
            self._resolved[asked] = config, choices_of(whole)
        return copy.deepcopy(self._resolved[asked])

    def resolve(
        self, whole: DictConfig, values: Sequence[Override] | Sequence[str], key: str | None = None
    ) -> Any:
        """The value at `key`, or else the config without its `hydra` node, with ${…} filled in."""
        whole.hydra.job.override_dirname = _override_dirname(whole, values)
        OmegaConf.copy_cache(self._resolver_cache, whole)
        try:
            with as_current_job(whole):
                if key is not None:
                    return _plain(OmegaConf.select(whole, key, throw_on_missing=True))
                return {name: _plain(whole[name]) for name in whole if name != "hydra"}
        except OmegaConfBaseException as error:
            if error.full_key == "workload._target_":
                raise UserError(
                    "workload=custom needs a class. Add workload._target_=my_module.Train."
                ) from error
            if error.full_key == "workload.command":
                raise UserError("Put your command after --, as in: -- train.py") from error
            cause = str(error).splitlines()[0]
            raise UserError(
                f"{error.full_key} cannot be resolved: {cause}. Give it a value."
            ) from error
        finally:
            OmegaConf.copy_cache(whole, self._resolver_cache)

    def resolve_hydra_node(self, whole: DictConfig, values: Sequence[Override]) -> Any:
        """For display. Parts that only a running Hydra job could fill in stay as they are."""
        node: Any = OmegaConf.to_container(whole.hydra)
        for key, value in flatten(node):
            if "${" in str(value) and "." in key:
                section, _, name = key.rpartition(".")
                with contextlib.suppress(UserError):
                    select(node, section)[name] = self.resolve(whole, values, f"hydra.{key}")
        return node

    def keys_set_by_files(self, values: Iterable[Override]) -> set[str]:
        """The keys and groups set by an experiment, a stored sweep or a user's primary config."""
        found = set()
        for path in self.tree.files_used([*self._group_overrides(values), *self._hydra_overrides]):
            is_primary = self.tree.has_own_primary and path == self.tree.name
            if is_primary or path.startswith("experiment/") or self.tree.is_stored_sweep(path):
                found |= self.tree.keys_in(path)
        return found

    def _env_set(self, whole: DictConfig, values: Sequence[Override]) -> dict[str, str]:
        """Hydra adds env_copy's variables, which every worker inherits anyway."""
        variables = (
            self.resolve(whole, values, "hydra.job.env_set") if whole.hydra.job.env_set else {}
        )
        return {name: variables[name] for name in variables if name not in whole.hydra.job.env_copy}

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        words = (*overrides, *self._hydra_overrides)
        if words not in self._composed:
            self._composed[words] = self.tree.compose(words)
        return self._composed[words]

    def _group_overrides(self, values: Iterable[Override]) -> list[str]:
        groups = [one for one in last_of_each_key(values) if self.tree.is_group(one.key)]
        return [self._group_override(override) for override in groups]

    def _group_override(self, override: Override) -> str:
        key, value, prefix, _ = override
        group = key.partition("@")[0]
        removed = prefix == "~" or value is None
        if removed and key in _OPTIONAL_GROUPS:
            return f"~{key}"
        if removed or self.tree.file(f"{group}/{value}") is None:
            raise mistakes.unknown_option(group, str(value), self.tree.options(group))
        # Ours are in the defaults list already, so +experiment=x means experiment=x.
        if key in OUR_GROUPS and (not self.tree.has_own_primary or self._extends_ours()):
            prefix = ""
        name = PRECISION_ALIASES.get(value, value) if key == "precision" else value
        return f"{prefix}{key}={quoted(str(name))}"

    def _extends_ours(self) -> bool:
        return "workload" in self._compose([]).hydra.runtime.choices

    def _refuse_unknown_keys(self, base: DictConfig, keyed: Sequence[Override]) -> None:
        added: list[str] = []
        for key, value, prefix, _ in keyed:
            section = key.partition(".")[0]
            if isinstance(value, dict | list) and _has(base, key):
                added.append(key)
            if _has(base, key) or any(key.startswith(f"{parent}.") for parent in added):
                continue
            config: Any = OmegaConf.to_container(base)
            config = {"model": None, "optimizer": None, "sweep": {}} | config
            del config["hydra"]
            if prefix != "+" or config.get(section, {}) is None:
                raise mistakes.unknown_key(config, key, choices_of(base))
            if section not in config and not is_referred_to(key, config, keyed):
                mistakes.refuse_misleading_label(config, key)
            added.append(key)


def last_of_each_key(values: Iterable[Override]) -> list[Override]:
    """The last word on a key counts, as in Hydra. An earlier + still lets it add the key."""
    last: dict[str, Override] = {}
    for override in values:
        adds = override.key in last and last[override.key].prefix == "+" and not override.prefix
        last[override.key] = override._replace(prefix="+") if adds else override
    return list(last.values())


def choices_of(whole: DictConfig) -> Choices:
    # A point's saved config.yaml has no defaults list, and names its choices itself.
    saved = OmegaConf.select(whole, "rules.choices") or {}
    choices = {group: whole.hydra.runtime.choices.get(group, saved.get(group)) for group in GROUPS}
    return choices | {
        "precision": PRECISION_ALIASES.get(choices["precision"], choices["precision"])
    }


def is_referred_to(key: str, *holders: object) -> bool:
    """Whether a ${…} in any of them names the key."""
    return any(re.search(rf"\$\{{{re.escape(key)}[.}}]", repr(holder)) for holder in holders)


def _is_lone_number(override: Override, every: Sequence[Override]) -> bool:
    """Whether it sets a number, in a place that no other override reaches."""
    key = override.key
    overlaps = any(key.startswith(f"{o.key}.") or o.key.startswith(f"{key}.") for o in every)
    return type(override.value) in (int, float) and override.prefix != "~" and not overlaps


def _for_hydra(overrides: Sequence[Override]) -> list[str]:
    words = []
    for key, value, prefix, text in overrides:
        if prefix == "~":
            words += [f"{key}=0", f"~{key}"]  # Hydra cannot delete a null
        else:  # with ++, a key may exist already, and a dict may bring new keys
            words.append(
                f"++{key}={text}" if prefix or isinstance(value, dict) else f"{key}={text}"
            )
    return words


def _has(config: DictConfig, key: str) -> bool:
    node: Any = config
    *parents, last = key.split(".")
    try:
        for part in parents:
            node = node[int(part)] if OmegaConf.is_list(node) else node[part]
        if OmegaConf.is_list(node):
            return -len(node) <= int(last) < len(node)
    except (OmegaConfBaseException, TypeError, ValueError):
        return False
    return OmegaConf.is_dict(node) and last in map(str, node.keys())


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _override_dirname(whole: DictConfig, values: Sequence[Override] | Sequence[str]) -> str:
    """Hydra's own would show the overrides as this file rewords them."""
    style = whole.hydra.job.config.override_dirname
    words = [word if isinstance(word, str) else as_typed(word) for word in values]
    kept = [w for w in words if w.lstrip("+~").partition("=")[0] not in style.exclude_keys]
    name = style.item_sep.join(sorted(kept)).replace("=", style.kv_sep)
    return uninterpolated(name)
