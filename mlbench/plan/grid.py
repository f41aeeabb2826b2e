"""The grid that a request spans, checked as far as the config alone allows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlbench.core.config import (
    GROUPS,
    PRECISION_ALIASES,
    Config,
    flatten,
    has_own_setup,
    select,
    show,
)
from mlbench.core.errors import UserError
from mlbench.plan import grammar, mistakes
from mlbench.plan.compose import Choices, Composer, is_referred_to, last_of_each_key
from mlbench.plan.config_tree import ConfigTree
from mlbench.plan.mistakes import did_you_mean
from mlbench.plan.request import Axis, Override, Request, refuse_too_many
from mlbench.plan.validate import Allowed, validate_section, validated

Cell = list[Override]  # one combination of the grid's values
_CHECKED_EARLY = 8  # values of each key, before the wait for torch.
_SHAPING_KEYS = ("device.", "env.", "rules.", "parallel", "workload._target_", "model._target_")


class Grid:
    """A mode may have a section of the config. It is in no point, and serves no other mode."""

    def __init__(self, request: Request, own_section: str | None = None) -> None:
        self.request = request
        self.tree = grammar.config_tree(request.files, request.overrides)
        self.sections = _mode_sections(self.tree)
        self._others = tuple(f"{name}." for name in self.sections if name != own_section)
        self.hydra_overrides = grammar.hydra_overrides(request.overrides, self.tree)
        grammar.refuse_other_plugins(self.hydra_overrides, self.tree)
        self.composer = Composer(self.tree, self.hydra_overrides)
        axes = self._axes()
        self.axes = [axis for key, axis in axes.items() if key.partition(".")[0] != "baseline"]
        self.cells = self._cells()

        groups_only = self.composer.groups_only(self.cells[0])
        self._refuse_clashing_files(groups_only, axes)
        self.launcher: str = groups_only.hydra.runtime.choices["hydra/launcher"]
        multirun = request.multirun or getattr(groups_only.hydra.mode, "name", None) == "MULTIRUN"
        multirun = multirun or len(self.cells) > 1
        self.baseline = baseline_values(groups_only, axes)
        # What a default size must leave alone.
        self.pinned = set(axes) | self.composer.keys_set_by_files(self.cells[0])
        if self.tree.is_stored_sweep(f"sweep/{groups_only.hydra.runtime.choices.get('sweep')}"):
            self.pinned.discard("sweep")
        self.whole = self.composer.whole(self.cells[0])
        # For each cell, a config that is right in its groups, class, device and rules.
        self.configs = [self.compose(self._shape_of(cell))[0] for cell in self.cells]
        for cell in self._samples():
            self.compose(cell)
        self.compose(self.cells[0], self.baseline_overrides(self.configs[0]))
        for config in filter(has_own_setup, self.configs):
            mistakes.refuse_settings_out_of_reach(config, self.pinned)
        self.output = request.output or self._output(multirun)
        self.warnings = grammar.without_effect(self.whole) + [
            f"hydra.searchpath names {path}, which does not exist."
            for path in self.tree.unavailable()
        ]
        self.warnings += self._unused_keys()

    def compose(self, cell: Cell, over: Sequence[Override] = ()) -> tuple[Config, Choices]:
        """A cell's config and choices. `over` replaces overrides, as a baseline's values do."""
        values = self.overrides(cell, over)
        chosen = {override.key: override.value for override in cell}
        # Another optimizer or model need not have the keys that were set for this one.
        changed = [o.key for o in values if o.key in GROUPS and o.value != chosen.get(o.key)]
        config, choices = self.composer.compose(values, lenient=changed)
        config.pop("baseline", None)
        for name in self.sections:
            if isinstance(config.get(name), dict):  # as against a label of that name
                del config[name]
        return validated(config), choices

    def section(self, name: str, keys: dict[str, Allowed], example: str) -> dict[str, Any]:
        """A mode's own keys, checked."""
        values = self.composer.compose(self.cells[0])[0].get(name)
        if not isinstance(values, dict):
            raise UserError(f"{name} must hold keys, as in {example}.")
        validate_section(name, values, keys)
        return values

    def overrides(self, cell: Cell, over: Sequence[Override] = ()) -> list[Override]:
        """The cell with `over` in place, worded so that few new configs must be composed."""
        over = last_of_each_key(over)
        if not over:
            return cell
        config, choices = self.compose(cell)
        if all(_holds(override, config, choices) for override in over):
            return cell
        in_grid = {(o.key, repr(o.value)): o for axis in self.axes for o in axis}
        return last_of_each_key([*cell, *(in_grid.get((o.key, repr(o.value)), o) for o in over)])

    def default_sizes(self, config: Config, on_cpu: bool) -> list[Override]:
        """The workload's overrides for the device, apart from the keys that the user set."""
        sizes = self.parse_all(config["rules"]["cpu"] if on_cpu else config["rules"]["gpu"])
        if "sweep" in self.pinned:  # a whole file of values
            sizes = [size for size in sizes if not size.key.startswith("sweep.")]
        return [size for size in sizes if size.key not in self.pinned]

    def parse_all(self, texts: Sequence[str]) -> list[Override]:
        """Overrides of one value each, as a workload's rules hold them."""
        return [grammar.parse_axis(text, self.tree)[0] for text in texts]

    def baseline_overrides(self, config: Config) -> list[Override]:
        """The user's baseline, with each column's name turned into its key."""
        swept = [axis[0].key for axis in self.axes]
        return [
            Override(key_of_column(column, config, swept), value, "+")
            for column, value in self.baseline.items()
        ]

    def free_labels(self, config: Config) -> list[str]:
        """The keys that were added at the top, and that no ${…} uses."""
        added = [axis[0].key for axis in self.axes if axis[0].key not in Config.__annotations__]
        plain = [key for key in added if "." not in key and not self.tree.is_group(key)]
        return [key for key in plain if key in config and not is_referred_to(key, self.whole)]

    def _cells(self) -> list[Cell]:
        if typed := [axis[0].key for axis in self.axes if axis[0].key.startswith(self._others)]:
            raise UserError(
                f"{typed[0]} would have no effect here. Remove it, or use {_command_for(typed[0])}."
            )
        refuse_too_many(math.prod(map(len, self.axes)))
        return [list(cell) for cell in itertools.product(*self.axes)]

    def _unused_keys(self) -> list[str]:
        """Those of a config file, which may serve several modes."""
        keys = sorted(key for key in self.pinned if key.startswith(self._others))
        return [f"{key} has no effect here. It is for {_command_for(key)}." for key in keys]

    def _axes(self) -> dict[str, Axis]:
        texts = self.request.overrides
        typed = [grammar.parse_axis(text, self.tree) for text in texts if grammar.is_axis(text)]
        axes = grammar.by_key([*grammar.with_implied(typed, self.tree), *self.request.axes])
        if len(axes.get("experiment", [])) > 1:
            raise UserError("Each experiment has a grid of its own. Run them one after another.")
        first = [axis[0] for axis in axes.values()]
        sweeps = [f"sweep/{override.value}" for override in axes.get("sweep", [])]
        if len(sweeps) > 1 and any(map(self.tree.is_stored_sweep, sweeps)):
            raise UserError("Each stored sweep is a grid of its own. Run them one after another.")
        params = grammar.sweeper_params(self.composer.groups_only(first), texts, self.tree)
        return grammar.by_key(grammar.parse_axis(text, self.tree) for text in params) | axes

    def _refuse_clashing_files(self, whole: Any, axes: dict[str, Axis]) -> None:
        choices = whole.hydra.runtime.choices
        plugins = [f"{key}={choices[key]}" for key in ("hydra/launcher", "hydra/sweeper")]
        grammar.refuse_other_plugins(plugins, self.tree)
        if "sweep" in axes and "workload" in axes:
            meant = self.tree.picks_in(f"sweep/{choices['sweep']}").get("workload")
            if wrong := [o.value for o in axes["workload"] if meant not in (None, o.value)]:
                raise UserError(
                    f"sweep={choices['sweep']} is a grid for workload={meant}, not {wrong[0]}. "
                    "Remove one of the two."
                )

    def _shape_of(self, cell: Cell) -> Cell:
        pairs = zip(cell, self.cells[0], strict=True)
        return [own if self._shapes(own.key) else first for own, first in pairs]

    def _shapes(self, key: str) -> bool:
        return self.tree.is_group(key) or key.startswith(_SHAPING_KEYS)

    def _samples(self) -> Iterator[Cell]:
        """The first cell, and that cell with one value changed."""
        first = self.cells[0]
        yield first
        for position, axis in enumerate(self.axes):
            for override in [*axis[1 : _CHECKED_EARLY - 1], axis[-1]]:
                yield [*first[:position], override, *first[position + 1 :]]

    def _output(self, multirun: bool) -> Path | None:
        key = folder_key(self.whole, multirun)
        if key is None:
            return None
        first, config = self.cells[0], self.configs[0]
        sized = [[*self.default_sizes(config, on_cpu), *first] for on_cpu in (True, False)]
        typed = [text for text in self.request.overrides if not grammar.is_hydras(text)]
        typed += [_axis_text(axis) for axis in self.request.axes]
        return output_folder(self.composer, key, [*self._samples(), *sized], typed)


