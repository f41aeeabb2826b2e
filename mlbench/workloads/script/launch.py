"""Starting a command in this process as `python` would start it."""

import os
import re
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from mlbench.core.errors import UserError

_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
_FORMS = "Give a Python file or -m and a module, as in: -- train.py --epochs 100"


@dataclass(frozen=True)
class Program:
    name: str  # a file's path, or a module's name
    is_module: bool
    arguments: list[str]

    def run(self) -> None:
        sys.argv = [self.name, *self.arguments]
        sys.stdin = open(os.devnull)  # noqa: SIM115
        os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra turns the script's error into an exit
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            return
        path = Path(self.name).absolute()
        if sys.path[0] == os.getcwd():  # the worker's entry, which Python gives only to a module
            del sys.path[0]
        sys.path.insert(0, str(path.resolve().parent))
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def program_of(command: Sequence[str]) -> Program:
    words = list(command)
    if words and _PYTHON.fullmatch(words[0]):
        del words[0]
    if words[:1] == ["-u"]:
        del words[0]
    if words in ([], ["-m"]):
        raise UserError(f"The command names no script. {_FORMS}")
    first, *rest = words
    if (rest[0] if first == "-m" else Path(first).name) in _LAUNCHERS:
        raise UserError(
            "mlbench starts the ranks itself. Remove the launcher and its options, and set "
            "device.count, as in: device.count=1,2 -m -- train.py"
        )
    if first == "-m":
        return Program(rest[0], True, rest[1:])
    if first.startswith("-"):
        raise UserError(f"Python's option {first} cannot be given to a script here. {_FORMS}")
    if _PYTHON.fullmatch(Path(first).name):
        raise UserError(
            f"The command cannot choose its Python. Remove {first}, and set env.python={first}."
        )
    if not Path(first).is_file():
        raise UserError(f"There is no file {first} in {os.getcwd()}. {_FORMS}")
    if Path(first).suffix in (".sh", ".bash", ".ipynb"):
        raise UserError(f"{first} is not a Python file. {_FORMS}")
    return Program(first, False, rest)
