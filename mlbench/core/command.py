"""A user's command: its words, and what the parent and the agents inside it tell each other."""

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlbench.core.config import Config, select, show

GUARDS = ("auto", "overlay", "confine", "none")
# What can end a step, the least telling first. A script is measured by the last that it has.
STEP_KINDS = ("forward", "batch", "backward", "update")
STEP_LINE = re.compile(r"(.+\.py):([1-9][0-9]*)")
# What a step holds. Each optimizer's updates follow, as "updates 1" and so on.
BATCHES, BACKWARDS, UPDATES, INPUT_ROWS = "batches", "backward passes", "updates", "input rows"

_NAME_IN_BRACES = re.compile(r"(?<!\$)\{([\w-]+)\}")
_ONLY_A_VALUE = re.compile(r"(-[^=]*=)?\{([\w-]+)\}")


def names_in(command: Sequence[str]) -> list[str]:
    """The names in braces, whether or not they are sweep keys."""
    return [name for word in command for name in _NAME_IN_BRACES.findall(str(word))]


def filled_command(config: Config) -> list[str]:
    """The words with the sweep's values, as typed. A value that is empty leaves its word out."""
    values = {name: show(value) for name, value in config["sweep"].items()}
    values |= select(config, "workload.typed", {})
    words = []
    for word in map(show, config["workload"]["command"]):
        alone = _ONLY_A_VALUE.fullmatch(word)
        if not (alone and values.get(alone[2]) == ""):
            words.append(_NAME_IN_BRACES.sub(lambda match: values.get(match[1], match[0]), word))
    return words


@dataclass
class Orders:
    """For every Python process of one run of a command."""

    config: Config
    cwd: str  # where the command started
    guard: str  # the tier
    step: str | None  # a kind, or FILE:LINE with an absolute path. None until it has been found
    watches_memory: bool
    cache: str  # the compiler's folder
    scratch: str  # where a write is real, and harmless
    side: Mapping[str, Any] | None  # the fields of a Side
    group: Mapping[str, Any] | None  # the fields of a Rank, if mlbench started the ranks
    short_epoch: Mapping[str, Any] | None = None  # the fields of an Epoch, to cut that loader down
    watching: str | None = None  # as in Configure
    loader: str | None = None  # the FILE:LINE that makes the training loader, if that is known
    config_text: str | None = None  # for the file that workload.config names
    predicts: bool = False  # its tensors are hollow


@dataclass
class Hello:
    """An agent's first message, sent at the end of the script's start."""

    pid: int
    rank: int
    ranks: int
    startup_bytes: int  # that Python and torch took, before the script made anything
    other_loader: str | None = None  # where its training loader is made, if another was changed


class Board:
    """A few numbers that all processes of a run share, and can read without a system call."""

    PAUSED_S, STEPS, BEST_KIND, HAS_DECIDED, WAS_CUT, HAS_TORCH, READ_CONFIG = range(7)

    def __init__(self, folder: Path) -> None:
        with open(folder / "board", "a+b") as file:
            file.truncate(mmap.PAGESIZE)
            self.numbers = memoryview(mmap.mmap(file.fileno(), mmap.PAGESIZE)).cast("d")

    @property
    def best_kind(self) -> str | None:
        """The most telling kind of step that any process has seen."""
        return (None, *STEP_KINDS)[int(self.numbers[self.BEST_KIND])]

    def note_kind(self, kind: str) -> None:
        rank = STEP_KINDS.index(kind) + 1
        self.numbers[self.BEST_KIND] = max(self.numbers[self.BEST_KIND], rank)


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """Where the parent listens. An address has about 100 bytes, which TMPDIR alone can exceed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield (
            f"/proc/self/fd/{descriptor}/agents" if sys.platform == "linux" else f"{folder}/agents"
        )
    finally:
        os.close(descriptor)
