"""Which line of the baseline is which line of the point, so that code that moved is no cause."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

from mlbench.core.protocol import Frame

# difflib's ratio from which two lines are taken for one that was edited: anywhere, or nearby.
_ALIKE, _ALIKE_BESIDE = 0.6, 0.45
_CALL = re.compile(r"[\w\])]\(")
_LOOKED_ABOVE = 3  # lines


class Line(NamedTuple):
    file: str
    number: int
    is_gone: bool = False  # it is the baseline's, and the point has nothing like it


class Matching:
    """Each side has its files' texts, and the frames that ran."""

    def __init__(
        self,
        old_sources: Mapping[str, str],
        new_sources: Mapping[str, str],
        old_frames: Iterable[Frame],
        new_frames: Iterable[Frame],
    ) -> None:
        self._old, self._new = _stripped(old_sources), _stripped(new_sources)
        self._to_new: dict[Line, Line] = {}
        for file in self._old.keys() & self._new.keys():
            self._match_by_diff(file)
        self._unedited = set(self._to_new.values())
        old = {Line(file, number, True): name for file, number, name in old_frames}
        new = {Line(file, number): name for file, number, name in new_frames}
        self.functions = old | new
        # A diff may pair a line that runs with a copy that does not.
        ran = {self._to_new[line] for line in old if line in self._to_new}
        self._match_by_text(
            [line for line in old if self._to_new.get(line) not in new],
            [line for line in new if line not in ran],
        )
        self.functions = {
            self.of_old(*line[:2]): name for line, name in old.items()
        } | self.functions
        self._ran_before = {self.of_old(*line[:2]) for line in old}

    def of_old(self, file: str, number: int) -> Line:
        line = Line(file, number, is_gone=True)
        return self._to_new.get(line, line)

    def text(self, line: Line) -> str:
        lines = (self._old if line.is_gone else self._new).get(line.file, [])
        return lines[line.number - 1] if 0 < line.number <= len(lines) else ""

    def is_unedited(self, line: Line) -> bool:
        return line in self._unedited

    def has_changed(self, line: Line) -> bool:
        """Whether it was edited, or runs only on the point's side."""
        return not line.is_gone and (line not in self._unedited or line not in self._ran_before)

    def edited(self) -> list[Line]:
        """The point's new and edited lines, in the files that both sides have."""
        shared = (file for file in self._new if file in self._old)
        lines = (Line(file, n + 1) for file in shared for n in range(len(self._new[file])))
        return [line for line in lines if line not in self._unedited and _is_code(self.text(line))]

    def edit_without_call_above(self, line: Line) -> Line | None:
        """Python takes no sample until a call, so the time of `x in big_list` shows below it."""
        if line.is_gone or line not in self._unedited:
            return None
        above = (Line(line.file, line.number - n) for n in range(1, _LOOKED_ABOVE + 1))
        for one in above:
            text = self.text(one)
            is_silent = _is_code(text) and not _CALL.search(text) and one not in self.functions
            if is_silent and one not in self._unedited:
                return one
        return None

    def _match_by_diff(self, file: str) -> None:
        old, new = self._old[file], self._new[file]
        blocks = (
            [(0, 0, len(old))]
            if old == new
            else SequenceMatcher(None, old, new).get_matching_blocks()
        )
        for old_start, new_start, size in blocks:
            for offset in range(1, size + 1):
                self._to_new[Line(file, old_start + offset, True)] = Line(file, new_start + offset)

    def _match_by_text(self, old: list[Line], new: list[Line]) -> None:
        """The most alike first. A line that the diff has paired gives way only to its very text."""
        pairs = []
        for before in old:
            for after in new:
                is_beside = self.functions[before] == self.functions[after]
                least = 1 if before in self._to_new else _ALIKE_BESIDE if is_beside else _ALIKE
                texts = SequenceMatcher(None, self.text(before), self.text(after))
                if texts.quick_ratio() >= least and (likeness := texts.ratio()) >= least:
                    distance = abs(before.number - after.number)
                    pairs.append((-likeness, not is_beside, distance, before, after))
        taken: set[Line] = set()
        for *_, before, after in sorted(pairs):
            if before not in taken and after not in taken:
                taken |= {before, after}
                self._to_new[before] = after
                if self.text(before) == self.text(after):
                    self._unedited.add(after)


def _stripped(sources: Mapping[str, str]) -> dict[str, list[str]]:
    return {file: [line.strip() for line in text.split("\n")] for file, text in sources.items()}


def _is_code(text: str) -> bool:
    return bool(text) and not text.startswith("#")
