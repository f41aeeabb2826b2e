"""`mlbench.compare`: a sweep from a script or a notebook."""

import hashlib
import inspect
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import pandas as pd

from mlbench import sweep
from mlbench.errors import UserError
from mlbench.plan.grid import Grid
from mlbench.plan.request import Axis, Pickled, Request, Setting
from mlbench.point import SETTINGS
from mlbench.report.progress import Progress
from mlbench.report.terminal import print_table
from mlbench.results import frame


def compare(
    workloads: type | Sequence[type],
    /,
    *,
    baseline: Mapping[str, Any] | type | None = None,
    seconds: float | None = None,
    output: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    quiet: bool = False,
    **axes: Any,
) -> pd.DataFrame:
    """Measure a class, or several versions of one, and return what `mlbench.load` would.

    Each keyword is an argument of the class, or `device`, `precision`, `model`, `optimizer` or
    `compile`. A list makes it an axis.

    baseline: columns and values, as in {"precision": "fp32"}, or one of the classes.
    seconds: the time budget per point.
    output: the folder. By default a new one under outputs/; a used one is resumed.
    overrides: anything else, as on the command line: ["measure.sets=5", "device.threads=1"].
    quiet: print neither progress nor the table.
    """
    request = make_request(workloads, baseline, seconds, output, overrides, axes)
    outcome = sweep.run(Grid(request), Progress(silent=quiet))
    if outcome.results and not quiet:
        print_table(outcome.results)
    if outcome.interrupt:
        print(f"To finish it, call again with output={str(outcome.folder)!r}", file=sys.stderr)
        raise outcome.interrupt
    return frame(outcome.results)


def make_request(
    workloads: type | Sequence[type],
    baseline: Mapping[str, Any] | type | None,
    seconds: float | None,
    output: str | os.PathLike[str] | None,
    overrides: Sequence[str],
    keywords: Mapping[str, Any],
) -> Request:
    classes: list[Any] = list(workloads) if isinstance(workloads, list | tuple) else [workloads]
    names = _names([*classes, *([baseline] if isinstance(baseline, type) else [])])
    if isinstance(baseline, type):
        baseline = {"workload._target_": names[baseline]}
    if not isinstance(baseline, Mapping | None):
        raise UserError(f"baseline is {baseline!r}. Give columns, as in {{'precision': 'fp32'}}.")
    axes = [_axis("workload", "custom"), _axis("workload._target_", [names[c] for c in classes])]
    for key, values in keywords.items():
        axes.append(_axis(key if key in SETTINGS or "." in key else f"sweep.{key}", values))
    axes += [_axis(f"baseline.{column}", [value]) for column, value in (baseline or {}).items()]
    axes += [] if seconds is None else [_axis("measure.seconds", seconds)]
    return Request(
        overrides=[overrides] if isinstance(overrides, str) else list(overrides),
        axes=axes,
        output=None if output is None else Path(output).expanduser(),
        classes={name: _pickled(cls) for cls, name in names.items()},
    )


def _names(classes: Sequence[Any]) -> dict[type, str]:
    """A notebook can hold two classes of one name."""
    if not classes:
        raise UserError("compare got no class. Give one with a step() method.")
    names: dict[type, str] = {}
    uses: Counter[str] = Counter()
    for cls in classes:
        if not isinstance(cls, type):
            raise UserError(
                f"compare takes classes, not a {type(cls).__name__}, since each worker builds its "
                "own. Give the class itself, or mlbench.training(function)."
            )
        if cls not in names:
            name = f"{cls.__module__}.{cls.__name__}".removeprefix("__main__.")
            uses[name] += 1
            names[cls] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return names


def _axis(key: str, values: Any) -> Axis:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = list(values) if isinstance(values, list | tuple | range) else [values]
    if not values:
        raise UserError(f"{key} has no values. Give at least one.")
    try:
        values = json.loads(json.dumps(values, default=_plain))
    except TypeError as error:
        raise UserError(
            f"{key.removeprefix('sweep.')} holds a {error}, which a record cannot store. Give "
            "numbers, text, lists or dicts, and turn them into objects in the constructor."
        ) from None
    return [Setting(key, value, "+" if key.startswith("sweep.") else "") for value in values]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(type(value).__name__)


def _pickled(cls: type) -> Pickled:
    try:
        data = cloudpickle.dumps(cls)
    except Exception as error:  # whatever the class refers to may refuse in its own way
        raise UserError(
            f"{cls.__name__} cannot be sent to a worker: {error}. It refers to such an object "
            "outside itself; make that inside the constructor."
        ) from error
    file = getattr(sys.modules.get(getattr(cls, "_built_from", cls).__module__), "__file__", None)
    if cls.__module__ != "__main__" and file and Path(file).is_file():
        return Pickled(data, hashlib.sha256(Path(file).read_bytes()).hexdigest())
    # A cell has no file, and a script's file also holds its grid, which may change.
    return Pickled(data, hashlib.sha256(repr(list(_code_of(cls, set()))).encode()).hexdigest())


def _code_of(item: Any, seen: set[int]) -> Iterator[Any]:
    """The bytecode and constants of a class, and of what it uses from the same script."""
    item = getattr(item, "__func__", item)
    if isinstance(item, int | float | str | bytes | None):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _code_of(part, seen)
    elif isinstance(item, CodeType):
        yield item.co_code, item.co_names
        yield from _code_of(item.co_consts, seen)
    elif id(item) not in seen and getattr(item, "__module__", None) == "__main__":
        seen.add(id(item))
        if inspect.isclass(item):
            members = [value for key, value in vars(item).items() if key != "__firstlineno__"]
            yield from _code_of((*item.__bases__, *members), seen)
        elif inspect.isfunction(item):
            used = [item.__globals__[n] for n in item.__code__.co_names if n in item.__globals__]
            yield from _code_of((item.__code__, item.__defaults__, *used), seen)
