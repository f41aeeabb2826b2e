"""A worker's imports: the user's own files among them, and the libraries loaded ahead of need.

It imports no torch, since the fork server uses it too.
"""

import contextlib
import hashlib
import importlib
import os
import re
import sys
import sysconfig
import time
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import mlbench
from mlbench.core.protocol import Imports, SourceFile
from mlbench.worker import sides

_MLBENCH = os.path.dirname(mlbench.__file__) + os.sep
_STANDARD_LIBRARY = tuple(
    folder + os.sep for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__))
)
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_MOST_OPENED = 20_000  # a dataset may open millions
_MAIN = ("__main__", "__mp_main__")
# Importing one of these starts CUDA, after which a process can no longer fork workers.
_START_CUDA = ("fla",)


class _Hashed(NamedTuple):
    source: SourceFile
    just_written: bool


class ImportLog:
    """Lists the user's imported files. Make it as the worker starts, before the user's code runs.

    A file is hashed once, when it is first seen: a later edit does not change what was imported.
    """

    def __init__(self, folder: Path, ignored: str | None = None) -> None:
        self._started_ns = time.time_ns()
        self._folder, self._ignored = folder, (ignored,) if ignored else ()
        self._is_own: dict[str, bool] = {}
        self._hashed: dict[str, _Hashed | None] = {}
        self._opened: set[object] = set()
        if sides.current:
            sys.addaudithook(self._note_open)

    def _note_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and len(self._opened) < _MOST_OPENED:
            self._opened.add(arguments[0])

    def read(self, target: str) -> Imports:
        """The files imported so far. The package of `target` counts even if it is installed."""
        if sides.current:
            sides.current.refuse_foreign_imports()
        package = target.partition(".")[0]
        imports = Imports({}, [])
        for name, module in list(sys.modules.items()):
            file = sides.file_of(module)
            if file is None or name in _MAIN:
                continue
            in_package = package != "mlbench" and name.partition(".")[0] == package
            if not in_package and not self._is_users(file):
                continue
            if file not in self._hashed:
                self._hashed[file] = self._hash(file)
            if hashed := self._hashed[file]:
                imports.files[name] = hashed.source
                if hashed.just_written:
                    imports.just_written.append(name)
        if sides.current:
            modules = map(sides.file_of, list(sys.modules.values()))
            imports.loaded = sides.current.names_of([*modules, *_libraries()])
            imports.opened = sides.current.names_of(list(self._opened))
        return imports

    def _is_users(self, file: str) -> bool:
        if file not in self._is_own:
            self._is_own[file] = is_users(file) and not file.startswith(self._ignored)
        return self._is_own[file]

    def _hash(self, file: str) -> _Hashed | None:
        path = Path(os.path.normpath(self._folder / file))
        try:
            digest = file_digest(path)
            status = path.stat()  # after the read, so that a write during it is seen
        except OSError:  # a made-up `__file__`, or one inside an archive
            return None
        shown = path.relative_to(self._folder) if path.is_relative_to(self._folder) else path
        written_ns = max(status.st_mtime_ns, status.st_ctime_ns)
        name = sides.current.recorded_name(path) if sides.current else None
        return _Hashed(SourceFile(name or str(shown), digest), written_ns > self._started_ns)


def _libraries() -> set[str]:
    """The native code in this process, which ctypes or torch.ops may have loaded."""
    with contextlib.suppress(OSError):
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        return set(re.findall(r"^\S+ r-xp [^/\n]*(/.*)$", maps, re.MULTILINE))
    return set()


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def is_users(file: str) -> bool:
    return not (
        sides.is_installed(file)
        or file.startswith(_STANDARD_LIBRARY)
        or is_inside_mlbench(file)
        or _is_compiler_output(file)
    )


def is_inside_mlbench(file: str) -> bool:
    return file.startswith(_MLBENCH)


def _is_compiler_output(file: str) -> bool:
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return any(Path(file).is_relative_to(folder) for folder in folders)


class _LeftToWorkers(BaseException):
    """Not an Exception, or a library would conclude that the package is not installed."""


class _Barrier(MetaPathFinder, Loader):
    """Lets those packages be found, and stops the import that would run one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in _START_CUDA else None
        if spec:
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        raise _LeftToWorkers


def preload(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception, _LeftToWorkers):  # the build that needs it says why
            importlib.import_module(name)


def preload_for_forks(modules: list[str]) -> None:
    """Import those that leave this process able to fork. Each worker imports the rest itself."""
    barrier = _Barrier()
    sys.meta_path.insert(0, barrier)
    try:
        preload(modules)
    finally:
        sys.meta_path.remove(barrier)
