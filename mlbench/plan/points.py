"""A grid's points: each with its device, its default sizes, its columns and its baseline."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from mlbench.plan.grid import Grid
from mlbench.plan.preflight import Preflight
from mlbench.plan.request import Setting
from mlbench.point import GROUPS, Point, select, short_names, show, varying


class Planner:
    """`auto` is the kind of device that `device=auto` stands for."""

    def __init__(self, grid: Grid, preflight: Preflight, auto: str) -> None:
        self._grid, self._preflight, self._auto = grid, preflight, auto
        self._on_cpu = any(self._device(config) == "cpu" for config in grid.configs)
        self._keys = _column_keys(grid)
        self._prepared: dict[str, Point] = {}

    def plan(self, earlier_baselines: Collection[str] = ()) -> list[Point]:
        """`earlier_baselines` are ids: a folder keeps its baseline when its grid grows."""
        grid = self._grid
        cells = [self._with_defaults(*pair) for pair in zip(grid.cells, grid.configs, strict=True)]
        points = [self._point(cell) for cell in cells]
        references = [grid.rule(config, "reference") for config in grid.configs]
        departs = any(
            reference and self._point(cell, reference).id != point.id
            for cell, reference, point in zip(cells, references, points, strict=True)
        )
        seen: Counter[str] = Counter()
        for point in points:
            first_id = point.id
            point.repeat = seen[first_id]
            seen[first_id] += 1
        by_id = {point.id: point for point in points}
        usable = [point for point in points if not point.failure]
        default = next((p for p in usable if p.id in earlier_baselines), None)
        planned: dict[str, Point] = {}
        for cell, reference, point in zip(cells, references, points, strict=True):
            if not point.failure:
                over = [*(reference if departs else []), *grid.baseline_settings(point.config)]
                baseline = self._point(cell, over) if over else default or usable[0]
                if baseline.id not in by_id:
                    by_id[baseline.id] = planned[baseline.id] = baseline
                point.baseline = None if baseline.id == point.id else by_id[baseline.id]
            planned[point.id] = point
        return _named(list(planned.values()))

    def _device(self, config: dict[str, Any]) -> str:
        if config["device"]["type"] != "auto":
            return config["device"]["type"]
        return self._auto if self._preflight.takes_device(config) else "cpu"

    def _with_defaults(self, cell: list[Setting], config: dict[str, Any]) -> list[Setting]:
        pinned = self._grid.pinned
        defaults = self._grid.rule(config, "cpu" if self._on_cpu else "gpu")
        whole_sweep = "sweep." if "sweep" in pinned else "\0"
        defaults = [
            s for s in defaults if s.key not in pinned and not s.key.startswith(whole_sweep)
        ]
        return [*defaults, *cell]

    def _point(self, cell: list[Setting], over: Sequence[Setting] = ()) -> Point:
        config, choices = self._grid.compose(cell, over)
        point = Point(config, choices, [*(f"sweep.{key}" for key in config["sweep"]), *self._keys])
        point.keys = list(dict.fromkeys(point.keys))
        if choices["workload"] == "custom" and "workload._target_" not in point.keys:
            point.keys.insert(0, "workload._target_")
        config["device"]["type"] = kind = self._device(config)
        choices["device"] = kind if choices["device"] == "auto" else choices["device"]
        if self._on_cpu and (sizes := cell[: len(cell) - len(self._grid.axes)]):
            smaller = " ".join(f"{key}={show(value)}" for key, value, _ in sizes)
            point.notes.append(f"smaller defaults for a CPU: {smaller}")
        asked = point.id
        if done := self._prepared.get(asked):
            point.config = done.config | {"measure": config["measure"]}
            point.choices, point.failure = done.choices, done.failure
            point.source, point.pickled = done.source, done.pickled
        else:
            self._preflight.prepare(point, {*self._grid.pinned, *(s.key for s in over)})
            self._prepared[asked] = point
        return point


def _column_keys(grid: Grid) -> list[str]:
    """The keys that the user set, apart from those that say how long to measure."""
    settings = [axis[0] for axis in grid.axes if len(axis) > 1 or "measure." not in axis[0].key]
    settings += grid.baseline_settings(grid.configs[0])
    keys = [s.key for s in settings if s.key != "compile" and not s.key.startswith("rules.")]
    return [key for key in keys if not grid.composer.is_group(key)] + [
        key
        for key in keys
        if grid.composer.is_group(key) and key not in (*GROUPS, "sweep", "experiment")
        if select(grid.configs[0], key) is not None
    ]


def _named(points: list[Point]) -> list[Point]:
    labels = [point.labels for point in points]
    keys = varying(labels) or ["workload"]
    names = short_names(keys)
    for index, (point, own) in enumerate(zip(points, labels, strict=True)):
        point.index = index
        point.title = " ".join(f"{names[key]}={show(own[key])}" for key in keys if key in own)
    return points
