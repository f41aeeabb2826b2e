"""A grid's points: each with its device, its default sizes, its columns and its baseline."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mlbench.core.config import (
    GROUPS,
    PARALLEL,
    Config,
    has_own_setup,
    has_process_group,
    rank_count,
    select,
    show,
)
from mlbench.core.device_kinds import HOST, kind_named
from mlbench.core.errors import UserError
from mlbench.core.point import Point, short_names, titles, varying
from mlbench.plan.grammar import as_typed
from mlbench.plan.grid import Grid
from mlbench.plan.mistakes import refuse_labels_named_as_arguments
from mlbench.plan.request import Override

ONE_RANK = Override("device.count", 1, "+")


class Resolver(Protocol):
    """What the planner must know of a workload's class, which it may not import."""

    def takes_device(self, config: Config) -> bool: ...

    def chosen_device(self, config: Config) -> tuple[str, int] | None:
        """The kind and index that a workload with its own setup picks, if that can be learnt."""

    def arguments(self, config: Config) -> Collection[str]:
        """The names in the constructor's signature."""

    def card_lacks(self, kind: str, index: int) -> Collection[str]:
        """The number formats for which that device is known to have no hardware."""

    def resolve(self, point: Point, pinned: Collection[str]) -> Point:
        """The point as its class will run it, or with its failure. Bad input is raised."""


@dataclass
class _Cell:
    """One combination of the grid's values."""

    values: list[Override]
    default_sizes: list[Override]  # for the device
    reference: list[Override]  # the workload's own baseline


