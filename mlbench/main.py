"""The one entry point: a Hydra command line, or a subcommand. Heavy imports wait until needed."""

import argparse
import importlib
import os
import shlex
import signal
import sys
import textwrap
from pathlib import Path
from typing import NoReturn

from mlbench.errors import UserError
from mlbench.record import ANSWERS
from mlbench.report.text import WIDTH, printable

FAILED, BAD_INPUT = 1, 2
_SUBCOMMANDS = {
    "cast": "mlbench.cast",
    "check": "mlbench.check",
    "report": "mlbench.report.command",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks × or – still gets its table
            stream.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        if argv and argv[0] in _SUBCOMMANDS:
            return importlib.import_module(_SUBCOMMANDS[argv[0]]).main(argv[1:])
        return _resume(argv[1:]) if argv[:1] == ["resume"] else _sweep(argv)
    except UserError as error:
        lines = [printable(line) for line in f"error: {error}".splitlines()]
        for line in lines:
            wrapped = textwrap.fill(line, WIDTH, break_long_words=False, break_on_hyphens=False)
            print(wrapped if sys.stderr.isatty() else line, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt as interrupt:
        return _exit_code(interrupt)
    except BrokenPipeError:  # as in `mlbench report DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def _exit_code(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)


def _sweep(argv: list[str], folder: Path | None = None) -> int:
    parser = Parser(prog="python -m mlbench", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job"])
    options = parser.parse_intermixed_args(argv)

    from omegaconf import OmegaConf

    from mlbench.plan.grid import Grid
    from mlbench.plan.help import help_text
    from mlbench.plan.request import Request

    if options.help:
        print(help_text(options.config_dir))
        return 0
    grid = Grid(Request(options.overrides, [], options.multirun, options.config_dir, folder))
    if options.cfg:
        print(OmegaConf.to_yaml({k: v for k, v in grid.configs[0].items() if k != "rules"}), end="")
        return 0

    from mlbench import sweep
    from mlbench.report.progress import Progress
    from mlbench.report.terminal import print_table

    outcome = sweep.run(grid, Progress())
    if outcome.results:
        print_table(outcome.results)
    inside = outcome.folder.is_relative_to(Path.cwd())
    path = str(outcome.folder.relative_to(Path.cwd()) if inside else outcome.folder)
    print(f"\nSaved in {printable(path)}", file=sys.stderr)
    answered = all(result.values["status"] in ANSWERS for result in outcome.results)
    if outcome.interrupt or not answered:
        print(f"To finish it: python -m mlbench resume {shlex.quote(path)}", file=sys.stderr)
    return _exit_code(outcome.interrupt) if outcome.interrupt else 0 if answered else FAILED


def _resume(argv: list[str]) -> int:
    from mlbench.folder import read_manifest

    parser = Parser(
        prog="python -m mlbench resume", description="Measure what a sweep still lacks."
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as measure.timeout=1200")
    options = parser.parse_args(argv)
    folder = options.folder.expanduser().absolute()
    manifest = read_manifest(folder)
    if manifest["argv"] is None:
        raise UserError(
            f"mlbench.compare wrote {folder}. Call it again with output={str(folder)!r}."
        )
    if Path(manifest["cwd"]).is_dir():  # the command's paths and modules are relative to it
        os.chdir(manifest["cwd"])
    return _sweep([*map(str, manifest["argv"]), *options.overrides], folder)
