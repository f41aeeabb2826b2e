"""`mlbench.compare` and `mlbench.tune`: a sweep or a search from a script or a notebook."""

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mlbench.cli.asking import run_and_show
from mlbench.core.config import INJECTED, PARALLEL
from mlbench.core.errors import UserError
from mlbench.modes.sweep import Sweep
from mlbench.modes.tune import Tune
from mlbench.plan.request import Axis, Override, Request, refuse_too_deep, refuse_too_long
from mlbench.results.frames import frame
from mlbench.run.pickled_code import pack
from mlbench.run.session import Mode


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
    `compile`. A list makes it an axis. With `device.count` set, `parallel` may be ddp or fsdp.

    baseline: columns and values, as in {"precision": "fp32"}, or one of the classes.
    seconds: the time budget per point.
    output: the folder. By default a new one under outputs/; a used one is resumed.
    overrides: anything else, as on the command line: ["measure.sets=5", "device.threads=1"].
    quiet: print neither progress nor the table.
    """
    request = make_request(workloads, baseline, seconds, output, overrides, axes)
    return _run(Sweep(request), quiet)


def tune(
    workloads: type | Sequence[type],
    /,
    *,
    baseline: Mapping[str, Any] | type | None = None,
    seconds: float | None = None,
    memory_gib: float | None = None,
    max_drift: float | None = None,
    output: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    quiet: bool = False,
    **axes: Any,
) -> pd.DataFrame:
    """Search for the best setting within limits, and return the trials as `mlbench.load` would.

    The keywords are those of `compare`, and their lists and ranges are the space to search. The
    column `best` marks the winner, and `largest` the largest batch that fits with its settings.

    seconds: the time budget for the whole search.
    memory_gib: the memory cap. By default most of what is free.
    max_drift: the most that the output may differ from the baseline's at the same batch size.
    """
    limits = {
        "tune.seconds": seconds,
        "measure.memory_gib": memory_gib,
        "tune.max_drift": max_drift,
    }
    axes |= {key: value for key, value in limits.items() if value is not None}
    return _run(Tune(make_request(workloads, baseline, None, output, overrides, axes)), quiet)


def _run(mode: Mode, quiet: bool) -> pd.DataFrame:
    outcome = run_and_show(mode, quiet)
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
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    settings = [*INJECTED, *(["parallel"] if _parallel_is_for_ranks(keywords, overrides) else [])]
    for key, values in keywords.items():
        axes.append(_axis(key if key in settings or "." in key else f"sweep.{key}", values))
    axes += [_axis(f"baseline.{column}", [value]) for column, value in (baseline or {}).items()]
    axes += [] if seconds is None else [_axis("measure.seconds", seconds)]
    return Request(
        overrides=overrides,
        axes=axes,
        output=None if output is None else Path(output).expanduser(),
        classes={name: pack(cls) for cls, name in names.items()},
    )


def _parallel_is_for_ranks(keywords: Mapping[str, Any], overrides: Sequence[str]) -> bool:
    """Otherwise it is the class's own argument."""
    keys = [*keywords, *(str(text).partition("=")[0].lstrip("+") for text in overrides)]
    if "parallel" not in keywords or "device.count" not in keys:
        return False
    return all(one.value in PARALLEL for one in _axis("parallel", keywords["parallel"]))


def _names(classes: Sequence[Any]) -> dict[type, str]:
    """A unique name for each class: a notebook can hold two classes of one name."""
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
    if isinstance(values, range):
        refuse_too_long(key, max(0, -((values.start - values.stop) // values.step)))
    elif getattr(values, "ndim", 0):
        refuse_too_long(key, len(values))
    values = values.tolist() if hasattr(values, "tolist") else values
    values = list(values) if isinstance(values, list | tuple | range) else [values]
    if not values:
        raise UserError(f"{key} has no values. Give at least one.")
    refuse_too_long(key, len(values))
    refuse_too_deep(key.removeprefix("sweep."), values)
    try:
        values = json.loads(json.dumps(values, default=_plain))
    except TypeError as error:
        raise UserError(
            f"{key.removeprefix('sweep.')} holds a {error}, which a record cannot store. Give "
            "numbers, text, lists or dicts, and turn them into objects in the constructor."
        ) from None
    return [Override(key, value, "+" if key.startswith("sweep.") else "") for value in values]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(type(value).__name__)
