"""The table for a spreadsheet, a script or a pull request, and the summaries beside the records."""

import html
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mlbench.report import causes
from mlbench.report.table import Table, Tabulate, machines
from mlbench.report.text import UNPAIRED, by_sweep, printable
from mlbench.results.folder import REPORT, SUMMARY, write_text
from mlbench.results.frames import frame
from mlbench.results.rows import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# An underscore within a word is no emphasis. A dollar starts maths on GitHub.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
# How page.html.jinja begins, in every release. A page that begins otherwise is never overwritten.
_PAGE_START = b"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src 'unsafe-inline'">
<title>mlbench: """


def csv(results: Sequence[Result]) -> str:
    rows = frame(results)
    for name in rows.columns[rows.dtypes == "object"]:
        rows[name] = pd.Series(map(_never_a_formula, rows[name]), dtype="object")
    header = [_never_a_formula(name) for name in rows.columns]
    return rows.to_csv(index=False, header=header, lineterminator="\r\n")


def json_rows(results: Sequence[Result]) -> str:
    rows = [{k: _plain(v) for k, v in row.items()} for row in frame(results).to_dict("records")]
    return json.dumps(rows, indent=1, allow_nan=False) + "\n"


def markdown(results: Sequence[Result], table_of: Tabulate, findings: Sequence[str] = ()) -> str:
    """A gate's `findings` come first, with the gravest, which is the verdict, in bold."""
    sweeps, parts = by_sweep(results), []
    if findings:
        verdict, _, why = findings[-1].partition(": ")
        parts.append(f"**{verdict.capitalize()}:** {_escaped(why)}\n")
        parts += ["".join(f"- {_escaped(line)}\n" for line in reversed(findings[:-1]))]
    if len(sweeps) > 1:
        parts.append(f"{UNPAIRED}\n")
    for name, own in sweeps.items():
        if len(sweeps) > 1:
            parts.append(f"### {_escaped(name)}\n")
        content = table_of(own)
        parts.append(_markdown_table(content) + _markdown_causes(own))
        if not findings:
            parts += [f"{_escaped(sentence)}\n" for sentence in content.answer]
        if content.to_paste:
            parts.append("".join(f"    {printable(line)}\n" for line in content.to_paste))
        command = own[-1].record.sweep.command
        by = f" by {_code(command)}" if command else ""
        machine = "; ".join(machines(own)) or own[-1].record.environment.machine
        parts.append(f"Run{by} on {_escaped(machine)}.\n")
    return "\n".join(filter(None, parts))


def _markdown_table(content: Table) -> str:
    """One sweep's table, with the notes without which its marks and gaps cannot be read."""
    columns = [*content.labels, *(column for run in content.columns for column in run)]
    lines = [
        _row(_escaped(column.header) for column in columns),
        _row("--:" if column.numeric else ":--" for column in columns),
        *(_row(map(_escaped, row)) for row in zip(*(c.cells for c in columns), strict=True)),
    ]
    notes = [*content.whole_legend, *content.failures, *(f"warning: {w}" for w in content.warnings)]
    if notes:
        lines += ["", *(f"- {_escaped(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def _markdown_causes(results: Sequence[Result]) -> str:
    lines = []
    for account in causes.accounts(results):
        lines += ["", f"**{_escaped(account.title)}**", ""]
        for section in account.sections:
            lines.append(f"- {_escaped(section.heading)}")
            for item in section.items:
                source = f": {_code(item.source)}" if item.source else ""
                remarks = f" ({_escaped(item.remarks)})" if item.remarks else ""
                lines.append(
                    f"  - **{_escaped(item.amount)}** {_escaped(item.place)}{source}{remarks}"
                )
    return "".join(f"{line}\n" for line in lines)


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {printable(text)} {fence}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(printable(text).strip(), quote=False))


def _never_a_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _plain(cell: Any) -> Any:
    if pd.isna(cell) or (isinstance(cell, float) and math.isinf(cell)):
        return None
    return cell.isoformat() if isinstance(cell, pd.Timestamp) else cell


def write_summaries(
    folder: Path, results: Sequence[Result], problems: Sequence[str], table_of: Tabulate
) -> None:
    from mlbench.report.page import page

    write_text(folder / REPORT, page(results, problems, table_of))
    write_text(folder / SUMMARY, csv(results))


def is_our_page(path: Path) -> bool:
    return _first_bytes(path, len(_PAGE_START)) == _PAGE_START


def holds_exactly(path: Path, text: str) -> bool:
    """Whether writing the text there would change nothing."""
    content = text.encode(errors="backslashreplace")
    return _first_bytes(path, len(content) + 1) == content


def _first_bytes(path: Path, amount: int) -> bytes | None:
    """None for anything but a plain file that can be read. mlbench writes no links."""
    if path.is_symlink() or not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            return file.read(amount)
    except OSError:
        return None