def _mode_sections(tree: ConfigTree) -> list[str]:
    shared = {*Config.__annotations__, "defaults", "hydra"}
    return [name for name in tree.content("mlbench") if name not in shared]


def _command_for(key: str) -> str:
    return f"`python -m mlbench {key.partition('.')[0]}`"


def _holds(override: Override, config: Config, choices: Choices) -> bool:
    key, value = override.key, override.value
    if key in GROUPS:
        return choices[key] == PRECISION_ALIASES.get(str(value), value)
    section, _, name = key.rpartition(".")
    node: Any = select(config, section) if section else config
    return isinstance(node, dict) and name in node and repr(node[name]) == repr(value)


def _axis_text(axis: Axis) -> str:
    return f"{axis[0].prefix}{axis[0].key}={','.join(show(one.value) for one in axis)}"


def baseline_values(whole: DictConfig, axes: Mapping[str, Axis]) -> dict[str, Any]:
    """Column to value: the experiment's, and over it the command line's."""
    node = whole.get("baseline")
    values: Any = OmegaConf.to_container(node) if isinstance(node, DictConfig) else {}
    values = dict(flatten(values))
    for key, axis in axes.items():
        group, _, column = key.partition(".")
        if group != "baseline":
            continue
        override = axis[0]
        if len(axis) > 1:
            raise UserError(f"{key} has {len(axis)} values. Give the baseline one.")
        if override.prefix == "~":
            values = {name: value for name, value in values.items() if column not in ("", name)}
        elif column:
            values[column] = override.value
        elif isinstance(override.value, dict):
            values |= dict(flatten(override.value))
        else:
            raise UserError(
                f"baseline={show(override.value)} names no column. Write +baseline.<column>=value."
            )
    return values


