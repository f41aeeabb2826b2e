"""One run of a user's command: its keeper, its folders, and the agents that report from it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

import mlbench
from mlbench.core.command import Board, Hello, Orders, socket_address
from mlbench.core.errors import UserError
from mlbench.core.interpreter import python_command
from mlbench.launch import scratch
from mlbench.launch.keeper import Job
from mlbench.launch.server import STOPPING_S

_PYTHON = re.compile(r"python3?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_FORMS = "Give the command as you would type it, as in: -- python train.py --epochs 100"
_LAST_LINES = 5
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
# Python imports this as it starts. Any Python can run it, and it leaves the import path as it was.
_SITECUSTOMIZE = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry != {boot!r}]
if sys.version_info >= (3, 11):
    import importlib.util
    spec = importlib.util.spec_from_file_location("mlbench", {package!r})
    sys.modules["mlbench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["mlbench"])
    importlib.import_module("mlbench.agent").start({folder!r})
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    sys.modules["sitecustomize"] = this
    if error.name != "sitecustomize":
        raise
"""


def argv_of(words: Sequence[str], python: str | None, path: str, cwd: Path) -> list[str]:
    """What a terminal would run. A Python file or `-m` may come with no Python before it.

    `python` is that of `env.python`, and `path` the value of PATH.
    """
    words, assigned = list(words), []
    while words and _ASSIGNMENT.match(words[0]):
        assigned.append(words.pop(0))
    if words in ([], ["-m"]) or (len(words) == 1 and _PYTHON.fullmatch(words[0])):
        raise UserError(f"The command names no script. {_FORMS}")
    first, own = words[0], python or sys.executable
    found = shutil.which(cwd / first if os.sep in first else first, path=path)
    if _PYTHON.fullmatch(first):
        words[0] = found if found and not python and _has_torch(found) else own
    elif first.endswith(".ipynb"):
        raise UserError(
            f"{first} is a notebook. Use mlbench.compare in it, or export it as a script."
        )
    elif first.startswith("-") or first.endswith(".py"):
        words.insert(0, own)
    elif not found and (beside := shutil.which(first, path=os.path.dirname(own))):
        words[0] = beside  # a console script of an environment that is not activated
    elif not found and (cwd / first).is_file():
        words.insert(0, "bash" if first.endswith((".sh", ".bash")) else own)
    elif not found:
        raise UserError(f"There is no program or file {first!r}. {_FORMS}")
    if words[1:2] and words[1].endswith(".py") and not (cwd / words[1]).exists():
        raise UserError(f"There is no file {words[1]} in {os.getcwd()}. {_FORMS}")
    return ["env", *assigned, *words] if assigned else words


@cache
def _has_torch(python: str) -> bool:
    return subprocess.run([python, "-c", _HAS_TORCH], capture_output=True).returncode == 0


def start_keeper(job: Job, lifeline: int) -> subprocess.Popen[bytes]:
    with open(job.log, "ab") as log:
        keeper = subprocess.Popen(
            python_command("mlbench.launch.keeper", "keep"),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lifeline],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
    assert keeper.stdin is not None
    keeper.stdin.write(json.dumps(dataclasses.asdict(job)).encode() + b"\n")
    keeper.stdin.flush()
    return keeper


def why_unavailable(guard: str, space: scratch.Scratch, network: bool) -> str | None:
    """Found by entering the guard, and running a command that does nothing."""
    layers = space.new_folder()
    log = layers / "log.txt"
    nothing = ["/bin/sh", "-c", ":"]
    job = Job(nothing, os.getcwd(), [{}], guard, network, str(layers), str(space.shared), str(log))
    with start_keeper(job, space.lifeline) as keeper:
        code = keeper.wait()
    said = log.read_text(errors="replace").strip().rpartition("\n")[2]
    scratch.remove(layers)
    return (said or f"exit code {code}") if code else None


