"""Making a worker see one revision of the user's repository, and checking that it did.

It imports no torch, so that a new interpreter can enter its side before any library loads.
"""

import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.protocol import Side

_MLBENCH = Path(mlbench.__file__).resolve().parent
_STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_INSTALLED = {"site-packages", "dist-packages"}

current: "SideView | None" = None  # of this process


class SideView:
    def __init__(self, side: Side) -> None:
        self._side, self._folder = side, Path(side.folder)
        # The deepest first, since one checkout may lie inside another.
        self._checkouts = sorted(map(Path, side.checkouts), reverse=True)

    def own(self, path: str) -> str:
        """This side's version of a path in the repository. Any other path comes back as it is."""
        real = Path(os.path.realpath(path))
        is_library = real.is_relative_to(_MLBENCH) or real.is_relative_to(_STANDARD_LIBRARY)
        if is_library or is_installed(real):
            return path
        if self._side.commit and real.is_relative_to(self._folder):
            return path
        for checkout in self._checkouts:
            if real.is_relative_to(checkout):
                twin = self._folder / real.relative_to(checkout)
                return path if os.path.realpath(twin) == str(real) else str(twin)
        return path

    def foreign_files(self) -> list[str]:
        """The imported files that are another side's."""
        files = filter(None, map(file_of, list(sys.modules.values())))
        outside = [file for file in files if not is_installed(file)]
        return [file for file in outside if os.path.isabs(file) and self.own(file) != file]

    def enter_folder(self) -> None:
        os.environ["PWD"] = self._own_working_folder()
        os.chdir(os.environ["PWD"])

    def redirect_imports(self) -> None:
        sys.path[:] = map(self._own_entry, sys.path)
        if entries := os.environ.get("PYTHONPATH"):  # for the processes that it starts
            own = map(self._own_entry, entries.split(os.pathsep))
            if (joined := os.pathsep.join(own)) != entries:
                os.environ["PYTHONPATH"] = joined
        sys.path_hooks.insert(0, self._finder_of_own_folder)
        sys.path_importer_cache.clear()
        sys.meta_path[:] = [
            _Redirected(finder, self.own) if _is_editable_install(finder) else finder
            for finder in sys.meta_path
        ]

    def _own_working_folder(self) -> str:
        return str(self._folder / Path.cwd().relative_to(self._side.root))

    def _own_entry(self, entry: str) -> str:
        # A process that this one spawns must still find the mlbench that is running.
        holds_mlbench = Path(os.path.realpath(entry)) == _MLBENCH.parent
        return entry if holds_mlbench or not os.path.isabs(entry) else self.own(entry)

    def _finder_of_own_folder(self, entry: str) -> Any:
        """For a folder that the user's code adds to sys.path later."""
        own = self.own(entry)
        if own == entry:
            raise ImportError
        return _FolderFinder(own)

    def with_own_paths(self, value: Any) -> Any:
        """A config in which each absolute path, alone or as --name=path, is this side's."""

        def own_word(word: str) -> str:
            flag = word[: word.find("=") + 1] if word.startswith("-") else ""
            path = word.removeprefix(flag)
            return flag + self.own(path) if os.path.isabs(path) and "\0" not in path else word

        return _map_texts(own_word, value)

    def with_users_paths(self, value: Any) -> Any:
        """For what is saved or shown, which outlives the copy."""
        return _map_texts(lambda text: text.replace(self._side.folder, self._side.root), value)

    def recorded_name(self, path: Path) -> str | None:
        """A name that tells a commit's file from the checkout's. None on the checkout's side."""
        if self._side.commit is None:
            return None
        real = path.resolve()
        if not real.is_relative_to(self._folder):
            return str(real)
        name = str(real.relative_to(self._folder))
        if name in self._side.borrowed:
            return os.path.join(self._side.root, name)
        return f"{self._side.commit}:{name}"

    def names_of(self, files: Iterable[object]) -> list[str]:
        """The paths in the repository of those that are files of it, and no installed package's."""
        names = set()
        for file in files:
            if isinstance(file, str | Path) and not is_installed(file) and "\0" not in str(file):
                real = os.path.realpath(file)
                for top in (self._side.folder, self._side.root):
                    if real.startswith(top + os.sep):
                        names.add(real.removeprefix(top + os.sep))
        return sorted(names)

    def refuse_foreign_imports(self) -> None:
        name = f"commit {self._side.commit[:12]}" if self._side.commit else "the worktree"
        if files := self.foreign_files():
            raise UserError(
                f"The side of {name} imported {files[0]}, which is another side's file. Import "
                "it by its module's name, or by a path relative to __file__."
            )
        for package in self._installed_from_repository():
            if is_installed(file_of(sys.modules.get(package)) or ""):
                raise UserError(
                    f"The side of {name} imported an installed copy of {package}, which is the "
                    "same for every revision. Install the repository with pip install -e."
                )

    def _installed_from_repository(self) -> set[str]:
        """The top-level modules that `pip install .` copied out of a checkout."""
        names = set()
        for entry in sys.path:
            for file in Path(entry).glob("*.dist-info/direct_url.json"):
                origin = json.loads(file.read_bytes())
                source = Path(unquote(urlparse(origin["url"]).path)).resolve()
                is_copy = "dir_info" in origin and not origin["dir_info"].get("editable")
                if is_copy and any(map(source.is_relative_to, self._checkouts)):
                    lines = file.with_name("RECORD").read_text(encoding="utf-8").splitlines()
                    names |= {line.partition("/")[0].partition(".")[0] for line in lines}
        return names - {"mlbench"}


class _FolderFinder:
    """Looks in one folder, which need not exist."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        finder: Any = pkgutil.get_importer(self._folder)
        return finder.find_spec(name, target) if finder else None


class _Redirected:
    """An editable install's finder, whose answers are moved to this side."""

    def __init__(self, finder: Any, own: Callable[[str], str]) -> None:
        self._finder, self._own = finder, own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = self._finder.find_spec(name, path, target)
        if spec is None or not spec.has_location or self._own(spec.origin) == spec.origin:
            return spec
        own = self._own(spec.origin)
        return spec_from_file_location(name, own) if os.path.exists(own) else None


def enter(side: Side, changes_folder: bool = True) -> None:
    global current
    current = SideView(side)
    if changes_folder:
        current.enter_folder()
    current.redirect_imports()


def _is_editable_install(finder: object) -> bool:
    """setuptools, editables, scikit-build and meson all have the word in their module's name."""
    return "editable" in getattr(finder, "__module__", "")


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def is_installed(path: str | Path) -> bool:
    return not _INSTALLED.isdisjoint(str(path).split(os.sep))


def file_of(module: object) -> str | None:
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr, which would make a lazy module load itself.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None
