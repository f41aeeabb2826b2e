"""The space that `tune` searches: a grid whose points are planned only when they are asked for."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlbench.core.config import PRECISION_ALIASES, has_own_setup, rank_count, show
from mlbench.core.errors import UserError
from mlbench.core.point import Point, short_names
from mlbench.core.protocol import Failure
from mlbench.modes.tune.search import Setting
from mlbench.plan.grammar import as_typed, parse
from mlbench.plan.grid import Cell, Grid
from mlbench.plan.mistakes import did_you_mean
from mlbench.plan.points import Planner
from mlbench.plan.request import Axis, Override, Request
from mlbench.plan.validate import FROM_ZERO, POSITIVE, Allowed

_BATCH_NAME = re.compile(r"(batch([_-]?(size|sz))?|[._-]m?bsz?)$", re.IGNORECASE)
_CHECKED_EARLY = 8  # values of each key, and sizes for each of those
_TUNE_KEYS = {
    "seconds": POSITIVE,
    "max_drift": FROM_ZERO.or_null(),
    "drift": Allowed(str, "a column's name").or_null(),
    "batch": Allowed(str, "a key's name").or_null(),
}


class Space(Grid):
    """One key with whole numbers is the size, and the others that vary make up a variant.

    `cells` are only enough to meet each device, environment and class.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request, own_section="tune")
        if self.launcher != "basic":
            raise UserError(
                f"tune chooses each trial from the last, so it cannot use "
                f"hydra/launcher={self.launcher}. Remove that, and run tune inside one job."
            )
        if any(rank_count(config) > 1 for config in self.configs):
            raise UserError(
                "tune searches on one device, and cannot use device.count above 1. Tune without "
                "it, and then sweep the best setting with device.count=1,2,4 -m."
            )
        self.tune: Any = self.section("tune", _TUNE_KEYS, "tune.seconds=300")
        varying = [axis for axis in map(_without_repeats, self.axes) if len(axis) > 1]
        # A script with no keys gets the search for its speed-ups.
        if not (varying or has_own_setup(self.configs[0])):
            raise UserError(
                "There is nothing to search. Give a key several values, as in "
                "'sweep.batch_size=range(1,513)' or precision=fp32,bf16."
            )
        sizes = self._size_axis(varying)
        self.size_key = sizes[0].key if sizes else None
        # Otherwise the trials must show that a larger size does more work.
        self.is_named_batch = bool(self.tune["batch"] or _BATCH_NAME.search(self.size_key or ""))
        self.sizes = sorted(sizes, key=lambda override: override.value)
        self.others = [axis for axis in varying if axis is not sizes]
        self.has_keys = bool(varying)
        self.count = math.prod(map(len, varying))
        self._names = short_names(axis[0].key for axis in varying)

    def values(self, variant: Sequence[int], position: int) -> list[Override]:
        """Of the keys that vary, from the positions of their values."""
        others = [axis[at] for axis, at in zip(self.others, variant, strict=True)]
        return [*self.sizes[position : position + 1], *others]

    def cell(self, values: Sequence[Override]) -> Cell:
        """The first cell, with these values in their places."""
        chosen = {override.key: override for override in values}
        return [chosen.get(first.key, first) for first in self.cells[0]]

    def title(self, values: Sequence[Override]) -> str:
        return " ".join(f"{self._names.get(o.key, o.key)}={show(o.value)}" for o in values)

    def locate(self, cell: Sequence[Override]) -> tuple[tuple[int, ...], int] | None:
        """The variant and the size's position of these values, if the space has them."""
        chosen = {override.key: _identity(override) for override in cell}
        found = []
        for axis in filter(None, [*self.others, self.sizes]):
            wanted = chosen.get(axis[0].key)
            at = next((at for at, one in enumerate(axis) if _identity(one) == wanted), None)
            if at is None:
                return None
            found.append(at)
        return tuple(found[: len(self.others)]), found[-1] if self.sizes else 0

    def _cells(self) -> list[Cell]:
        first = [axis[0] for axis in self.axes]
        cells = [first]
        for at, axis in enumerate(self.axes):
            key = axis[0].key
            if len(axis) > 1 and key.startswith(("measure.", "tune.")):
                raise UserError(f"{key} has {len(axis)} values, but it is not searched. Give one.")
            if self._shapes(key):
                cells += [[*first[:at], other, *first[at + 1 :]] for other in axis[1:]]
        return cells

    def _size_axis(self, varying: Sequence[Axis]) -> Axis:
        whole = {a[0].key: a for a in varying if all(type(one.value) is int for one in a)}
        if name := self.tune["batch"]:
            keys = [key for key in whole if key == name or key.endswith(f".{name}")]
            if len(keys) != 1 or min(one.value for one in whole[keys[0]]) < 1:
                raise UserError(
                    f"tune.batch={name} must name one key that has several whole numbers from 1."
                    f"{did_you_mean(name, whole)} Give a range, as in 'sweep.{name}=range(1,65)'."
                )
            return whole[keys[0]]
        named = [key for key in whole if _BATCH_NAME.search(key)]
        keys = named or [key for key in whole if key.startswith(("sweep.", "workload."))]
        axes = [whole[key] for key in keys]
        return max(axes, key=lambda a: (len(a), max(one.value for one in a)), default=[])


