"""Test mlbench on this device, and say what it can resolve today."""

import argparse
import contextlib
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

import msgspec

from mlbench import __version__
from mlbench.core.errors import UserError
from mlbench.launch.launcher import Launcher
from mlbench.modes.check import resolution
from mlbench.modes.check.answers import Answer, known_answers
from mlbench.modes.check.sweeps import Sweeps
from mlbench.report import text
from mlbench.results.rows import Result
from mlbench.run.progress import Progress

USAGE = ("[key=value ...]", "test mlbench here, and say what it can resolve")


def main(options: argparse.Namespace, progress: Callable[[], Progress]) -> int:
    typed, output = options.overrides, options.output
    _refuse_mistakes(typed, output)
    with tempfile.TemporaryDirectory(prefix="mlbench-check-") as scratch, Launcher() as launcher:
        sweeps = Sweeps(launcher, Path(scratch), typed, progress)
        steps = resolution.measure(sweeps)
        products = resolution.measure_rates(sweeps)
        print("Testing known answers. One point is meant to run out of memory.", file=sys.stderr)
        answers = known_answers(sweeps)
    lines = [
        *resolution.describe(steps),
        "",
        *resolution.describe_rates(products),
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
