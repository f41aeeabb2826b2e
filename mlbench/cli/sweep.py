"""`python -m mlbench key=value ...`: measure a sweep, and print its table."""

import argparse
import importlib.metadata
import shlex
import sys
from pathlib import Path

import mlbench
from mlbench.cli import help
from mlbench.cli.help import help_text
from mlbench.cli.parser import FAILED, Parser, interrupted_exit_code
from mlbench.cli.script import with_script_as_overrides
from mlbench.core.errors import UserError
from mlbench.plan.grammar import config_tree
from mlbench.plan.grid import Grid
from mlbench.plan.request import ConfigFiles, Request
from mlbench.report.text import printable

_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def main(argv: list[str], folder: Path | None = None, predicted: bool = False) -> int:
    options = parse(with_script_as_overrides(argv))
    files = ConfigFiles(options.config_dir, options.config_path, options.config_name)
    if options.version:
        print(_version())
    elif options.help:
        print(help_text(config_tree(files, options.overrides)))
    elif options.hydra_help:
        help.ask_hydra(config_tree(files, []), ["--hydra-help"])
    elif options.shell_completion:
        help.ask_hydra(config_tree(files, []), ["-sc", *options.overrides])
    else:
        multirun = options.multirun or bool(options.cfg or options.info)
        grid = Grid(Request(options.overrides, [], multirun, files, folder))
        if not options.cfg and not options.info:
            return run(grid, predicted)
        show(grid, options)
    return 0


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="python -m mlbench", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("-m", "--multirun", action="store_true")
    mode.add_argument("-r", "--run", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--hydra-help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job", "hydra", "all"])
    shown.add_argument("-i", "--info", nargs="?", const="all", choices=_INFO)
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    options = parser.parse_intermixed_args(argv)
    if (options.package or options.resolve) and not (options.cfg or options.help):
        raise UserError("--package and --resolve only change what --cfg shows. Add --cfg job.")
    return options


def _version() -> str:
    return f"mlbench {mlbench.__version__} (Hydra {importlib.metadata.version('hydra-core')})"


def show(grid: Grid, options: argparse.Namespace) -> None:
    for warning in grid.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if options.cfg:
        print(help.config_text(grid, options.cfg, options.package, options.resolve), end="")
    else:
        overrides = [*grid.whole.hydra.overrides.task, *grid.hydra_overrides]
        help.ask_hydra(grid.tree, [*overrides, "--info", options.info])


def run(grid: Grid, predicted: bool = False) -> int:
    from mlbench.cli.showing import run_and_show

    outcome = run_and_show(grid, predicted=predicted)
    inside = outcome.folder.is_relative_to(Path.cwd())
    path = str(outcome.folder.relative_to(Path.cwd()) if inside else outcome.folder)
    print(f"\nSaved in {printable(path)}", file=sys.stderr)
    if outcome.interrupt or not outcome.answered:
        print(f"To finish it: python -m mlbench resume {shlex.quote(path)}", file=sys.stderr)
    if outcome.interrupt:
        return interrupted_exit_code(outcome.interrupt)
    return 0 if outcome.answered else FAILED
