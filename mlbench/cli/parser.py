"""Reading the command line, and the exit codes."""

import argparse
import re
import signal
from typing import NoReturn

from mlbench.core.errors import UserError
from mlbench.plan.grammar import quoted, uninterpolated

FAILED, BAD_INPUT = 1, 2

_EXAMPLE = "python -m mlbench +sweep.batch=16,64 -m -- train.py --batch-size {batch}"
_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def interrupted_exit_code(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)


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
    options = parser.parse_intermixed_args(with_script_as_overrides(argv))
    if (options.package or options.resolve) and not (options.cfg or options.help):
        raise UserError("--package and --resolve only change what --cfg shows. Add --cfg job.")
    return options


def with_script_as_overrides(argv: list[str]) -> list[str]:
    """`-- train.py ...` is short for `workload=script workload.command=[...]`."""
    if "--" not in argv:
        if stray := next((word for word in argv if word.endswith(".py") and "=" not in word), None):
            raise UserError(f"To measure {stray}, put -- before it, as in: {_EXAMPLE}")
        return argv
    own, command = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    if not command:
        raise UserError(f"No command follows --. Name your script, as in: {_EXAMPLE}")
    # Released commands could end their flags with --, as argparse allows.
    if "=" in command[0] and not command[0].endswith(".py") and not _sets_variable(command[0]):
        return argv
    for word in own:
        key, _, value = word.partition("=")
        if key == "workload.command" or (key == "workload" and value != "script"):
            raise UserError(f"The command after -- is the workload. Remove {word}.")
    words = ",".join(quoted(uninterpolated(word)) for word in command)
    return [*own, "workload=script", f"workload.command=[{words}]"]


def _sets_variable(word: str) -> bool:
    return bool(re.match(r"[A-Z][A-Z0-9_]*=", word))