def _identity(override: Override) -> str:
    if override.key == "precision":
        return repr(PRECISION_ALIASES.get(str(override.value), override.value))
    return repr(override.value)


def _without_repeats(axis: Axis) -> Axis:
    return list({_identity(override): override for override in axis}.values())


class Candidates:
    def __init__(self, space: Space, planner: Planner) -> None:
        self._space, self._planner = space, planner
        self._points: dict[Setting, Point] = {}
        self._references: dict[int, Point] = {}
        self._over = space.baseline_overrides(space.configs[0])
        cell = [*space.cells[0], *self._over]
        located = space.locate(cell)
        self.baseline_setting = Setting(*located) if located else None
        varying = {override.key for override in space.values([0] * len(space.others), 0)}
        if self.baseline_setting and all(override.key in varying for override in self._over):
            self.baseline = self.point(self.baseline_setting)
        else:  # it is measured against, but cannot win
            self.baseline_setting = None
            shown = {o.key: o for o in cell if o.key in varying or o in self._over}
            point = planner.point(space.cells[0], self._over)
            self.baseline = replace(point, index=-1, title=space.title(list(shown.values())))

    def values(self, setting: Setting) -> list[Override]:
        return self._space.values(*setting)

    def typed(self, setting: Setting) -> list[str]:
        return list(map(as_typed, self.values(setting)))

    def title(self, setting: Setting) -> str:
        return self._space.title(self.values(setting))

    def setting_of(self, typed: list[str]) -> Setting | None:
        located = self._space.locate([parse(text)[0] for text in typed])
        return Setting(*located) if located else None

    def point(self, setting: Setting) -> Point:
        """Raises a UserError if the workload refuses the setting."""
        if setting not in self._points:
            point = self._planner.point(self._space.cell(self.values(setting)))
            self._points[setting] = replace(
                point, index=self._index(setting), title=self.title(setting)
            )
        return self._points[setting]

    def reference(self, setting: Setting, same_size: bool) -> Point:
        """The baseline, at the setting's size if outputs of two sizes cannot be compared."""
        if not same_size:
            return self.baseline
        if setting.position not in self._references:
            size = self._space.sizes[setting.position]
            over = [override for override in self._over if override.key != size.key]
            try:
                point = self._planner.point(self._space.cell([size]), over)
            except UserError as error:
                point = replace(self.baseline, failure=Failure("error", str(error)))
            self._references[setting.position] = point
        return self._references[setting.position]

    def refuse_mistakes(self) -> list[Point]:
        """Plan a few values of each key now. One that is refused at every small size is raised."""
        space, points = self._space, [self.baseline]
        first = [0] * len(space.others)
        for key, axis in enumerate(space.others):
            for value in range(min(len(axis), _CHECKED_EARLY)):
                points.append(self._at_any_size((*first[:key], value, *first[key + 1 :])))
        return points

    def _at_any_size(self, variant: tuple[int, ...]) -> Point:
        errors = []
        for position in range(min(max(1, len(self._space.sizes)), _CHECKED_EARLY)):
            try:
                return self.point(Setting(variant, position))
            except UserError as error:
                errors.append(error)
        raise errors[0]

    def _index(self, setting: Setting) -> int:
        """The table lists each variant's sizes in order."""
        shape = [*map(len, self._space.others), max(1, len(self._space.sizes))]
        places = [*setting.variant, setting.position]
        return sum(place * math.prod(shape[at + 1 :]) for at, place in enumerate(places))
