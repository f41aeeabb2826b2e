"""Reading the command line, and the exit codes."""

import argparse
import re
import shlex
import signal
from typing import NoReturn

from mlbench.core.errors import UserError
from mlbench.plan.grammar import quoted, uninterpolated

FAILED, BAD_INPUT = 1, 2

_EXAMPLE = "python -m mlbench batch=16,64 -- train.py --batch-size {batch}"
_LIMITS = ("max_ratio", "max_memory_ratio", "max_new_host_reads")
_COMMAND = re.compile(r"[^=]*\.(py|sh)|([^=]*/)?(python[\d.]*|torchrun|accelerate|bash)")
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
    parser.add_argument("--format", choices=["text", "md"])
    for limit in _LIMITS:
        parser.add_argument(f"--{limit.replace('_', '-')}")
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
    options, unknown = parser.parse_known_intermixed_args(with_script_as_overrides(argv))
    if unknown:
        raise UserError(
            f"mlbench has no flag {unknown[0]}. See --help. If it is your command's, put -- "
            f"before that command, as in: {_EXAMPLE}"
        )
    given = {limit: value for limit in _LIMITS if (value := vars(options)[limit]) is not None}
    options.overrides += [f"gate.{limit}={value}" for limit, value in given.items()]
    if (options.package or options.resolve) and not (options.cfg or options.help):
        raise UserError("--package and --resolve only change what --cfg shows. Add --cfg job.")
    return options


def with_script_as_overrides(argv: list[str]) -> list[str]:
    """`-- train.py ...` is short for `workload=script workload.command=[...]`."""
    if "--" not in argv:
        if stray := next((word for word in argv if _COMMAND.fullmatch(word)), None):
            fixed = shlex.join([*argv[: argv.index(stray)], "--", *argv[argv.index(stray) :]])
            raise UserError(f"To measure {stray}, put -- before it: {fixed}")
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
