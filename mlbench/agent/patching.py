"""Replacing functions, in modules that are loaded and in those that the script imports later."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from mlbench.core.interpreter import without_collections

Wrapper = Callable[..., Any]  # takes the original function, and then the caller's arguments
Patch = Callable[[ModuleType], None]

# The redirection itself and Python's import system reach the real disk through these.
UNPATCHED = ("posix", "_io")


class Patcher:
    def __init__(self) -> None:
        self._replaced: dict[int, tuple[Any, Any]] = {}  # holds the original, to keep its id
        self._before: dict[str, list[Callable[[], None]]] = {}
        self._after: dict[str, list[Patch]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Wrapper, static: bool = False) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **options: Any) -> Any:
            return wrapper(original, *args, **options)

        if isinstance(owner, ModuleType):
            replacement.__module__, replacement.__qualname__ = owner.__name__, name  # for pickle
            self.replace(owner, name, replacement)
        else:
            setattr(owner, name, staticmethod(replacement) if static else replacement)

    def replace(self, module: ModuleType, name: str, replacement: Any) -> None:
        original = getattr(module, name)
        self._replaced[id(original)] = (original, replacement)
        setattr(module, name, replacement)

    def on_import(self, name: str, patch: Patch) -> None:
        if sys.modules.get(name) is not None:
            patch(sys.modules[name])
        else:
            self._after.setdefault(name, []).append(patch)

    def before_import(self, name: str, action: Callable[[], None]) -> None:
        self._before.setdefault(name, []).append(action)

    def start(self) -> None:
        """Watch imports, and update the names that loaded modules bound to the originals."""
        sys.meta_path.insert(0, self)
        for name, module in list(sys.modules.items()):
            if name not in UNPATCHED and issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # wakes no lazy module
                for key in [key for key, value in names.items() if id(value) in self._replaced]:
                    names[key] = self._current(names[key])
        self._update_standard_library()

    def _update_standard_library(self) -> None:
        """Those of its modules that are already loaded keep two functions in other places."""
        if tempfile := sys.modules.get("tempfile"):  # `os.unlink`, as a default argument
            for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
                if isinstance(method, FunctionType) and method.__defaults__:
                    method.__defaults__ = tuple(map(self._current, method.__defaults__))
        glob = vars(sys.modules["glob"]) if "glob" in sys.modules else {}
        for globber in [value for value in glob.values() if isinstance(value, type)]:
            for key, value in list(vars(globber).items()):  # `os.scandir`, from Python 3.13
                if isinstance(value, staticmethod) and id(value.__func__) in self._replaced:
                    setattr(globber, key, staticmethod(self._current(value.__func__)))

    def _current(self, value: Any) -> Any:
        return self._replaced[id(value)][1] if id(value) in self._replaced else value

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._before and name not in self._after:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None:
                # Without a loader it is only a folder of that name, such as a run's wandb/.
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def run_module(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        for action in self._before.pop(name, []):
            action()
        with without_collections():
            loader.exec_module(module)
        for patch in self._after.pop(name, []):
            patch(sys.modules[name])


class _PatchingLoader:
    def __init__(self, loader: Any, patcher: Patcher) -> None:
        self._loader, self._patcher = loader, patcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._patcher.run_module(self._loader, module)
