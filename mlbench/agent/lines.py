"""`workload.step=train.py:42`: a call is put before that line as its file is compiled.

Tracing would do the same with no change to the code, but it slows every line of Python.
"""

import ast
import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from mlbench.agent.patching import Patcher
from mlbench.core.errors import UserError

_NAME = "__mlbench_line__"


def mark(file: str, line: int, patcher: Patcher) -> None:
    named = os.path.realpath(file)
    on_reaching(lambda: None)

    def code_of_module(original: Any, loader: SourceFileLoader, name: str) -> Any:
        is_named = os.path.realpath(loader.path) == named
        return _marked(loader.path, line) if is_named else original(loader, name)

    def run_as_main(event: str, arguments: tuple[Any, ...]) -> None:
        """Python compiles a script without the import system, and only announces that."""
        if event == "cpython.run_file" and os.path.realpath(arguments[0]) == named:
            names = vars(sys.modules["__main__"])
            names["__file__"] = arguments[0]
            exec(_marked(arguments[0], line), names)
            sys.exit()

    run_as_main.__cantrace__ = True  # type: ignore[attr-defined]
    patcher.wrap(SourceFileLoader, "get_code", code_of_module)
    sys.addaudithook(run_as_main)


def on_reaching(action: Callable[[], None]) -> None:
    setattr(builtins, _NAME, action)


def _marked(file: str, line: int) -> CodeType:
    tree = ast.parse(Path(file).read_bytes(), file)
    for node in ast.walk(tree):
        for block in (getattr(node, part, None) for part in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block) if isinstance(block, list) else ():
                if statement.lineno != line:
                    continue
                call = ast.increment_lineno(ast.parse(f"{_NAME}()"), line - 1).body[0]
                if isinstance(statement, ast.For | ast.While):  # the loop's own line is each turn
                    statement.body.insert(0, call)
                else:
                    block.insert(index, call)  # type: ignore[union-attr]
                return compile(tree, file, "exec", dont_inherit=True)
    raise UserError(f"No statement starts on line {line} of {file}. Correct workload.step.")
