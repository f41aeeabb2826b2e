"""A point's causes in words, for any medium."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlbench.report import text
from mlbench.results.rows import MeasuredResult, Result, only_measured
from mlbench.results.schema import CAUSE_KINDS, Cause, Explanation

_NAMES = {"setting": "Settings", "time": "Time", "memory": "Memory", "host_reads": "Host reads"}
_UNITS = {"time": "ms", "memory": "MiB", "host_reads": "reads"}
_WHOLES = {"time": "a step", "memory": "at the peak", "host_reads": "a step"}
_WHOLE_HASH = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{32,}\b")
_PARTS = {"optimizer_state": "optimizer state", "other": "the rest"}


class Item(NamedTuple):
    amount: str
    place: str
    source: str = ""
    remarks: str = ""


class Section(NamedTuple):
    heading: str
    items: list[Item]


class Account(NamedTuple):
    """Of one point."""

    title: str
    sections: list[Section]


def accounts(results: Sequence[Result]) -> list[Account]:
    names = text.titles(results)
    return [_account(result, found, names) for result, found in explained(results)]


def explained(results: Sequence[Result]) -> list[tuple[MeasuredResult, Explanation]]:
    pairs = [(result, result.record.explanation) for result in only_measured(results)]
    return [(result, found) for result, found in pairs if found and (found.totals or found.reasons)]


def place_of(cause: Cause) -> str:
    return f"{cause.file}:{cause.line}"


def _account(result: MeasuredResult, found: Explanation, names: text.Titles) -> Account:
    title = "Where the step's costs lie"
    if baseline := result.record.baseline:
        theirs = [name for one, name in names.items() if one.record.id == baseline.id]
        title = (
            f"Why {names[result]} differs from {theirs[0] if theirs else result.values['baseline']}"
        )
    is_unclear = result.values.get("verdict") == "unclear"
    sections = [_section(found, kind, bool(baseline), is_unclear) for kind in CAUSE_KINDS]
    sections = [section for section in sections if section.heading]
    if baseline and not found.causes and not found.reasons:
        sections = [Section("No line or setting is shown to differ in its cost.", [])]
    return Account(_WHOLE_HASH.sub(r"\1", title), sections)


def _section(found: Explanation, kind: str, is_compared: bool, is_unclear: bool) -> Section:
    causes, name = found.of(kind), _NAMES[kind]
    if kind in found.reasons:
        return Section(f"{name}: unknown, since {found.reasons[kind]}", [])
    if kind == "setting":
        items = [
            Item(
                c.function,
                f"{c.note}, set at {place_of(c)}" if c.file else str(c.note),
                c.source or "",
            )
            for c in causes
        ]
        return Section(name if items else "", items)
    if kind not in found.totals or (is_compared and not causes):
        return Section("", [])
    total = found.totals[kind]
    heading = f"{name}: {_amount(total, kind, is_compared)} {_WHOLES[kind]}"
    if kind == "time" and is_unclear:
        heading += ", which is unclear. These lines do differ"
    if kind == "memory" and found.parts:
        parts = [f"{_PARTS.get(p, p)} {text.number(mib)}" for p, mib in _parts(found).items()]
        heading += f" ({', '.join(parts)})"
    items = [_item(cause, is_compared) for cause in causes]
    rest = total - sum((cause.change if is_compared else cause.value) or 0 for cause in causes)
    if items and abs(rest) > 1e-3 * abs(total):
        items.append(Item(_amount(rest, kind, is_compared), "the remainder"))
    return Section(heading, items)


def _parts(found: Explanation) -> dict[str, float]:
    """What no tensor of an operator's explains, such as a kernel's buffer, joins the rest."""
    named = {part: mib for part, mib in found.parts.items() if part != "other"}
    return named | {"other": max(0.0, found.totals["memory"] - sum(named.values()))}


def _item(cause: Cause, is_compared: bool) -> Item:
    amount = _amount((cause.change if is_compared else cause.value) or 0, cause.kind, is_compared)
    within = "" if cause.function in ("", "<module>") else f" in {cause.function}"
    return Item(amount, place_of(cause) + within, cause.source or "", "; ".join(_remarks(cause)))


def _remarks(cause: Cause) -> Iterator[str]:
    if cause.baseline is not None:
        sides = f"{_number(cause.baseline)} → {_number(cause.value or 0)}"
        if cause.change_low is not None and cause.change_high is not None:
            sides += f", a change of {_signed(cause.change_low)} to {_signed(cause.change_high)}"
        yield sides
    if cause.caller:
        yield f"called from the changed line {cause.caller}"
    if cause.inside and cause.kind == "time":
        yield f"mostly in {cause.inside}"
    if cause.note:
        yield cause.note


def _amount(value: float, kind: str, is_change: bool) -> str:
    unit = "read" if kind == "host_reads" and abs(value) == 1 else _UNITS[kind]
    return f"{_signed(value) if is_change else _number(value)} {unit}"


def _signed(value: float) -> str:
    return f"{'−' if value < 0 else '+'}{_number(abs(value))}"


def _number(value: float) -> str:
    value = round(value, 4)
    return text.number(int(value) if value == int(value) else value)
