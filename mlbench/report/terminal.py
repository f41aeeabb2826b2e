"""The table in 100 columns: one block of what matters most, or all of it in several."""

import io
import os.path
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from mlbench.report import causes, text
from mlbench.report.table import Column, Rank, Table, Tabulate
from mlbench.report.text import WIDTH, by_sweep, printable, titles
from mlbench.results.folder import shown_path
from mlbench.results.rows import Result, only_measured

_GAP = 2
_LABELS_WIDTH = 46
_CELL_WIDTH = 40
_STYLES = {"faster": "green", "slower": "red", "unclear": "yellow", "oom": "yellow"}
_STYLES |= {"skipped": "dim", "error": "bold red", "timeout": "bold red", "interrupted": "dim"}
_STYLES |= {"yes": "green", "close": "yellow", "no": "red"}
Runs = Sequence[Sequence[Column]]


def print_table(results: Sequence[Result], table_of: Tabulate) -> None:
    _print(_console(), results, table_of(results), every_column=False)


def full_text(results: Sequence[Result], table_of: Tabulate) -> str:
    """Each sweep's table with every column. Those that do not fit go on below."""
    written = io.StringIO()
    console, sweeps = _console(written), by_sweep(results)
    for name, own in sweeps.items():
        if len(sweeps) > 1:
            console.print(f"\n{printable(name)}")
        _print(console, own, table_of(own), every_column=True)
    return written.getvalue()


def _console(file: io.StringIO | None = None) -> Console:
    return Console(
        file=file,
        force_terminal=False if file else None,
        width=WIDTH,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
    )


