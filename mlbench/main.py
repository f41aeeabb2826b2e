"""The entry point of the command line. It picks the command, and turns errors into exit codes."""

import os
import signal
import sys
import textwrap
from typing import NoReturn

from mlbench.cli.parser import BAD_INPUT, interrupted_exit_code
from mlbench.core.errors import UserError
from mlbench.core.interpreter import without_collections
from mlbench.report.text import WIDTH, printable


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks × or – still gets its table
            stream.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        with without_collections():
            from mlbench.cli import asking, report  # slow, so Ctrl-C must be handled by now

        match argv:
            case ["report", *arguments]:
                return report.main(arguments)
            case ["resume", *arguments]:
                return asking.resume(arguments)
        return asking.ask(argv)
    except UserError as error:
        lines = [printable(line) for line in f"error: {error}".splitlines()]
        for line in lines:
            wrapped = textwrap.fill(line, WIDTH, break_long_words=False, break_on_hyphens=False)
            print(wrapped if sys.stderr.isatty() else line, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt as interrupt:
        return interrupted_exit_code(interrupt)
    except BrokenPipeError:  # as in `mlbench report DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)
