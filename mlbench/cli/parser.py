"""What every command shares: its argument parser and its exit codes."""

import argparse
import signal
from typing import NoReturn

from mlbench.core.errors import UserError

FAILED, BAD_INPUT = 1, 2

# Each is a module here with a `main(argv)`. The values are its arguments and its line in --help.
COMMANDS = {
    "estimate": ("[key=value ...]", "predict memory, with no GPU and no weights"),
    "tune": ("[key=value ...]", "search for the fastest setting within limits"),
    "check": ("[key=value ...]", "test mlbench here, and say what it can resolve"),
    "resume": ("DIR", "finish a sweep"),
    "report": ("DIR ...", "rebuild a report, print a table, or gate CI"),
    "cast": ("SRC DST --dtype D", "copy a SmolVLA checkpoint in 16 bits"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def interrupted_exit_code(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
