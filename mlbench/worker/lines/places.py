"""Which frames of a stack are the user's, and how their files are named."""

import linecache
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

import mlbench
from mlbench.core.protocol import Charge, Frame
from mlbench.worker import sides
from mlbench.worker.imports import is_inside_mlbench, is_users

USERS, BUILT_IN, LIBRARY, HARNESS = range(4)
_PACKAGE = Path(mlbench.__file__).parent
_BUILT_IN = tuple(f"{_PACKAGE / name}{os.sep}" for name in ("workloads", "models", "optim", "data"))


class Place(NamedTuple):
    stack: tuple[tuple[str, int, str], ...]  # the innermost last, with the files as Python has them
    inside: str  # the library's innermost function below them
    is_users: bool = False


class Places:
    def __init__(self, project: Path, target: str) -> None:
        self.outermost: CodeType | None = None  # a forked process inherits the frames above this
        self._project = Path(os.path.realpath(project))
        self._package = target.partition(".")[0]
        self._owners: dict[str, int] = {}
        self._names: dict[str, str] = {}
        self._sources: dict[str, str] = {}

    def of(self, frame: FrameType | None) -> Place:
        """The user's frames. With none, a built-in workload's, or else a library's innermost."""
        users: list[Frame] = []
        built_in: list[Frame] = []
        library: Frame | None = None
        while frame and frame.f_code is not self.outermost:
            code = frame.f_code
            owner = self.owner(frame)
            if owner in (USERS, BUILT_IN):
                frames = users if owner == USERS else built_in
                frames.append((code.co_filename, frame.f_lineno or 0, code.co_qualname))
            elif owner == LIBRARY and not (library or users or built_in):
                library = code.co_filename, frame.f_lineno or 0, code.co_qualname
            frame = frame.f_back
        if frames := users or built_in:
            return Place(tuple(reversed(frames)), library[2] if library else "", True)
        return Place((library,) if library else (), "")

    def owner(self, frame: FrameType) -> int:
        file = frame.f_code.co_filename
        if file not in self._owners:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if is_inside_mlbench(file):
                self._owners[file] = BUILT_IN if file.startswith(_BUILT_IN) else HARNESS
            elif file == torch.overrides.__file__:  # which only a watch passes through
                self._owners[file] = HARNESS
            elif os.path.isfile(file) and (is_users(file) or package == self._package):
                self._owners[file] = USERS
            else:
                self._owners[file] = LIBRARY
        return self._owners[file]

    def charges(self, amounts: Mapping[Place, float]) -> list[Charge]:
        return [
            Charge([(self._name(file), *rest) for file, *rest in place.stack], place.inside, amount)  # type: ignore[misc]
            for place, amount in amounts.items()
            if place.stack
        ]

    def sources(self) -> dict[str, str]:
        """Of all the files that were named so far, since the parent drops a warm-up's slices."""
        return dict(self._sources)

    def _name(self, file: str) -> str:
        if file not in self._names:
            name = self._names[file] = self._relative(file)
            text = "".join(linecache.getlines(file))
            self._sources[name] = text.encode(errors="backslashreplace").decode()
        return self._names[file]

    def _relative(self, file: str) -> str:
        """To the repository or the working folder, or else to where it is imported from."""
        if is_users(file) and sides.current and (names := sides.current.names_of([file])):
            return names[0]
        real = Path(os.path.realpath(file))
        if is_users(file):
            return os.path.relpath(real, self._project)
        roots = [Path(os.path.realpath(root)) for root in (*sys.path, str(_PACKAGE.parent))]
        inside = [str(real.relative_to(root)) for root in roots if real.is_relative_to(root)]
        return min(inside, key=len, default=file)
