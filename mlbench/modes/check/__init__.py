"""Test mlbench on this device, and say what it can resolve today."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from mlbench import __version__
from mlbench.core.config import Config
from mlbench.core.errors import UserError
from mlbench.launch.launcher import Launcher
from mlbench.modes.check.answers import Answer, known_answers
from mlbench.modes.check.sweeps import Sweeps
from mlbench.report import text
from mlbench.results import stats
from mlbench.results.metrics import runs_on_host
from mlbench.results.rows import Result
from mlbench.run.progress import Progress

PLANTED = 1.05
# A difference is found 4 times in 5 once it lies this many half-widths beyond the threshold.
_POWER = 1.4
_MOST_RESOLVABLE = 0.25  # beyond this, no bearable budget helps
_PRECISIONS = {"fp32": "fp32", "tf32": "tf32", "bf16_weights": "bf16", "fp16_weights": "fp16"}


def main(options: argparse.Namespace, progress: Callable[[], Progress]) -> int:
    typed, output = options.overrides, options.output
    _refuse_mistakes(typed, output)
    with tempfile.TemporaryDirectory(prefix="mlbench-check-") as scratch, Launcher() as launcher:
        sweeps = Sweeps(launcher, Path(scratch), typed, progress)
        steps = measure_resolution(sweeps)
        products = measure_rates(sweeps)
        print("Testing known answers. One point is meant to run out of memory.", file=sys.stderr)
        answers = known_answers(sweeps)
    lines = [
        *describe_resolution(steps),
        "",
        *describe_rates(products),
        "",
        "Known answers:",
    ]
    for line in lines:
        print(textwrap.fill(text.printable(line), text.WIDTH, subsequent_indent="  "))
    for answer in answers:
        print(text.printable(answer.line))  # never wrapped, so that a script can read it
    printed = [*lines, *(answer.line for answer in answers)]
    try:
        path = save(output, typed, answers, printed, sweeps.results)
        print(f"\nTo report a bug, attach {text.printable(str(path))}")
    except UserError as error:
        if output:
            raise
        print(f"warning: {error}", file=sys.stderr)  # the check also runs in a read-only folder
    could_run = all(result.values["status"] == "ok" for result in steps)
    return 0 if could_run and all(answer.verdict != "failed" for answer in answers) else 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="such as device=cpu or measure.seconds=5")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="a new file for the bug report; by default it goes under outputs/",
    )


def _refuse_mistakes(overrides: Sequence[str], output: Path | None) -> None:
    for override in overrides:
        if (
            not override.lstrip("+").startswith(("device=", "device.", "measure."))
            or "," in override
        ):
            raise UserError(f"check takes one value of device and of measure.*, not {override!r}.")
    if output:
        refuse_unusable(output)


def refuse_unusable(path: Path) -> None:
    """Say before the wait that `path` is taken or cannot be written."""
    _create(path, "")
    path.unlink()


def save(
    path: Path | None,
    typed: Sequence[str],
    answers: Sequence[Answer],
    printed: Sequence[str],
    results: Sequence[Result],
) -> Path:
    content = {
        "mlbench": __version__,
        "overrides": typed,
        "answers": answers,
        "printed": printed,
        "records": [result.record for result in results],
    }
    path = path or next(name for name in _default_names() if not os.path.lexists(name))
    _create(path, msgspec.json.format(msgspec.json.encode(content), indent=1).decode())
    return path


def _default_names() -> Iterator[Path]:
    stem = datetime.now().strftime("check_%Y-%m-%d_%H-%M-%S")
    yield Path("outputs", f"{stem}.json")
    for number in count(2):
        yield Path("outputs", f"{stem}-{number}.json")


def _create(path: Path, content: str) -> None:
    try:
        with contextlib.suppress(FileExistsError):  # a file in its place: `open` says so better
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise UserError(
            f"Cannot save {path}: {error.strerror}. Name a new file with --output."
        ) from None


def measure_resolution(sweeps: Sweeps) -> list[Result]:
    """A step, its twin, and the same with 5% more work."""
    defaults = ["+sweep.passes=20,20,21", "measure.seconds=14", "measure.interval=0"]
    if not sweeps.kind.is_host:  # a small layer would time only the host's launches
        width = min(1024, sweeps.kind.matrix_size // 4)
        defaults += [f"+sweep.width={width}", "+sweep.sequences=32"]
    return sweeps.run("Repeated", defaults=defaults)


def describe_resolution(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if result.values["status"] != "ok":
            yield f"The check could not run: {result.values['reason']}"
            return
    baseline, twin, planted = (result.values for result in results)
    environment = results[0].record.environment
    threads = text.count(environment.threads or 1, "thread")
    yield (
        f"{environment.gpu or environment.cpu}, {threads}: "
        f"a {text.number(baseline['step_ms'])} ms transformer step, in {baseline['sets']} sets"
    )
    for name, row, truth in (
        ("against itself", twin, 1.0),
        ("with 5% more work", planted, PLANTED),
    ):
        ratio, interval = text.ratio(row["ratio"], row["ratio_low"], row["ratio_high"])
        found = f"ratio {ratio} (95% interval {interval}), {row['verdict']}"
        yield f"  {name:<18} {found}; the truth is {truth:g}"
    yield ""
    yield from _advice(twin, planted, results[0].record.config)
    warnings = {w.kind: w.text for result in results for w in result.record.warnings}
    yield from (f"warning: {warning}" for warning in warnings.values())


def _advice(twin: dict[str, Any], planted: dict[str, Any], config: Config) -> Iterator[str]:
    seconds, on_host = config["measure"]["seconds"], runs_on_host(config)
    if twin["ratio_low"] is None:
        yield "With so few sets there is no interval, and nothing is resolved. Try measure.sets=8."
        return
    # An estimate that missed its truth shows more error than its interval admits.
    margin = max(
        max(row["ratio_high"] / row["ratio"] - 1, abs(row["ratio"] / truth - 1))
        for row, truth in ((twin, 1.0), (planted, PLANTED))
    )
    smallest = stats.MIN_EFFECT + _POWER * margin
    if smallest > _MOST_RESOLVABLE:
        cause = (
            "Threads that wait for a busy core are the usual cause, so try device.threads=1, or"
            if on_host
            else "Another process on the GPU, or its changing clock, is the usual cause, so try"
        )
        yield (
            f"Today this machine resolves only large differences: its ratios are out by up to "
            f"{margin:.0%}. {cause} a quieter time."
        )
        return
    yield (
        f"Today this machine resolves a difference of about {smallest:.1%}, "
        f"at measure.seconds={seconds:g}."
    )
    if smallest <= stats.SAME_WITHIN:
        yield "There is nothing to change."
    else:
        longer = math.ceil(
            seconds * (_POWER * margin / (stats.SAME_WITHIN - stats.MIN_EFFECT)) ** 2
        )
        other = "fewer threads with device.threads=1" if on_host else "a GPU that is not shared"
        yield (
            f"To resolve {stats.SAME_WITHIN:.0%}, try measure.seconds={longer}, a quieter time, or "
            f"{other}."
        )


def measure_rates(sweeps: Sweeps) -> list[Result]:
    counts = ["measure.seconds=1", "measure.sets=3", "measure.steps=null"]
    axes = [f"+sweep.size={sweeps.kind.matrix_size}", f"precision={','.join(_PRECISIONS)}"]
    return sweeps.run("MatrixProduct", *counts, *axes)


def describe_rates(results: Sequence[Result]) -> Iterator[str]:
    size = results[0].record.config["sweep"]["size"]
    yield f"Products of two {size} × {size} matrices:"
    for result in results:
        values, name = result.values, _PRECISIONS[result.labels["precision"]]
        if values["status"] != "ok":
            yield f"  {name}  {values['status']}: {values['reason']}"
            continue
        line = f"  {name}  {text.number(values['flops_per_s'] / 1e9):>9} GFLOP/s"
        if share := values.get("utilization_pct"):
            line += f", {share:.0f}% of the datasheet's peak"
        if any(warning.kind == "slow_half" for warning in result.record.warnings):
            device = "CPU" if runs_on_host(result.record.config) else "GPU"
            line += f", emulated: this {device} has no hardware for it"
        yield line + (", under other processes' load" if values["under_load"] else "")