@dataclasses.dataclass(frozen=True)
class GuardedBuild:
    """`env.build`. Its writes are real only in the revision's copy."""

    command: str
    variables: tuple[tuple[str, str], ...]
    guard: str
    network: bool
    space: scratch.Scratch
    while_waiting: Callable[[], None]

    def __call__(self, cwd: Path, home: Path) -> None:
        layers, temporary = self.space.new_folder(), tempfile.mkdtemp(dir=home)
        log = layers / "log.txt"
        own = dict(self.variables) | {"PWD": str(cwd), "TMPDIR": temporary}
        argv = ["/bin/sh", "-c", self.command]
        job = Job(argv, str(cwd), [own], self.guard, self.network, str(layers), str(home), str(log))
        with start_keeper(job, self.space.lifeline) as keeper:
            while keeper.poll() is None:
                self.while_waiting()
                time.sleep(0.05)
        said = log.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
        scratch.remove(layers)
        if keeper.returncode:
            raise UserError(
                f"env.build={self.command} exited with code {keeper.returncode}. It runs in a copy "
                "of each revision that has no ignored files, and it may write only there. Its "
                f"last lines were: {' / '.join(said) or 'none'}"
            )


class Run:
    """Its folder is made first, so that the orders can name it. `start` starts the command."""

    def __init__(self, space: scratch.Scratch) -> None:
        self._space, self.layers = space, space.new_folder()
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=space.shared))
        self.board = Board(self.folder)
        self.cpu_s = 0.0  # of all its processes, once it has ended
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_address(self.folder) as address:
            self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()
        self._paused_at: float | None = None

    def start(self, job: Job, orders: Orders, libraries: Sequence[Path]) -> None:
        """`libraries` are site-packages folders, through which the agent can arrive too."""
        boot = self.folder / "boot"
        boot.mkdir()
        (boot / "sitecustomize.py").write_text(
            _SITECUSTOMIZE.format(
                boot=str(boot), package=mlbench.__file__, folder=str(self.folder)
            ),
            encoding="utf-8",
        )
        (self.folder / "orders.json").write_text(json.dumps(dataclasses.asdict(orders)))
        job.variables = [self._with_agent(own, boot, job.guard) for own in job.variables]
        for library in libraries:  # for a command that sets PYTHONPATH, or ignores it
            job.written[f"{library}/mlbench-agent.pth"] = (
                f"import sys; sys.path.insert(0, {str(boot)!a})\n"
            )
        self._keeper = start_keeper(job, self._space.lifeline)
        self.process = psutil.Process(self._keeper.pid)

    def _with_agent(self, variables: Mapping[str, str], boot: Path, guard: str) -> dict[str, str]:
        own = dict(variables)
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [str(boot), own.get("PYTHONPATH")]))
        if guard == "confine":  # compilers and other native programs need a real one
            (self.folder / "t").mkdir(exist_ok=True)
            own["TMPDIR"] = str(self.folder / "t")
        return own

    def next_agent(self, wait_s: float) -> tuple[Hello, Connection] | None:
        if not wait([self._listener], wait_s):
            return None
        connection = Connection(self._listener.accept()[0].detach())
        try:
            return Hello(**json.loads(connection.recv_bytes())), connection
        except (EOFError, OSError):
            return None

    def exit_code(self) -> int | None:
        """None while any of its processes runs."""
        keeper = self._keeper
        assert keeper is not None
        if keeper.returncode is None:
            self._reap(keeper, os.WNOHANG)
        return keeper.returncode

    def _reap(self, keeper: subprocess.Popen[bytes], flags: int) -> None:
        pid, status, usage = os.wait4(keeper.pid, flags)
        if pid:
            keeper.returncode = os.waitstatus_to_exitcode(status)
            self.cpu_s = usage.ru_utime + usage.ru_stime

    def find_groups(self) -> None:
        """Launchers put each rank in a process group of its own."""
        self._groups = set()
        with contextlib.suppress(psutil.Error):
            for process in self.process.children(recursive=True):
                with contextlib.suppress(OSError):
                    self._groups.add(os.getpgid(process.pid))

    def pause(self) -> None:
        if self._paused_at is None:
            self._signal(signal.SIGSTOP)
            self._paused_at = time.monotonic()
            time.sleep(STOPPING_S)

    def resume(self) -> None:
        if self._paused_at is not None:
            self.board.numbers[Board.PAUSED_S] += time.monotonic() - self._paused_at
            self._paused_at = None
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(OSError):
                os.killpg(group, number)

    def end(self) -> None:
        self._groups = set()
        if (keeper := self._keeper) and keeper.stdin:
            keeper.stdin.close()
            if keeper.returncode is None:
                self._reap(keeper, 0)
        self._listener.close()
        for folder in (self.layers, self.folder):
            scratch.remove(folder)
