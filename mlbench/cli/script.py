"""`-- train.py ...`, which is short for `workload=script workload.command=[...]`."""

import re

from mlbench.core.errors import UserError
from mlbench.plan.grammar import quoted, uninterpolated

_EXAMPLE = "python -m mlbench +sweep.batch=16,64 -m -- train.py --batch-size {batch}"


def with_script_as_overrides(argv: list[str]) -> list[str]:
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
    if _sets_variable(command[0]):
        raise UserError(
            f"No shell runs the command. Move {command[0]} before --, as +env.vars.{command[0]}."
        )
    words = ",".join(quoted(uninterpolated(word)) for word in command)
    return [*own, "workload=script", f"workload.command=[{words}]"]


def _sets_variable(word: str) -> bool:
    return bool(re.match(r"[A-Z][A-Z0-9_]*=", word))
