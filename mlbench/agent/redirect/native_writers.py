"""Libraries that open files from C++ or Rust, and that a training script can hardly avoid."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from mlbench.agent.patching import Patcher, Wrapper
from mlbench.agent.redirect.view import View


def patch(view: View, patcher: Patcher) -> None:
    for name, library in [
        ("torch", _torch),
        ("sqlite3", _sqlite),
        ("safetensors", _safetensors),
        ("tokenizers", _tokenizers),
        ("pyarrow", _pyarrow),
        ("pyarrow.parquet", _parquet),
    ]:
        patcher.on_import(name, functools.partial(library, view, patcher))


def _torch(view: View, patcher: Patcher, torch: ModuleType) -> None:
    def map_file(original: Any, filename: Any, shared: Any = False, *args: Any, **rest: Any) -> Any:
        wrapper = (
            _writes(view, 0, "filename", "from_file", keep=True)
            if shared
            else _reads(view, 0, "filename")
        )
        return wrapper(original, filename, bool(shared), *args, **rest)

    torch_names = vars(torch)  # these classes are missing from torch's type stubs
    patcher.wrap(
        torch_names["PyTorchFileWriter"], "__init__", _writes(view, 1, "file_name", "torch.save")
    )
    patcher.wrap(torch_names["PyTorchFileReader"], "__init__", _reads(view, 1, "file_name"))
    patcher.wrap(
        torch_names["ScriptModule"], "save", _writes(view, 1, "filename", "torch.jit.save")
    )
    patcher.wrap(torch.jit, "load", _reads(view, 0, "f"))
    patcher.wrap(torch.UntypedStorage, "from_file", map_file, static=True)
    patcher.wrap(torch, "from_file", map_file)


def _sqlite(view: View, patcher: Patcher, module: ModuleType) -> None:
    def connect(original: Any, database: Any, *args: Any, **options: Any) -> Any:
        name, file = os.fsdecode(database), _database_file(database, unless=("memory",))
        if file is not None:
            path = view.resolve(file)
            if _database_file(database) is None:  # read-only
                target = view.locate(path)
            else:
                target = view.for_writing(path, "sqlite3.connect", keep=True)
                if view.is_original(f"{path}-wal"):  # it holds the latest commits
                    view.for_writing(f"{path}-wal", "sqlite3.connect", keep=True)
            is_address = name.startswith("file:")
            name = f"file:{quote(target)}?{urlsplit(name).query}" if is_address else target
        return original(name, *args, **options)

    patcher.wrap(module, "connect", connect)
    module.dbapi2.connect = module.connect


def _database_file(database: Any, unless: tuple[str, ...] = ("ro", "memory")) -> str | None:
    """The file that `sqlite3.connect` opens, if there is one and its mode is not in `unless`."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        address = urlsplit(name)
        if parse_qs(address.query).get("mode", [""])[0] in unless:
            return None
        name = unquote(address.path)
    return None if name in ("", ":memory:") else name


def _safetensors(view: View, patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module, "serialize_file", _writes(view, 1, "filename", "safetensors' save_file"))
    patcher.wrap(module, "safe_open", _reads(view, 0, "filename"))


def _tokenizers(view: View, patcher: Patcher, module: ModuleType) -> None:
    def save_vocabulary(original: Any, model: Any, folder: Any, *args: Any, **rest: Any) -> Any:
        real = view.folder_for_writing(view.resolve(folder))
        written = original(model, real, *args, **rest)
        for path in written:
            view.note_change(path)
        return [view.as_seen(path) for path in written]

    patcher.wrap(module.Tokenizer, "save", _writes(view, 1, "path", "Tokenizer.save"))
    patcher.wrap(module.Tokenizer, "from_file", _reads(view, 0, "path"), static=True)
    patcher.wrap(module.models.Model, "save", save_vocabulary)


def _pyarrow(view: View, patcher: Patcher, module: ModuleType) -> None:
    class OSFile(module.OSFile):  # type: ignore[name-defined]
        """pandas opens a Parquet file with this. It stays a class, for `isinstance`."""

        def __new__(cls, path: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            if mode in ("r", "rb"):
                wrapper = _reads(view, 1, "path")
            else:
                wrapper = _writes(view, 1, "path", "pyarrow.OSFile", keep="w" not in mode)
            return wrapper(super().__new__, cls, path, mode, *args, **options)

    patcher.replace(module, "OSFile", OSFile)


def _parquet(view: View, patcher: Patcher, module: ModuleType) -> None:
    def write_parquet(original: Any, writer: Any, where: Any, *args: Any, **options: Any) -> None:
        is_local = getattr(options.get("filesystem"), "type_name", "local") == "local"
        if isinstance(where, (str, os.PathLike)) and is_local and "://" not in str(where):
            where = view.for_writing(view.resolve(where), "ParquetWriter", keep=False)
        original(writer, where, *args, **options)

    patcher.wrap(module.ParquetWriter, "__init__", write_parquet)
    patcher.wrap(module, "read_table", _reads(view, 0, "source"))


def _reads(view: View, position: int, keyword: str) -> Wrapper:
    def locate(path: Any) -> Any:
        return view.locate(view.resolve(path)) if view.may_differ(path) else path

    return _with_path(position, keyword, locate)


def _writes(view: View, position: int, keyword: str, call: str, keep: bool = False) -> Wrapper:
    return _with_path(
        position, keyword, lambda path: view.for_writing(view.resolve(path), call, keep)
    )


def _with_path(position: int, keyword: str, redirect: Callable[[Any], Any]) -> Wrapper:
    """A wrapper that redirects one argument, if that is a path and not an open file."""

    def redirected(value: Any) -> Any:
        return redirect(value) if isinstance(value, (str, os.PathLike)) else value

    def wrapper(original: Any, *args: Any, **options: Any) -> Any:
        if position < len(args):
            args = (*args[:position], redirected(args[position]), *args[position + 1 :])
        elif keyword in options:
            options[keyword] = redirected(options[keyword])
        return original(*args, **options)

    return wrapper
