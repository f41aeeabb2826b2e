"""The process that imports torch once and forks every worker. It never runs a tensor operation.

It ends every worker when the parent goes, however that happens. Where forking is unsafe it does
not import torch, and each worker starts a new interpreter.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

from mlbench.core.interpreter import FORKS, python_command, without_collections
from mlbench.core.protocol import (
    DONE,
    EndWorker,
    Preload,
    Side,
    StartWorker,
    decode_command,
    encode,
)
from mlbench.worker import sides
from mlbench.worker.imports import preload_for_forks
from mlbench.worker.processes import kill_tree

_WORKER_MODULE = "mlbench.worker.commands"  # imports torch
_PR_SET_PDEATHSIG = 1


def serve(descriptor: int) -> None:
    """Answer the parent until it goes, then end the workers."""
    workers: set[int] = set()

    def shut_down(*_: object) -> NoReturn:
        for pid in workers:
            kill_tree(pid)
        os._exit(0)

    signal.signal(signal.SIGTERM, shut_down)
    _signal_when_parent_dies(signal.SIGTERM)
    parent = Connection(descriptor)
    if FORKS:
        with without_collections():
            importlib.import_module(_WORKER_MODULE)
    with contextlib.suppress(EOFError, OSError):
        while True:
            match decode_command(parent.recv_bytes()):
                case Preload(modules):
                    preload_for_forks(modules)
                case StartWorker() as start:
                    pid = _start_worker(parent, start)
                    workers.add(pid)
                    parent.send_bytes(encode(DONE, pid))
                case EndWorker(pid):
                    kill_tree(pid)
                    status = os.waitpid(pid, 0)[1]
                    workers.discard(pid)
                    parent.send_bytes(encode(DONE, os.waitstatus_to_exitcode(status)))
                case other:
                    raise TypeError(f"{type(other).__name__} is not a command for the server")
    shut_down()


def _start_worker(parent: Connection, start: StartWorker) -> int:
    handle = recv_handle(parent)
    gc.freeze()  # or each worker's collector would copy the pages that it shares
    pid = os.fork()
    if pid == 0:
        parent.close()
        _become_worker(handle, start)
    os.close(handle)
    return pid


def _become_worker(handle: int, start: StartWorker) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _signal_when_parent_dies(signal.SIGKILL)
        with contextlib.suppress(OSError):  # if the kernel must kill something, let it be this
            Path("/proc/self/oom_score_adj").write_text("1000")
        output = os.open(start.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(start.cwd)
        if _needs_new_interpreter(start):
            os.set_inheritable(handle, True)
            os.execv(sys.executable, python_command(__name__, "work", handle, start.side))
        work(handle, start.side)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _needs_new_interpreter(start: StartWorker) -> bool:
    if not FORKS or sys.modules["mlbench.worker.torch_private"].forked_after_cuda_started():
        return True
    # This process may have preloaded a library that the repository holds.
    return bool(start.side and sides.SideView(Side(**start.side)).foreign_files())


def work(descriptor: int, side: dict[str, Any] | None) -> None:
    """Be a worker. In a new interpreter, the side is entered before any library loads."""
    if side:
        sides.enter(Side(**side))
    importlib.import_module(_WORKER_MODULE).serve(descriptor)


def _signal_when_parent_dies(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
