"""The exceptions that are shown as a sentence, without a traceback."""

from dataclasses import dataclass
from typing import Any


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


class Skip(Exception):
    """Raised by a workload whose point makes no sense here. The message is the row's reason."""


@dataclass(eq=False)
class Failure(Exception):
    """Why a point has no figures: its row's status and reason."""

    status: str
    reason: str
    traceback: str | None = None
    bad_input: bool = False
    oom: dict[str, Any] | None = None

    def __str__(self) -> str:
        return self.reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.status, self.reason, self.traceback, self.bad_input, self.oom)
