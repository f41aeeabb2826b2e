"""A worker's or an agent's end of its connection: commands in, and replies or failures out."""

import os
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from mlbench.core import protocol
from mlbench.core.errors import DEVICE_IS_FULL, HOST_IS_FULL, Skip, Unpredictable, UserError
from mlbench.core.protocol import Failure
from mlbench.worker import sides
from mlbench.worker.hooks import text

_NO_CARD = "No CUDA GPUs are available"


class Link:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.close = connection.close

    def receive(self) -> protocol.Command[Any]:
        """It ends this process if the parent has gone."""
        try:
            command = protocol.decode_command(self._connection.recv_bytes())
        except (EOFError, OSError):
            os._exit(1)
        if sides.current and hasattr(command, "config"):
            command.config = sides.current.with_own_paths(command.config)
        return command

    def heartbeat(self) -> None:
        self._send(protocol.HEARTBEAT, None)

    def vote(self, goes_on: bool) -> bool:
        self._send(protocol.VOTE, goes_on)
        return self.receive() == protocol.Decision(True)

    def reply(self, value: Any) -> None:
        self._send(protocol.DONE, _for_the_user(value))

    def fail(self, error: BaseException) -> None:
        traceback.print_exception(error)
        failure = failure_from(error)
        failure.reason = _for_the_user(failure.reason)
        self._send(protocol.FAILED, failure)

    def _send(self, kind: str, content: Any) -> None:
        self._connection.send_bytes(protocol.encode(kind, content))


def _for_the_user(value: Any) -> Any:
    return sides.current.with_users_paths(value) if sides.current else value


def failure_from(error: BaseException) -> Failure:
    message = " ".join(text(error).split())
    if isinstance(error, Skip | Unpredictable):
        return Failure("skipped", message or "the workload skipped it")
    if isinstance(error, UserError):
        return Failure("error", message, bad_input=True)
    whole = text("".join(traceback.format_exception(error)))
    causes = _with_causes(error)
    if any(isinstance(one, MemoryError) or _says(one, HOST_IS_FULL) for one in causes):
        return Failure("oom", message, whole, on_host=True)
    if any(isinstance(one, torch.OutOfMemoryError) or _says(one, DEVICE_IS_FULL) for one in causes):
        return Failure("oom", message, whole)
    if isinstance(error, SystemExit):
        reason = f"the worker exited with code {error.code or 0}"
    elif _says(error, (_NO_CARD,)):
        reason = f"{_NO_CARD} to this point. Put tensors on the `device` that the class is given"
    else:
        reason = f"{type(error).__name__}: {message[:400]}"
    return Failure("error", text(reason + _where(error)), whole)


def _with_causes(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps. The compiler keeps its own in `inner_exception`."""
    chain: list[BaseException] = []
    link: object = error
    while isinstance(link, BaseException) and link not in chain:
        chain.append(link)
        link = getattr(link, "inner_exception", link.__cause__)
    return chain


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _where(error: BaseException) -> str:
    """The innermost frame outside the installed packages, which the user can change."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return ""
    own = [f for f in frames[1:] if not (sides.is_installed(f.filename) or "<frozen" in f.filename)]
    frame = (own or frames)[-1]
    return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
