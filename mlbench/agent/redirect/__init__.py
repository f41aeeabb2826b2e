"""Under `confine` the kernel refuses a script's writes. This lets Python's own succeed elsewhere.

It keeps scripts working, and nothing depends on it for safety.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from mlbench.agent.patching import Patcher
from mlbench.agent.redirect import native_writers
from mlbench.agent.redirect.file_calls import FileCalls
from mlbench.agent.redirect.view import View
from mlbench.core.command import Orders


def install(patcher: Patcher, folder: Path, orders: Orders) -> None:
    view = View(str(folder / "files"), orders.scratch)
    FileCalls(view).patch(patcher)
    native_writers.patch(view, patcher)
    start = partial(_start_program, view)
    patcher.on_import("subprocess", lambda found: patcher.wrap(found.Popen, "__init__", start))
    if orders.side and orders.side["commit"]:
        remove = partial(_remove_tree, orders.side["folder"])
        patcher.on_import("shutil", lambda found: patcher.wrap(found, "rmtree", remove))


def _start_program(
    view: View, original: Any, process: Any, args: Any, *rest: Any, **options: Any
) -> None:
    """A native program sees the real disk, so give it the new place of each file that it names."""

    def located(word: Any) -> Any:
        is_file = isinstance(word, str | os.PathLike) and os.path.isfile(word)
        return view.locate(view.resolve(word)) if is_file and view.may_differ(word) else word

    if isinstance(args, list | tuple) and not options.get("cwd"):
        is_python = "python" in os.path.basename(os.fsdecode(args[0]))
        args = args if is_python else [args[0], *map(located, args[1:])]
    original(process, args, *rest, **options)


def _remove_tree(copy: str, original: Any, path: Any, *args: Any, **options: Any) -> None:
    """In a revision's copy, a link stands for each folder that git does not track."""
    if os.path.islink(path) and Path(os.fsdecode(path)).absolute().is_relative_to(copy):
        os.unlink(path)
    else:
        original(path, *args, **options)
