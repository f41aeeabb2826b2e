"""The edits to the user's source that would make each change by hand. No file is written."""

import ast
import json
import linecache
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from mlbench.agent.changes.sites import Site
from mlbench.core.protocol import Edit

_INDENT = "    "


class _Source:
    """One file. Its offsets are of bytes, as the syntax tree's are."""

    def __init__(self, file: str) -> None:
        self.lines = linecache.getlines(file)
        self.text = "".join(self.lines).encode()
        self.tree = ast.parse("".join(self.lines))

    def offset(self, line: int, column: int = 0) -> int:
        return len("".join(self.lines[: line - 1]).encode()) + column

    def span(self, node: Any) -> tuple[int, int]:
        start = self.offset(node.lineno, node.col_offset)
        return start, self.offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))].decode()

    def indent(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip())]

    def call_at(self, site: Site) -> ast.Call | None:
        """By its end, since Python moves the start of a method's call to the method's line."""
        _, last_line, _, last_column = site.span
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        ends = (last_line, last_column)
        return next((c for c in calls if (c.end_lineno, c.end_col_offset) == ends), None)

    def statements_round(self, line: int) -> list[ast.stmt]:
        """The outermost first. One that shares its line with the one before is left out."""
        found: dict[int, ast.stmt] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
                found.setdefault(node.lineno, node)
        return list(found.values())


class Editor:
    """With no site, as where a command has no file of the user's, only the key is noted."""

    def __init__(self) -> None:
        self.changed: set[str] = set()  # the keys that made a difference
        self._splices: dict[str, dict[tuple[int, int, str], None]] = defaultdict(dict)
        self._source = cache(_Source)

    def before(
        self, key: str, site: Site | None, lines: Sequence[str], leaves_loops: bool = False
    ) -> None:
        self.changed.add(key)
        if site is None:
            return
        statements = self._source(site.file).statements_round(site.line)
        chosen = statements[-1]
        for statement in reversed(statements) if leaves_loops else ():
            if isinstance(statement, ast.FunctionDef):
                break
            if isinstance(statement, ast.For | ast.While):
                chosen = statement
        self._insert(site, chosen.lineno, lines)

    def at_top_level(self, key: str, site: Site | None, lines: Sequence[str]) -> None:
        self.changed.add(key)
        if site:
            outermost = self._source(site.file).statements_round(site.line)[0]
            first = [*getattr(outermost, "decorator_list", []), outermost][0]
            self._insert(site, first.lineno, lines)

    def around(self, key: str, first: Site | None, after: Site | None, header: str) -> None:
        """Open a block at `first`. It ends before `after`, or else holds that one statement."""
        self.changed.add(key)
        if first is None:
            return
        source = self._source(first.file)
        inside = source.statements_round(first.line)
        outside = source.statements_round(after.line) if after else inside[:-1]
        start = next((one for one in inside if one not in outside), None)
        end = next((one for one in outside if one not in inside), None)
        if start is None or (after and (end is None or end.lineno < start.lineno)):
            self._remark(key, first, f"Run the forward pass and the loss {header.rstrip(':')}")
            return
        self._insert(first, start.lineno, [header])
        for line in range(start.lineno, end.lineno if end else (start.end_lineno or 0) + 1):
            if source.lines[line - 1].strip():
                self._splice(first, source.offset(line), source.offset(line), _INDENT)

    def arguments(
        self,
        keys: Collection[str],
        site: Site | None,
        made: object,
        values: Mapping[str, Any],
        positions: Sequence[str] = (),
    ) -> None:
        """Have the call that makes this object pass these values."""
        self.changed.update(keys)
        if site is None or not values:
            return
        source, call = self._source(site.file), self.call_that_makes(site, made)
        texts = {name: _as_python(value) for name, value in values.items()}
        if call is None:
            wanted = ", ".join(f"{name}={text}" for name, text in texts.items())
            self._remark(min(keys), site, f"Have this pass {wanted} to {type(made).__name__}")
            return
        given: dict[str | None, ast.expr] = dict(zip(positions, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords}
        for name in texts.keys() & given.keys():
            self._splice(site, *source.span(given[name]), texts[name])
        new = {name: text for name, text in texts.items() if name not in given}
        if new and (unpacked := given.get(None)):  # which may hold these names already
            pairs = ", ".join(f'"{name}": {text}' for name, text in new.items())
            self._splice(site, *source.span(unpacked), f"{{**{source.text_of(unpacked)}, {pairs}}}")
        elif new:
            closing = source.span(call)[1] - 1
            self._append(site, closing, call, [f"{name}={text}" for name, text in new.items()])

    def call_that_makes(self, site: Site, made: object) -> ast.Call | None:
        """None if the user's line only calls a library that makes it."""
        call = self._source(site.file).call_at(site)
        names = {"__init__", *(kind.__name__ for kind in type(made).__mro__)}
        return call if call and (site.is_direct or _callee(call) in names) else None

    def instead(
        self, key: str, site: Site | None, callees: Collection[str], new: Callable[[str], str]
    ) -> None:
        """Replace a call of one of these. `new` gets the text before the callee's dot."""
        self.changed.add(key)
        if site is None:
            return
        source = self._source(site.file)
        call = source.call_at(site)
        if call is None or _callee(call) not in callees:
            self._remark(key, site, f"Have this call {new('…').splitlines()[0]}")
            return
        owner = source.text_of(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        text = new(owner).replace("\n", f"\n{source.indent(call.lineno)}")
        self._splice(site, *source.span(call), text)

    def edits(self, name_of: Callable[[str], str]) -> Iterator[Edit]:
        for file, splices in self._splices.items():
            source, pieces, done = self._source(file), [], 0
            for start, end, text in sorted(splices, key=lambda splice: splice[:2]):
                pieces += [source.text[done:start].decode(), text]
                done = max(done, end)
            old = "".join(source.lines).split("\n")
            new = "".join([*pieces, source.text[done:].decode()]).split("\n")
            for kind, start, end, *replacing in SequenceMatcher(
                None, old, new, False
            ).get_opcodes():
                if kind != "equal":
                    yield Edit(name_of(file), start + 1, old[start:end], new[slice(*replacing)])

    def _append(self, site: Site, closing: int, call: ast.Call, arguments: list[str]) -> None:
        source, added = self._source(site.file), ", ".join(arguments)
        ends = [source.span(one)[1] for one in (*call.args, *call.keywords)]
        is_bracketed = bool(ends) and source.text[max(ends) : closing].lstrip().startswith(b")")
        at = closing if is_bracketed or not ends else max(ends)
        needs_comma = bool(ends) and not source.text[:at].rstrip().endswith(b",")
        self._splice(site, at, at, f", {added}" if needs_comma else added)

    def _remark(self, key: str, site: Site, text: str) -> None:
        self.before(key, site, [f"# {text}."])

    def _insert(self, site: Site, line: int, lines: Sequence[str]) -> None:
        source = self._source(site.file)
        needs_torch = not site.has_torch and any("torch." in text for text in lines)
        at = source.offset(line)
        for text in ["import torch"] * needs_torch + ["\n".join(lines)]:
            indented = "".join(f"{source.indent(line)}{one}\n" for one in text.split("\n"))
            self._splice(site, at, at, indented)

    def _splice(self, site: Site, start: int, end: int, text: str) -> None:
        self._splices[site.file][start, end, text] = None


def _callee(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _as_python(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)
