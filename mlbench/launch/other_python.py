"""`env.python`: finding another environment's Python, and lending it mlbench and nothing more."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.interpreter import python_command

_OLDEST_PYTHON, _OLDEST_TORCH = (3, 11), (2, 6)
_ANSWER_S = 120
_INSTALLED = {"site-packages", "dist-packages"}
_MARK = "mlbench:"  # an environment may print as it starts
# Any Python can run this, however old.
_DESCRIBE = f"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json
found = dict(version=sys.version_info[:2], path=sys.path, prefix=sys.prefix)
if sys.version_info >= {_OLDEST_PYTHON}:
    from importlib import metadata, util
    torch = util.find_spec("torch")
    found["has_torch"] = bool(torch and torch.origin)
    found["torch"] = next((one.version for one in metadata.distributions(name="torch")), None)
print("\\n{_MARK}" + json.dumps(found))
"""


class _Description(msgspec.Struct):
    version: tuple[int, int]
    path: list[str]
    prefix: str
    has_torch: bool = False
    torch: str | None = None


def find_python(given: str) -> str:
    """The program's absolute path. Links stay, since a venv's Python is one to another's."""
    path = os.path.expanduser(given)
    program = os.path.join(path, "bin", "python") if os.path.isdir(path) else path
    if found := shutil.which(program) or shutil.which(os.path.join(os.curdir, path)):
        return str(Path(found).absolute())
    if os.path.isdir(path):
        problem = "that folder has no bin/python"
    elif os.path.exists(path):
        problem = "that file cannot be run"
    else:
        problem = "there is no such Python" + ("" if os.sep in path else " here or on PATH")
    raise UserError(
        f"env.python={given}: {problem}. Give an environment's folder, or its bin/python."
    )


class OtherPython:
    """A Python that is known to be able to run workers. `variables` are its environment's."""

    def __init__(self, given: str, variables: Mapping[str, str]) -> None:
        self.given, self.program = given, find_python(given)
        self.variables = _without_own_packages(variables)
        self._found = self._describe()
        self._refuse_unusable()
        prefix = Path(self._found.prefix)
        if (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists():
            rest = self.variables.get("PATH", os.defpath)  # as activating it would, for its tools
            self.variables["PATH"] = f"{prefix / 'bin'}{os.pathsep}{rest}"

    def command(self, scratch: Path, module: str, function: str, *arguments: object) -> list[str]:
        """The command that calls the function there. What it borrows is linked in `scratch`."""
        search_path = [
            _linked(scratch / "first", [Path(mlbench.__file__).parent]),
            *self._found.path,
            _linked(scratch / "last", _parts_of("cloudpickle")),
            *(entry for entry in map(str, sys.path) if entry and not _is_own_library(entry)),
        ]
        return python_command(module, function, *arguments, python=self.program, path=search_path)

    def _describe(self) -> _Description:
        try:
            ran = subprocess.run(
                [self.program, "-c", _DESCRIBE],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=self.variables,
                timeout=_ANSWER_S,
            )
        except subprocess.TimeoutExpired:
            said = f"no answer in {_ANSWER_S} s"
        except OSError as error:
            said = error.strerror or str(error)
        else:
            for line in ran.stdout.splitlines():
                if line.startswith(_MARK):
                    return msgspec.convert(json.loads(line.removeprefix(_MARK)), _Description)
            said = next(filter(None, ran.stderr.splitlines()), f"exit code {ran.returncode}")[:80]
        raise UserError(
            f"env.python={self.given} does not run as a Python ({said}). Give an environment's "
            "folder, or its bin/python."
        )

    def _refuse_unusable(self) -> None:
        found, install = self._found, f"{self.program} -m pip install"
        if found.version < _OLDEST_PYTHON:
            raise UserError(
                f"env.python={self.given} is Python {_dotted(found.version)}. Use an environment "
                f"with Python {_dotted(_OLDEST_PYTHON)} or later."
            )
        if not found.has_torch:
            raise UserError(f"env.python={self.given} has no torch. Run: {install} torch")
        release = tuple(map(int, re.findall(r"\d+", found.torch or "")[:2]))
        if release and release < _OLDEST_TORCH:
            raise UserError(
                f"env.python={self.given} has torch {found.torch}, which mlbench does not "
                f"support. Run: {install} 'torch>={_dotted(_OLDEST_TORCH)}'"
            )


def _without_own_packages(variables: Mapping[str, str]) -> dict[str, str]:
    """Without what would point it at this environment, unless `env.vars` asked for that."""
    kept = dict(variables)
    inherited = {name for name, value in kept.items() if os.environ.get(name) == value}
    for name in inherited & {"PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__"}:
        del kept[name]
    if "PYTHONPATH" in inherited:
        entries = kept["PYTHONPATH"].split(os.pathsep)
        kept["PYTHONPATH"] = os.pathsep.join(e for e in entries if not _is_own_library(e))
    return kept


def _is_own_library(entry: str) -> bool:
    """Whether that entry of `sys.path` holds installed packages, or the standard library."""
    path = Path(entry).resolve()
    return (
        bool(_INSTALLED.intersection([*path.parts, *Path(entry).parts]))
        or path.is_relative_to(Path(os.__file__).resolve().parent)
        or path.name == "lib-dynload"
        or bool(re.fullmatch(r"python\d+t?\.zip", path.name))
    )


def _parts_of(package: str) -> list[Path]:
    """The folders of an installed package and of its metadata."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return []
    folder = Path(spec.origin).parent
    return [folder, *folder.parent.glob(f"{package}-*.dist-info")]


def _linked(home: Path, targets: list[Path]) -> str:
    folder = home / "site-packages"  # by this name, workers know that it is not the user's code
    folder.mkdir(parents=True)
    for target in targets:
        (folder / target.name).symlink_to(target.absolute())
    return str(folder)


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