def key_of_column(column: str, config: Config, swept: Sequence[str]) -> str:
    """The key of that very name, or else the only one, or the only swept one, that ends so."""
    keys = [*GROUPS, *(key for key, _ in flatten(config) if not key.startswith("rules."))]
    keys += [key for key in swept if key not in keys]
    if column == "parallel" and column not in swept:  # a workload may have a key of that name
        own = [key for key in keys if key.endswith(".parallel")]
        keys = [key for key in keys if key != column or not own]
    for key in sorted((column, f"sweep.{column}"), key=lambda one: one not in swept):
        if key in keys:
            return key
    matches = [key for key in keys if key.endswith(f".{column}")]
    if len(matches) != 1:
        matches = [key for key in swept if key.endswith(f".{column}")] or matches
    if not matches:
        raise UserError(
            f"baseline.{column} names no column.{did_you_mean(column, keys)} "
            "Name a key of the sweep, as in +baseline.precision=fp32."
        )
    if len(matches) > 1:
        raise UserError(f"baseline.{column} is ambiguous. Write +baseline.{matches[0]}=…")
    return matches[0]


def folder_key(whole: DictConfig, multirun: bool) -> str | None:
    """Either key names the folder, and Hydra's own choice comes first."""
    named = [name for name in ("sweep", "run") if _unresolved(whole, name)]
    return f"hydra.{named[0 if multirun else -1]}.dir" if named else None


def output_folder(
    composer: Composer, key: str, variants: Iterable[Sequence[Override]], typed: Sequence[str]
) -> Path:
    """`variants` are the overrides of points, the first first. All must name the same folder."""
    folders = []
    for values in variants:
        whole = composer.whole(values)
        folders.append(str(composer.resolve(whole, typed, key)))
        if folders[-1] != folders[0]:
            raise UserError(
                f"{key} is {folders[0]} for one point and {folders[-1]} for another, but a sweep "
                "has one folder. Use only keys that you give one value, or "
                "${hydra.job.override_dirname}."
            )
        if "${" not in _unresolved(whole, key.split(".")[1]):
            break
    return Path(folders[0]).expanduser()


def _unresolved(whole: DictConfig, section: str) -> str:
    node: Any = OmegaConf.to_container(whole.hydra[section])
    return str(node["dir"] or "")
