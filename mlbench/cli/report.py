"""`python -m mlbench report`: saved records to a page, a table or an exit code."""

import argparse
import contextlib
import math
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from mlbench.cli.parser import Parser
from mlbench.core.errors import UserError
from mlbench.modes import table_of
from mlbench.report import formats
from mlbench.report.formats import holds_exactly, is_our_page, write_summaries
from mlbench.report.gate import Limits, gate
from mlbench.report.terminal import full_text
from mlbench.report.text import UNPAIRED, printable
from mlbench.results.folder import REPORT, SUMMARY, latest_folder
from mlbench.results.reading import (
    MANIFEST,
    RECORD,
    empty_sweeps,
    is_foreign_record,
    is_sweep_folder,
    own_record_files,
)
from mlbench.results.rows import NoReadableRecord, Result, read

COMBINED = "mlbench-report.html"  # of anything but one whole sweep
AsTable = Callable[[Sequence[Result]], str]
_TABLES: dict[str, AsTable] = {
    "text": partial(full_text, table_of=table_of),
    "md": partial(formats.markdown, table_of=table_of),
    "csv": formats.csv,
    "json": formats.json_rows,
}


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    limits = Limits(options.max_ratio, options.max_memory_ratio, options.max_new_host_reads)
    gating = any(limit is not None for limit in limits)
    paths, output = options.paths or [latest_folder()], options.output
    if not options.paths:
        _say(f"The latest sweep is {paths[0]}")
    results, problems = _read(paths, gating)
    kind = options.format or (output.suffix.lower().lstrip(".") if output else None)
    if not gating:  # the gate lists them among its findings
        for problem in problems:
            _say(f"warning: {problem}")
    several = len({result.record.sweep.id for result in results}) > 1
    if several:
        _say(UNPAIRED)
    code, lines = gate(results, problems, limits) if gating else (0, [])
    tables = _TABLES | {"md": partial(formats.markdown, table_of=table_of, findings=lines)}
    if (results or kind == "md") and (options.format or output or not gating):
        folder = _whole_folder(paths, results) if results and not several else None
        _deliver(kind, tables.get(kind or ""), output, folder, results, problems)
    for line in lines:
        print(printable(line), file=sys.stderr if kind in _TABLES and not output else sys.stdout)
    return code


def _parser() -> Parser:
    parser = Parser(
        prog="python -m mlbench report",
        description=f"Rebuild {REPORT} from saved records, print their table, or gate CI.",
        epilog="With a limit, the exit code is 0 if every point is within it, 1 if one is above "
        "it, and 3 if the data cannot decide. Bad input exits with 2.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=_path,
        metavar="DIR",
        help="a sweep or a folder of them; by default the latest",
    )
    add(
        "--format",
        choices=["html", *_TABLES],
        help="all but html print the table, with every column",
    )
    add("--output", type=_path, metavar="FILE", help="write here; its suffix sets the format")
    add("--max-ratio", type=_limit, metavar="R", help="limit on step time over the baseline's")
    add("--max-memory-ratio", type=_limit, metavar="R", help="the same for peak memory")
    add(
        "--max-new-host-reads",
        type=_count,
        metavar="N",
        help="limit on those that `why` finds in a step",
    )
    return parser


def _path(text: str) -> Path:
    if not text:  # an unset shell variable would mean the working directory
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _limit(text: str) -> float:
    try:
        if 0 < (limit := float(text)) < math.inf:
            return limit
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a ratio above 0, such as 1.05 for 5% more")


def _count(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (count := float(text)) < math.inf:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0")


def _read(paths: Sequence[Path], gating: bool) -> tuple[list[Result], list[str]]:
    empty = [
        f"{folder} has no records: its sweep stopped before it measured a point. Finish it with "
        f"python -m mlbench resume {shlex.quote(str(folder))}"
        for path in paths
        for folder in empty_sweeps(path)
    ]
    try:
        results, problems = read(paths)
    except NoReadableRecord as error:
        if gating and all(path.is_dir() or path.name == RECORD for path in paths):
            return [], [str(error)]  # damaged records are no fault of the command
        raise
    if not results and not gating:
        raise UserError(" ".join(empty[:1]))
    return results, problems + empty


def _whole_folder(paths: Sequence[Path], results: Sequence[Result]) -> Path | None:
    """The one sweep's folder, if all of it was read."""
    first = results[0].path.parent.parent
    folders = {result.path.parent.resolve().parent for result in results}
    is_covered = any(first.resolve().is_relative_to(path.resolve()) for path in paths)
    return first if is_covered and folders == {first.resolve()} else None


def _deliver(
    kind: str | None,
    as_table: AsTable | None,
    output: Path | None,
    folder: Path | None,
    results: Sequence[Result],
    problems: Sequence[str],
) -> None:
    """Print the table, or write `output`, or the summaries of `folder`, or a combined page."""
    if output:
        _refuse_sweeps_file(output, folder, kind)
        _write(output, as_table, results, problems)
    elif as_table:
        sys.stdout.write(as_table(results))
    elif folder:
        _write_summaries(folder, results, problems)
    else:
        _refuse_users_file(Path(COMBINED), is_our_page)
        _write(Path(COMBINED), None, results, problems)


def _write_summaries(folder: Path, results: Sequence[Result], problems: Sequence[str]) -> None:
    if not is_sweep_folder(folder):
        _refuse_users_file(folder / REPORT, is_our_page)
        _refuse_users_file(folder / SUMMARY, lambda path: holds_exactly(path, formats.csv(results)))
    try:
        write_summaries(folder, results, problems, table_of)
    except UserError as error:
        raise _unwritable(folder, error.__cause__) from error
    _say(f"Wrote {folder / REPORT} and {SUMMARY}")


def _write(
    output: Path, as_table: AsTable | None, results: Sequence[Result], problems: Sequence[str]
) -> None:
    if as_table:
        content = as_table(results)
    else:
        from mlbench.report.page import page

        content = page(results, problems, table_of)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(content, encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise _unwritable(output, error) from error
    _say(f"Wrote {output}")


def _refuse_users_file(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if os.path.lexists(path) and not is_ours(path):
        raise UserError(
            f"{path} exists, and mlbench cannot tell that it wrote it. Nothing was written. "
            "Move it away, or name the file to write with --output."
        )


def _refuse_sweeps_file(output: Path, folder: Path | None, kind: str | None) -> None:
    """Refuse to write over a sweep's files, except its page or CSV with a new one of its own."""
    target = output.resolve()
    own = {"csv": SUMMARY}.get(kind) if kind in _TABLES else REPORT
    if folder and target.parent == folder.resolve() and target.name == own:
        return
    is_record = target.name == RECORD and target.exists() and not is_foreign_record(target)
    in_sweep = target.name in (MANIFEST, REPORT, SUMMARY) and (
        is_sweep_folder(target.parent) or own_record_files(target.parent)
    )
    if is_record or in_sweep:
        raise UserError(f"{output} is a sweep's own file. Give another --output.")


def _unwritable(path: Path, error: BaseException | None) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"Cannot write to {path}: {cause}. Give an --output file that can be written.")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
