"""What the user asked for: overrides, as typed or as Python values, and where the configs are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mlbench.core.errors import UserError
from mlbench.core.point import Code

MOST_POINTS = 1000
MOST_VALUES = 100_000  # of one key. A search lists these, but never their combinations
MOST_DEPTH = 32  # of lists and dicts within each other. Hydra's parser overflows the stack on more


class Override(NamedTuple):
    key: str
    value: Any
    prefix: str = ""  # "+" may add the key, and "~" deletes it
    text: str | None = None  # the value in Hydra's grammar. None for a value from Python


Axis = list[Override]  # the values of one key


class ConfigFiles(NamedTuple):
    """Hydra's --config-dir, --config-path and --config-name."""

    dir: str | None = None
    path: str | None = None
    name: str | None = None

    @property
    def flags(self) -> list[str]:
        given = {f"--config-{name}": value for name, value in self._asdict().items() if value}
        return [word for pair in given.items() for word in pair]


@dataclass
class Request:
    overrides: list[str] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)  # from Python; `overrides` are parsed to these
    multirun: bool = True
    files: ConfigFiles = field(default_factory=ConfigFiles)
    output: Path | None = None  # in place of hydra.sweep.dir
    classes: dict[str, Code] = field(default_factory=dict)  # by workload._target_
    typed: list[str] | None = None  # the whole command line, as the user wrote it

    @property
    def argv(self) -> list[str] | None:
        """The command line that asks for the same, in a new folder. None for a call from Python."""
        if self.axes:
            return None
        folders = ("hydra.sweep.dir=", "hydra.run.dir=")
        words = [word for word in self.overrides if not word.lstrip("+").startswith(folders)]
        return words + self.files.flags + ["-m"] * self.multirun


def refuse_too_many(points: int) -> None:
    if points > MOST_POINTS:
        raise UserError(
            f"This sweep has {points:,} points, and the limit is {MOST_POINTS:,}. Narrow the grid, "
            "or split it into several sweeps: mlbench.load reads them together. A search "
            "takes a larger grid: see --help."
        )


def refuse_too_long(key: str, values: int) -> None:
    if values > MOST_VALUES:
        raise UserError(
            f"{key} has {values:,} values. For a sweep the limit is {MOST_POINTS:,} points, and "
            f"for a search {MOST_VALUES:,} values of each key. Give a narrower range, or a step."
        )


def refuse_too_deep(what: str, value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        parts = [item.values() if isinstance(item, dict) else item for item in _containers(level)]
        level = [item for part in parts for item in part]
    if level:
        raise too_deep(what)


def too_deep(what: str) -> UserError:
    return UserError(f"{what} nests lists or dicts more than {MOST_DEPTH} deep. Flatten it.")


def _containers(items: list[Any]) -> list[Any]:
    """Each once, since a list may hold itself."""
    return list({id(i): i for i in items if isinstance(i, dict | list | tuple)}.values())
