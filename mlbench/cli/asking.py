"""Asking a mode for a person: from the command's words to progress, a table and an exit code."""

import argparse
import importlib.metadata
import os
import shlex
import sys
from pathlib import Path

import mlbench
from mlbench import modes
from mlbench.cli import help
from mlbench.cli.parser import FAILED, Parser, interrupted_exit_code, parse
from mlbench.cli.progress import TerminalProgress
from mlbench.core.errors import UserError
from mlbench.plan.grammar import config_tree
from mlbench.plan.grid import Grid
from mlbench.plan.request import ConfigFiles, Request
from mlbench.report import formats
from mlbench.report.terminal import print_table
from mlbench.report.text import printable
from mlbench.results.folder import REPORT, refuse_other_release, shown_path
from mlbench.results.reading import read_manifest
from mlbench.run import session
from mlbench.run.progress import Progress


def ask(argv: list[str], folder: Path | None = None, typed: list[str] | None = None) -> int:
    typed = typed or argv
    is_named = bool(argv) and argv[0] in modes.NAMES
    name, argv = (argv[0], argv[1:]) if is_named else (modes.DEFAULT, argv)
    module = modes.module(name)
    if hasattr(module, "MODE"):
        return _ask_with_keys(module.MODE, argv, folder, typed)
    parser = Parser(prog=f"python -m mlbench {name}", description=module.__doc__)
    module.add_arguments(parser)
    return module.main(parser.parse_intermixed_args(argv), TerminalProgress)


def resume(argv: list[str]) -> int:
    """Repeat a folder's command, which measures what it lacks."""
    parser = Parser(
        prog="python -m mlbench resume", description="Measure what a sweep still lacks."
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", help="such as measure.timeout=1200")
    options = parser.parse_args(argv)
    folder = options.folder.expanduser().absolute()
    manifest = read_manifest(folder)
    refuse_other_release(folder, manifest)
    if manifest.argv is None:
        mode = manifest.sweep.mode
        function = "compare" if mode == modes.DEFAULT else mode
        raise UserError(
            f"mlbench.{function} wrote {folder}. Call it again with output={str(folder)!r}."
        )
    if Path(manifest.cwd).is_dir():  # the command's paths and modules are relative to it
        os.chdir(manifest.cwd)
    typed = shlex.split(manifest.sweep.command or "")[3:]
    end = typed.index("--") if "--" in typed else len(typed)
    typed[end:end] = options.overrides
    return ask([*manifest.argv, *options.overrides], folder, typed)


def run_and_show(
    mode: session.Mode, quiet: bool = False, form: str | None = None
) -> session.Outcome:
    _warn(mode.grid.warnings)
    with Progress() if quiet else TerminalProgress() as progress:
        outcome = session.run(mode, progress, summarize=True)
    results, (_, findings) = outcome.results, mode.verdict(outcome) or (0, [])
    if form == "md":
        sys.stdout.write(formats.markdown(results, mode.table, findings))
    elif results and not quiet and not _only_failed(outcome):  # whose reasons have been said
        print_table(results, mode.table)
    for line in findings:
        print(printable(line), file=sys.stderr if form == "md" else sys.stdout)
    return outcome


def _ask_with_keys(
    kind: type[session.Mode], argv: list[str], folder: Path | None, typed: list[str]
) -> int:
    options = parse(argv)
    files = ConfigFiles(options.config_dir, options.config_path, options.config_name)
    if options.version:
        print(_version())
    elif options.help and (options.overrides == ["all"] or files.flags):
        print(help.choices_text(config_tree(files, [])))
    elif options.help or (kind.needs_words and not argv):
        print(kind.help or help.OVERVIEW)
    elif options.hydra_help:
        help.ask_hydra(config_tree(files, []), ["--hydra-help"])
    elif options.shell_completion:
        help.ask_hydra(config_tree(files, []), ["-sc", *options.overrides])
    else:
        mode = kind(Request(options.overrides, [], options.multirun, files, folder, typed=typed))
        if not (options.cfg or options.info):
            return _finish(mode, run_and_show(mode, form=options.format))
        _show(mode.grid, options)
    return 0


def _only_failed(outcome: session.Outcome) -> bool:
    return all(result.record.status == "error" for result in outcome.results)


def _finish(mode: session.Mode, outcome: session.Outcome) -> int:
    path = shown_path(outcome.folder)
    if outcome.interrupt or not _only_failed(outcome):
        print(f"\nSaved in {printable(path)}", file=sys.stderr)
        if outcome.results:
            print(f"The report is {printable(os.path.join(path, REPORT))}", file=sys.stderr)
        if outcome.interrupt or not outcome.answered:
            print(f"To finish it: python -m mlbench resume {shlex.quote(path)}", file=sys.stderr)
    if outcome.interrupt:
        return interrupted_exit_code(outcome.interrupt)
    code, _ = mode.verdict(outcome) or (0 if outcome.answered else FAILED, [])
    return code


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def _version() -> str:
    return f"mlbench {mlbench.__version__} (Hydra {importlib.metadata.version('hydra-core')})"


def _show(grid: Grid, options: argparse.Namespace) -> None:
    _warn(grid.warnings)
    if options.cfg:
        print(help.config_text(grid, options.cfg, options.package, options.resolve), end="")
    else:
        overrides = [*grid.whole.hydra.overrides.task, *grid.hydra_overrides]
        help.ask_hydra(grid.tree, [*overrides, "--info", options.info])
