"""`python -m mlbench resume`: repeat a folder's command, which measures what it lacks."""

import importlib
import os
from pathlib import Path

from mlbench.cli import sweep
from mlbench.cli.parser import Parser
from mlbench.core.errors import UserError
from mlbench.results.reading import read_manifest

_WITH_FOLDERS = ("estimate", "tune")  # commands whose folders begin their argv with their name


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="python -m mlbench resume", description="Measure what a sweep still lacks."
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as measure.timeout=1200")
    options = parser.parse_args(argv)
    folder = options.folder.expanduser().absolute()
    manifest = read_manifest(folder)
    if manifest.argv is None:
        function = "tune" if manifest.tuning else "compare"
        raise UserError(
            f"mlbench.{function} wrote {folder}. Call it again with output={str(folder)!r}."
        )
    if Path(manifest.cwd).is_dir():  # the command's paths and modules are relative to it
        os.chdir(manifest.cwd)
    repeated = [*manifest.argv, *options.overrides]
    if manifest.argv and manifest.argv[0] in _WITH_FOLDERS:
        return importlib.import_module(f"mlbench.cli.{repeated[0]}").main(repeated[1:], folder)
    return sweep.main(repeated, folder)
