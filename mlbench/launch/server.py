"""The parent's handles on the fork server and its workers. Time and memory are policed here."""

import contextlib
import dataclasses
import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Self

import msgspec
import psutil

from mlbench.core import protocol
from mlbench.core.command import Board
from mlbench.core.errors import THE_LOG, UserError
from mlbench.core.interpreter import FORKS, python_command
from mlbench.core.protocol import Command, Failure, ReplyT, Side
from mlbench.launch import host
from mlbench.launch.other_python import OtherPython
from mlbench.launch.resident import Resident

START_S = 600  # for torch's import, which is no part of a build or a step
POLL_S = 0.01
# A thread needs a core in order to stop. Without this wait it would queue beside the next worker's
# threads, and those would share one core for some milliseconds.
STOPPING_S = 0.0003
QUIET_POLL_S = 0.25  # while a slice is timed the parent hardly wakes

# Libraries that are slow to import and safe to fork after. A user's module may run tensor
# operations as it is imported, so each worker imports that for itself.
_PRELOADED = {"mlbench", "torch", "transformers", "pytorch_optimizer", "torchvision", "timm"}
_PRELOADED |= {"numpy", "pandas", "scipy", "sympy", "cloudpickle"}
_PRELOADED |= {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"}
_LAST_FREE_BYTES = 256 * 2**20  # below this the machine itself is in danger


class OutOfTime(Exception):
    """Raised by `while_waiting` to end the workers that are running. The server stays usable."""


class ForkServer:
    """Starts and ends workers, through a process that has imported torch once.

    That process starts on first use. `variables` are its whole environment.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        python: OtherPython | None,
        scratch: Path,
        while_waiting: Callable[[], None],
    ) -> None:
        self._variables, self.while_waiting = variables, while_waiting
        self._python = python
        self.scratch = scratch
        self._log = self.scratch / "server.log"
        self._imported: dict[str, None] = {}  # in the order of their import
        self._awaits_reply = False
        self._connection, self._far_end = Pipe()
        self._started: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        self._far_end.close()
        if self._started:
            self._started.terminate()
        self._connection.close()
        if self._started:
            try:
                self._started.wait(timeout=5)
            except subprocess.TimeoutExpired:
                self._started.kill()
                self._started.wait()

    @property
    def _process(self) -> subprocess.Popen[bytes]:
        if self._started is None:
            self._started = self._launch()
        return self._started

    def _environment(self) -> dict[str, str]:
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}
        quiet["KINETO_LOG_LEVEL"] = "6"  # or the profiler logs each start and stop
        # Asking NVML, not the driver, whether there is a GPU leaves forking safe.
        forced = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        forced["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "compiled")  # made at its import
        return {**quiet, **self._variables, **forced}

    def _launch(self) -> subprocess.Popen[bytes]:
        descriptor, other = self._far_end.fileno(), self._python
        call = ("mlbench.worker.server", "serve", descriptor)
        with self._far_end, self._log.open("wb") as log:
            return subprocess.Popen(
                other.command(self.scratch, *call) if other else python_command(*call),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C is the parent's to handle
                env=self._environment(),
            )

    def preload(self, modules: Iterable[str]) -> None:
        """Have later workers start with those of these modules that are safe to share."""
        new = [m for m in modules if m.partition(".")[0] in _PRELOADED and m not in self._imported]
        self._imported |= dict.fromkeys(new)
        if FORKS:
            _send_preload(self._connection, new)

    def start(self, timeout: float, log: Path | None, side: Side | None) -> "Worker":
        connection, far_end = Pipe()
        with far_end:
            fields = dataclasses.asdict(side) if side else None
            command = protocol.StartWorker(str(log or self._log), os.getcwd(), fields)
            pid = self._ask(command, far_end.fileno())
        if not FORKS:  # few enough not to fill the socket while the worker imports torch
            _send_preload(connection, [m for m in self._imported if m.startswith("mlbench.")])
        worker = Worker(pid, connection, timeout, lambda: self.end(pid), self.while_waiting)
        worker.board_folder = self.scratch / str(pid)
        return worker

    def end(self, pid: int) -> int | None:
        """Kill the worker and its children, and return its exit code."""
        if self._awaits_reply:  # a request was interrupted. The server ends all as it closes
            return None
        return self._ask(protocol.EndWorker(pid))

    def _ask(self, command: Command[int], handle: int | None = None) -> int:
        process, self._awaits_reply = self._process, True
        deadline = time.monotonic() + START_S
        try:
            self._connection.send_bytes(protocol.encode_command(command))
            if handle is not None:
                send_handle(self._connection, handle, process.pid)
            while not self._connection.poll(0.2):
                if time.monotonic() > deadline:
                    raise self._error(f"has not answered for {START_S} s")
                with contextlib.suppress(
                    OutOfTime
                ):  # the reply must be read, or the server is lost
                    self.while_waiting()
            _, reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._error(f"has ended: {self._last_words()}") from None
        self._awaits_reply = False
        return reply

    def _error(self, what: str) -> UserError:
        where = f" with env.python={self._python.given}" if self._python else ""
        return UserError(
            f"The process that starts the workers {what}. "
            f"Check that `import torch` works{where}, and run the command again."
        )

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        return lines[-1] if lines and self._process.wait() > 0 else "it was killed"


def _send_preload(connection: Connection, modules: list[str]) -> None:
    with contextlib.suppress(OSError):  # the next request reports a process that has gone
        connection.send_bytes(protocol.encode_command(protocol.Preload(modules)))


def reply_from(command: Command[ReplyT], kind: str, content: Any) -> ReplyT:
    """The reply in a worker's last message for a command. A failure is raised."""
    if kind == protocol.FAILED:
        raise msgspec.convert(content, Failure)
    try:
        return msgspec.convert(content, command.reply_type)
    except msgspec.ValidationError as error:
        name = type(command).__name__
        raise Failure("error", f"the reply to {name} is not valid: {error}") from None


def timed_out(timeout: float, where: str | None = None) -> Failure:
    """`where` is a sentence on where it stood, if that is known."""
    took = f"a build or a step took over {timeout:g} s."
    if_slow = f"If it is only slow, try measure.timeout={timeout * 4:g}."
    if_endless = f"If it never ends, read {THE_LOG}."
    return Failure(
        "timeout", " ".join([took, where, if_slow] if where else [took, if_slow, if_endless])
    )


class Worker:
    """One worker process, with its children. `kill` ends them, and returns its exit code."""

    def __init__(
        self,
        pid: int,
        connection: Connection,
        timeout: float,
        kill: Callable[[], int | None],
        while_waiting: Callable[[], None],
    ) -> None:
        self.pid, self.pids = pid, [pid]
        self.cap: int | None = None  # on the host memory that it and its children add
        self.peak_bytes = 0
        self.startup_bytes = 0  # taken before the point began, and not in `peak_bytes`
        self.has_failed = False  # at any command, after which its state is unknown
        self.connection, self._timeout = connection, timeout
        self._kill, self._while_waiting = kill, while_waiting
        self._process = psutil.Process(pid)
        self._resident = Resident(self._process)
        self._oom_kills = host.oom_kills()
        self._children: list[psutil.Process] = []
        self._ended = False
        self.board_folder: Path | None = None
        self._board: Board | None = None
        self._sent_ahead: Command[Any] | None = None
        self._paused_at = self._turns_left_s = self._next_look = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        try:
            self.end()
        except UserError:  # the signal that interrupts a sweep may have ended its server too
            if not isinstance(error, KeyboardInterrupt):
                raise

    def ask(self, command: Command[ReplyT], poll_s: float = POLL_S, extra_s: float = 0) -> ReplyT:
        """Send a command and return its reply. Whatever goes wrong, it raises a Failure.

        Memory is looked at every `poll_s`, and `extra_s` is added to the timeout.
        """
        try:
            return self._ask(command, poll_s, extra_s)
        except Failure:
            self.has_failed = True
            raise

    def _ask(self, command: Command[ReplyT], poll_s: float, extra_s: float) -> ReplyT:
        self.resume()
        self.send(command)
        kind = protocol.HEARTBEAT
        while kind == protocol.HEARTBEAT:
            kind, content = self._receive(poll_s, time.monotonic() + self._timeout + extra_s)
        return reply_from(command, kind, content)

    @property
    def has_short_turns(self) -> bool:
        """Whether it can be stopped within a step. Only Linux shows if it is computing."""
        return sys.platform == "linux"

    def send_ahead(self, command: Command[Any], extra_s: float) -> None:
        """Give it work while it is stopped. After its turns, `ask` the same for the reply."""
        self.send(command)
        self._sent_ahead, self._turns_left_s = command, self._timeout + extra_s

    def take_turn(self, seconds: float, core: int | None) -> bool:
        """Let it run from that core, and return whether it has finished. The caller pauses it."""
        with host.waking_on(core, self.pid):
            if self._board:
                self._board.numbers[Board.PAUSED_S] += time.monotonic() - self._paused_at
            self.resume()
        return self.run_turn(seconds)

    def run_turn(self, seconds: float) -> bool:
        was_computing = True
        while not self.connection.poll(seconds):
            self._turns_left_s -= seconds
            if self._turns_left_s < 0:
                self.end()
                raise timed_out(self._timeout)
            if time.monotonic() > self._next_look:
                self._next_look = time.monotonic() + QUIET_POLL_S
                self.police(QUIET_POLL_S)
                self._while_waiting()
            # A sleep or a read would go on while it is stopped, so the turn lasts until that ends.
            is_computing = self._status() == psutil.STATUS_RUNNING
            if was_computing and is_computing:
                return False
            was_computing = is_computing
        return True

    def send(self, command: Command[Any]) -> None:
        sent_ahead, self._sent_ahead = self._sent_ahead, None
        if command == sent_ahead:
            return
        if isinstance(command, protocol.Configure) and self.board_folder and not command.rank:
            self.board_folder.mkdir(exist_ok=True)
            self._board = Board(self.board_folder)
            command = dataclasses.replace(command, board=str(self.board_folder))
        with contextlib.suppress(OSError):  # the wait for its reply reports a process that has gone
            self.connection.send_bytes(protocol.encode_command(command))

    def receive_if_any(self, wait_s: float = 0) -> tuple[str, Any] | None:
        """A message's kind and content. It raises a Failure if the process has gone."""
        try:
            if not self.connection.poll(wait_s):
                return None
            kind, content = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        return kind, content

    def failure_if_any(self) -> Failure | None:
        """How it has failed, if it has by now. Its other messages are dropped."""
        try:
            while message := self.receive_if_any():
                if message[0] == protocol.FAILED:
                    return msgspec.convert(message[1], Failure)
            self.police(POLL_S)
        except Failure as failure:
            return failure
        return None

    def police(self, poll_s: float) -> None:
        """Raise a Failure if it has died or is over its cap."""
        if not self._alive():  # a child may still hold the connection open
            raise self._death()
        # During a timed slice, only a worker that is known to have children is searched.
        self._police_memory(with_children=poll_s <= POLL_S or bool(self._children))

    def dump_stack(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(protocol.STACK_SIGNAL)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def pause(self) -> None:
        """Stop the whole process group, so that spinning threads and data loaders rest too."""
        self._signal(signal.SIGSTOP)
        self._paused_at = time.monotonic()
        time.sleep(STOPPING_S)

    def set_startup_aside(self) -> None:
        """Leave what it has taken so far, such as its own import of torch, out of the point's."""
        self.startup_bytes = max(0, self._resident.added(with_children=False))
        self._resident, self.peak_bytes = Resident(self._process), 0

    def look_at_memory(self) -> int:
        """The peak so far, after a look at the children that is sure to be fresh."""
        self._resident.look()
        self._police_memory(with_children=False)
        return self.peak_bytes

    def find_children(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._children = self._process.children(recursive=True)

    def children_cpu_seconds(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error):
            total += sum(self._process.cpu_times()[2:4])  # those that have ended
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                total += sum(child.cpu_times()[:2])
        return total

    def end(self) -> int | None:
        if self._ended:
            return None
        self._ended = True
        code = self._kill()
        self.connection.close()
        return code

    def _receive(self, poll_s: float, deadline: float) -> tuple[str, Any]:
        while not (message := self.receive_if_any(poll_s)):
            self.police(poll_s)
            if time.monotonic() > deadline:
                self.end()
                raise timed_out(self._timeout)
            self._while_waiting()
        if poll_s <= POLL_S:
            self._police_memory(with_children=False)
        return message

    def _police_memory(self, with_children: bool) -> None:
        self.peak_bytes = max(self.peak_bytes, self._resident.added(with_children))
        if self.cap is not None and (
            self.peak_bytes > self.cap or host.memory().free < _LAST_FREE_BYTES
        ):
            self.end()
            raise Failure("oom", "", on_host=True)

    def _alive(self) -> bool:
        return self._status() != psutil.STATUS_ZOMBIE

    def _status(self) -> str:
        """Of its main thread."""
        with contextlib.suppress(psutil.Error):
            return self._process.status()
        return psutil.STATUS_ZOMBIE

    def _death(self) -> Failure:
        deadline = time.monotonic() + 1
        while self._alive() and time.monotonic() < deadline:  # or our kill would hide its code
            time.sleep(0.01)
        code = self.end()
        if code is None or code >= 0:
            return Failure("error", f"the worker exited with code {code}")
        # macOS too kills a process that is too large, but keeps no count of it.
        was_too_large = platform.system() == "Darwin" or host.oom_kills() > self._oom_kills
        if code == -signal.SIGKILL and was_too_large:
            return Failure("oom", "", on_host=True)
        name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
        return Failure("error", f"the worker was killed by {name} (signal {-code})")

    def _signal(self, number: int) -> None:
        if not self._ended:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)
