"""The process that enters the guard, runs a user's command there, and outlives all that it starts.

It reads its `Job` from standard input, and ends the command when that closes: when the parent
has finished with it, or has been killed. It is never paused, so it always can.
"""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from mlbench.launch import confine, overlay
from mlbench.launch.linux import call

NO_GUARD = 125  # its exit code when the guard cannot be entered. The log's last line says why
_ON_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36
_POLL_S = 0.05


@dataclass
class Job:
    argv: list[str]
    cwd: str
    variables: list[dict[str, str]]  # for each copy of the command
    guard: str
    network: bool
    layers: str
    shared: str
    log: str
    # Made in the overlay, before the command starts.
    copied: dict[str, str] = field(default_factory=dict)  # an absent source deletes its target
    written: dict[str, str] = field(default_factory=dict)


def keep() -> None:
    job, began = Job(**json.loads(sys.stdin.readline())), time.time()
    try:
        argv = [*_enter_guard(job), *job.argv]
    except OSError as error:
        print(error.strerror or error, flush=True)
        os._exit(NO_GUARD)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        code = _run(argv, job)
    finally:
        _end_descendants(began, clears_memory=job.guard != "overlay")
    os._exit(code)


def _enter_guard(job: Job) -> list[str]:
    """Returns the words to put before the command."""
    if sys.platform != "linux":
        if job.guard == "overlay":
            raise OSError("only Linux has it")
        prefix = confine.seatbelt_prefix(Path(job.shared), job.log, job.network)
        return prefix if job.guard == "confine" else []
    call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
    with contextlib.suppress(OSError):  # if the kernel must kill something, let it be the command
        Path("/proc/self/oom_score_adj").write_text("1000")
    if job.guard == "confine":
        confine.enter(Path(job.shared), job.network)
    elif job.guard == "overlay":
        overlay.enter(Path(job.layers), Path(job.shared), job.network)
        os.chdir(job.cwd)  # the old one is the real folder's
        _change_files(job)
    return []


def _change_files(job: Job) -> None:
    for target in map(Path, job.copied):
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            target.unlink()
    for target, source in ((Path(t), Path(s)) for t, s in job.copied.items()):
        if os.path.lexists(source):
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy(source, target, follow_symlinks=False)
    for name, text in job.written.items():
        with contextlib.suppress(OSError):  # a folder of another user's
            Path(name).write_bytes(os.fsencode(text))


def _run(argv: list[str], job: Job) -> int:
    """The first code that is not 0, or 0 once nothing is left running."""
    try:
        copies = {_start(argv, job.cwd, variables).pid for variables in job.variables}
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", flush=True)
        return 127
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return 0
        if pid in copies and (code := os.waitstatus_to_exitcode(status)):
            return code if code > 0 else 128 - code
        if not pid and select.select([sys.stdin], [], [], _POLL_S)[0]:
            return 0


_started: list[subprocess.Popen[bytes]] = []  # held, or subprocess would take their exit codes


def _start(argv: list[str], cwd: str, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    def die_with_keeper() -> None:
        if sys.platform == "linux":
            call("prctl", _ON_PARENTS_DEATH, signal.SIGKILL, 0, 0, 0)

    _started.append(
        subprocess.Popen(
            argv,
            cwd=cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_keeper,
        )
    )
    return _started[-1]


def _end_descendants(began: float, clears_memory: bool) -> None:
    """Kill them all. They get no chance to delete their shared memory, so that is done here."""
    left_behind: set[Path] = set()
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.Error, OSError):
                process.suspend()
                left_behind |= _shared_memory_of(process.pid) if clears_memory else set()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    for path in left_behind:
        with contextlib.suppress(OSError):
            if path.stat().st_ctime >= began:
                path.unlink()


def _shared_memory_of(pid: int) -> set[Path]:
    """Those that torch and multiprocessing name. A file of the user's may be mapped too."""
    mapped = re.findall(
        rb"/dev/shm/(?:torch|psm|nccl)[\w-]+", Path(f"/proc/{pid}/maps").read_bytes()
    )
    return {*(Path(os.fsdecode(name)) for name in mapped), *Path("/dev/shm").glob(f"torch_{pid}_*")}