class Planner:
    """`auto` is the kind of device that `device=auto` stands for."""

    def __init__(
        self,
        grid: Grid,
        resolver: Resolver,
        auto: str,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._grid, self._resolver, self.auto = grid, resolver, auto
        self._on_progress = on_progress
        self._has_ranks = asks_for_ranks(grid)
        self._on_cpu = any(kind_named(self._device(config)).is_host for config in grid.configs)
        self._lacks_bf16 = any(
            "bf16" in resolver.card_lacks(self._device(config), config["device"]["index"])
            for config in grid.configs
        )
        self._keys = _column_keys(grid)
        self._resolved: dict[str, Point] = {}

    def plan(self, earlier_baselines: Collection[str] = ()) -> list[Point]:
        """The points in order. A folder keeps its `earlier_baselines` (ids) when its grid grows."""
        grid = self._grid
        cells, points = self._cells_and_points()
        departs_from_reference = any(
            cell.reference and self._point(cell, cell.reference).id != point.id
            for cell, point in zip(cells, points, strict=True)
        )
        points = _with_twins_numbered(points)
        in_grid = {point.id for point in points}
        usable = [point for point in points if not point.failure]
        has_several = has_several_ranks(grid)
        earlier = [point for point in usable if point.id in earlier_baselines]
        planned: dict[str, Point] = {}
        baseline_ids: dict[str, str] = {}
        for cell, point in zip(cells, points, strict=True):
            if not point.failure:
                named_by_user = grid.baseline_overrides(point.config)
                over = (cell.reference if departs_from_reference else []) + named_by_user
                if has_several and not named_by_user:
                    over = [ONE_RANK]
                baseline = self._point(cell, over) if over else (earlier or usable)[0]
                if baseline.id not in in_grid:
                    planned.setdefault(baseline.id, baseline)
                if baseline.id != point.id:
                    baseline_ids[point.id] = baseline.id
            planned[point.id] = point
        named = {point.id: point for point in _with_titles(list(planned.values()))}
        return [
            replace(point, baseline=named[baseline_ids[key]]) if key in baseline_ids else point
            for key, point in named.items()
        ]

    def plan_without_baselines(self) -> list[Point]:
        """The grid's own points in order, for where nothing is compared."""
        _, points = self._cells_and_points()
        return _with_titles(_with_twins_numbered(points))

    def point(self, values: list[Override], over: Sequence[Override] = ()) -> Point:
        """One combination of the grid's values, with no baseline. `over` replaces some of them."""
        return self._point(self._cell(values, self._grid.compose(values)[0]), over)

    def _cells_and_points(self) -> tuple[list[_Cell], list[Point]]:
        grid = self._grid
        cells = [self._cell(*pair) for pair in zip(grid.cells, grid.configs, strict=True)]
        kept, points = [], []
        parallel_of: dict[str, object] = {}  # as the first cell that gave each point had it
        for done, (cell, config) in enumerate(zip(cells, grid.configs, strict=True), 1):
            point, parallel = self._point(cell), config.get("parallel")
            if parallel_of.setdefault(point.id, parallel) == parallel:
                kept.append(cell)
                points.append(point)
            self._on_progress(done, len(cells))
        return kept, points

    def _device(self, config: Config) -> str:
        if config["device"]["type"] != "auto":
            return config["device"]["type"]
        if chosen := self._chosen_device(config):
            return chosen[0]
        return self.auto if self._resolver.takes_device(config) else HOST.name

    def _chosen_device(self, config: Config) -> tuple[str, int] | None:
        is_open = config["device"]["type"] == "auto" and self.auto != HOST.name
        is_open = is_open and not self._has_ranks  # such a script cannot run without its group
        return self._resolver.chosen_device(config) if is_open and has_own_setup(config) else None

    def _cell(self, values: list[Override], config: Config) -> _Cell:
        sizes = self._grid.default_sizes(config, self._on_cpu)
        if self._lacks_bf16:
            bf16, fp16 = self._grid.parse_all(["precision=bf16", "precision=fp16"])
            sizes = [fp16 if size == bf16 else size for size in sizes]
        return _Cell(values, sizes, self._grid.parse_all(config["rules"]["reference"]))

    def _point(self, cell: _Cell, over: Sequence[Override] = ()) -> Point:
        values = [*cell.default_sizes, *cell.values]
        config, choices = self._grid.compose(values, over)
        pinned = {*self._grid.pinned, *(override.key for override in over)}
        if settled := parallel_override(config, self._has_ranks):
            over = [*over, *settled]
            config, choices = self._grid.compose(values, over)
        keys = list(dict.fromkeys([*(f"sweep.{key}" for key in config["sweep"]), *self._keys]))
        if choices["workload"] == "custom" and "workload._target_" not in keys:
            keys.insert(0, "workload._target_")
        chosen = self._chosen_device(config)
        config["device"]["type"] = self._device(config)
        if chosen and "device.index" not in self._grid.pinned:
            config["device"]["index"] = chosen[1]
        if choices["device"] == "auto":
            choices["device"] = config["device"]["type"]
        notes = []
        if self._on_cpu and cell.default_sizes:
            smaller = " ".join(f"{size.key}={show(size.value)}" for size in cell.default_sizes)
            notes.append(f"smaller defaults for a CPU: {smaller}")
        overrides = self._grid.overrides(values, over)
        if has_own_setup(config) and (spellings := _spellings(overrides)):
            config["workload"]["typed"] = spellings
        typed = list(map(as_typed, overrides))
        asked = Point(config, choices, keys, notes, typed)
        if asked.id not in self._resolved:
            labels = self._grid.free_labels(config)
            refuse_labels_named_as_arguments(asked, self._resolver.arguments(config), labels)
            self._resolved[asked.id] = self._resolver.resolve(asked, pinned)
        return self._resolved[asked.id]


def _spellings(overrides: Sequence[Override]) -> dict[str, str]:
    """The sweep's values that were typed otherwise than they print, such as True or 1e-3."""
    return {
        key.removeprefix("sweep."): text
        for key, value, _, text in overrides
        if key.startswith("sweep.") and text and not isinstance(value, str)
        if text != show(value) and not set(text) & set("($")
    }


def _column_keys(grid: Grid) -> list[str]:
    """The keys that the user set, apart from those that say how long to measure."""
    typed = [axis[0] for axis in grid.axes if len(axis) > 1 or "measure." not in axis[0].key]
    typed += grid.baseline_overrides(grid.configs[0])
    keys = [o.key for o in typed if o.key != "compile"]
    if "device.count" not in keys and has_several_ranks(grid):
        keys.append("device.count")  # set by a file, and it tells a point from its baseline
    sections = tuple(f"{name}." for name in ("rules", *grid.sections))
    keys = [key for key in keys if not key.startswith(sections)]
    return [key for key in keys if not grid.tree.is_group(key)] + [
        key
        for key in keys
        if grid.tree.is_group(key) and key not in (*GROUPS, "sweep", "experiment")
        if select(grid.configs[0], key) is not None
    ]


def _with_twins_numbered(points: list[Point]) -> list[Point]:
    seen: Counter[str] = Counter()
    numbered = []
    for point in points:
        numbered.append(replace(point, repeat=seen[point.id]))
        seen[point.id] += 1
    return numbered


def _with_titles(points: list[Point]) -> list[Point]:
    labels = [point.labels for point in points]
    names = short_names(varying(labels) or ["workload"])
    short = [{name: own[key] for key, name in names.items() if key in own} for own in labels]
    pairs = enumerate(zip(points, titles(short), strict=True))
    return [replace(point, index=index, title=title) for index, (point, title) in pairs]


def has_several_ranks(grid: Grid) -> bool:
    return any(rank_count(config) > 1 for config in grid.configs)


def asks_for_ranks(grid: Grid) -> bool:
    """Then a point on one rank is a process group too, so that the same code runs on it."""
    typed = [*(axis[0] for axis in grid.axes), *grid.baseline_overrides(grid.configs[0])]
    if has_several_ranks(grid) or any(override.key == ONE_RANK.key for override in typed):
        return True
    for config in grid.configs:
        if config.get("parallel") in PARALLEL[1:]:
            raise UserError(
                f"parallel={config['parallel']} would have no effect on one rank. "
                "Add device.count=2, or remove it."
            )
    return any(map(has_process_group, grid.configs))


def parallel_override(config: Config, in_sweep_of_ranks: bool) -> list[Override]:
    """What settles `parallel`. One rank has nothing to shard, so all its points are the same."""
    asked, is_alone = config.get("parallel"), rank_count(config) == 1
    if asked is None and is_alone and not in_sweep_of_ranks:
        return []
    return [Override("parallel", PARALLEL[0], "+")] if asked is None or is_alone else []