def _print(console: Console, results: Sequence[Result], content: Table, every_column: bool) -> None:
    def say(line: str, style: str = "", indent: str = "  ") -> None:
        wrapped = textwrap.fill(
            printable(line), WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
        console.print(Text(wrapped, style))

    console.print()
    if content.question:
        say(content.question, "bold")
    for line in content.heading:
        say(line)
    labels, keys = _narrow_labels(content.labels)
    if every_column:
        blocks, legend = _blocks(labels, content.columns), content.whole_legend
    else:
        room = WIDTH + _GAP - sum(map(_width, labels))
        folder = shlex.quote(shown_path(results[0].path.parent.parent))
        shown, notes = one_block(content.columns, room, _width, folder)
        blocks = [labels + shown]
        keys += notes
        legend = [*content.legend, *(column.meaning for column in shown if column.meaning)]
    for block in blocks:
        console.print()
        console.print(_rich_table(block))
    console.print()
    for line in [*keys, *legend]:
        say(line, "dim")
    for line in content.failures:
        say(line)
    for line in content.warnings:
        say(f"warning: {line}", "yellow")
    for line in _profiles(results):
        say(line)
    if keys or legend or content.failures or content.warnings:
        console.print()
    for line in content.answer:
        say(line, "bold", indent="")
    for line in content.to_paste:  # a line break would cut a command short
        console.print(Text(printable(line), "bold"), soft_wrap=True)
    for account in causes.accounts(results):
        console.print()
        say(account.title, "bold")
        for section in account.sections:
            console.print()
            say(section.heading)
            width = max((len(item.amount) for item in section.items), default=0)
            indent = " " * (width + 4)
            for item in section.items:
                remarks = f" ({item.remarks})" if item.remarks else ""
                say(f"  {item.amount:>{width}}  {item.place}{remarks}", indent=indent)
                if item.source:
                    say(f"{indent}  {item.source}", "cyan", indent=f"{indent}    ")


def _header_lines(column: Column) -> list[str]:
    header = printable(column.header)
    if len(header) <= 1 + max(map(len, column.cells)) or " " not in header:
        return [header]
    return header.rsplit(" ", 1)


def _width(column: Column) -> int:
    texts = [*_header_lines(column), *map(printable, column.cells)]
    return min(_CELL_WIDTH, max(map(cell_len, texts))) + _GAP


def _narrow_labels(labels: list[Column]) -> tuple[list[Column], list[str]]:
    """Long values lose the folder that they share. Failing that, rows get numbers and a key."""
    if sum(map(_width, labels)) <= _LABELS_WIDTH and all(
        cell_len(cell) <= _CELL_WIDTH for column in labels for cell in column.cells
    ):
        return labels, []
    shortened, keys = [], []
    for column in labels:
        folder = "/".join(os.path.commonprefix([cell.split("/")[:-1] for cell in column.cells]))  # noqa: RUF071
        if folder:
            keys.append(f"{column.header}: … is {folder}")
        cells = [f"…{cell.removeprefix(folder)}" if folder else cell for cell in column.cells]
        shortened.append(Column(column.header, cells, numeric=False))
    if sum(map(_width, shortened)) <= min(_LABELS_WIDTH, _CELL_WIDTH):
        return shortened, keys
    rows = zip(*([f"{c.header}={cell}" for cell in c.cells] for c in labels), strict=True)
    keys = [f"#{number}: {' '.join(row)}" for number, row in enumerate(rows, 1)]
    return [Column("point", [key.partition(":")[0] for key in keys], numeric=False)], keys


def _blocks(labels: list[Column], runs: list[list[Column]]) -> list[list[Column]]:
    unbroken: list[list[Column]] = []
    for run in runs:
        if run[0].rank == Rank.SECOND_VERDICT:
            unbroken[-1] += run
        else:
            unbroken.append(list(run))
    blocks = [list(labels)]
    for run in unbroken:
        if sum(map(_width, blocks[-1] + run)) - _GAP > WIDTH:
            blocks.append(list(labels))
        blocks[-1] += run
    return blocks


def _rich_table(columns: list[Column]) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for column in columns:
        header = Text("\n".join(_header_lines(column)))
        justify = "right" if column.numeric else "left"
        drawn.add_column(header, justify=justify, max_width=_CELL_WIDTH, overflow="fold")  # type: ignore[arg-type]
    for row in zip(*(column.cells for column in columns), strict=True):
        styles = [
            _STYLES.get(cell, "") if c.header in ("verdict", "fits") else ""
            for c, cell in zip(columns, row, strict=True)
        ]
        drawn.add_row(*map(Text, map(printable, row), styles))
    return drawn


def _profiles(results: Sequence[Result]) -> Iterator[str]:
    names = titles(results)
    for result in only_measured(results):
        if not (profile := result.record.profile):
            continue
        title = names[result]
        if not profile.trace:
            yield f"{title}: no trace: {profile.reason}"
            continue
        values = result.values
        work = f"FLOPs unknown ({values.get('flops_reason')})"
        if values.get("flops"):
            work = f"{text.number(values['flops'] / 1e9)} GFLOP a step"
            work += f" at {text.number(values['flops_per_s'] / 1e9)} GFLOP/s"
        yield f"{title}: {work}. Trace: {os.path.relpath(result.path.parent / profile.trace)}"
        if profile.note:
            yield f"  {profile.note}"
        for operator in profile.operators[:5]:
            yield (
                f"  {operator.share:4.0%} {text.number(operator.self_ms):>8} ms  "
                f"{operator.name} × {operator.calls_per_step:g}"
            )


def one_block(
    runs: Runs, room: int, width: Callable[[Column], int], folder: str
) -> tuple[list[Column], list[str]]:
    """The columns that say something and fit, in their order, and notes on the others."""
    telling = [run for run in runs if run[0].constant is None]
    kept: set[int] = set()
    for index, run in sorted(
        enumerate(telling), key=lambda item: (item[1][0].rank, -item[1][0].moves)
    ):
        is_stranded = run[0].rank == Rank.SECOND_VERDICT and index - 1 not in kept
        if (needed := sum(map(width, run))) <= room and not is_stranded:
            kept.add(index)
            room -= needed
    shown = [column for index in sorted(kept) for column in telling[index]]
    left_out = [run[0] for index, run in enumerate(telling) if index not in kept]
    return shown, list(
        _notes([run[0] for run in runs if run[0].constant is not None], left_out, folder)
    )


def _notes(constant: Sequence[Column], left_out: Sequence[Column], folder: str) -> Iterator[str]:
    if said := [f"{column.header} {column.constant}" for column in constant if column.constant]:
        yield f"The same in every measured row: {'; '.join(said)}"
    if names := [c.full_name or c.header for c in left_out if c.rank != Rank.SECOND_VERDICT]:
        yield f"No room for {', '.join(names)}."
        yield f"To see every column: python -m mlbench report {folder} --format text"
