"""A worker's loop: it answers each of the parent's commands with a reply or a failure.

`Configure` makes a `Setup`. From that, `Build` or `RunProbe` makes an `Instance` of the workload,
which answers the commands that step it or ask it something.
"""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from mlbench.core import protocol
from mlbench.core.errors import Skip, Unpredictable, UserError
from mlbench.core.protocol import Failure
from mlbench.worker import cuda, setup, sides, torch_private
from mlbench.worker.devices import describe_machine, list_packages
from mlbench.worker.estimate import predict
from mlbench.worker.hooks import text
from mlbench.worker.imports import ImportLog, preload
from mlbench.worker.instance import Instance, run_probe
from mlbench.worker.setup import Setup, configure, configure_rank, find_device

torch_private.import_compiler()  # once in the server, and not in each worker's timed build

# CPU and MPS raise a plain RuntimeError, and so do some CUDA libraries.
_HOST_IS_FULL = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "HOST_ALLOCATION_FAILED",  # cuDNN 9
)
_DEVICE_IS_FULL = (
    "out of memory",  # CUDA's runtime and driver, Triton and MPS
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE and cuDNN 8
    "DEVICE_ALLOCATION_FAILED",  # cuDNN 9
    "CUFFT_ALLOC_FAILED",
    "Invalid buffer size",  # one tensor is over Metal's limit
)
_NO_CARD = "No CUDA GPUs are available"
_NOT_THE_USERS = ("site-packages", "<frozen")


def serve(descriptor: int) -> None:
    """Answer commands until the parent ends this process."""
    connection = Connection(descriptor)
    sys.path.insert(0, os.getcwd())
    cuda.ask_the_driver()

    def vote(goes_on: bool) -> bool:
        connection.send_bytes(protocol.encode(protocol.VOTE, goes_on))
        return protocol.decode_command(connection.recv_bytes()) == protocol.Decision(True)

    responder = Responder(lambda: connection.send_bytes(protocol.encode(protocol.HEARTBEAT)), vote)
    while True:
        command = protocol.decode_command(connection.recv_bytes())
        if isinstance(command, protocol.Preload):
            preload(command.modules)
            continue
        if sides.current and hasattr(command, "config"):
            command.config = sides.current.with_own_paths(command.config)
        try:
            message = protocol.encode(protocol.DONE, _for_the_user(responder.answer(command)))
        except BaseException as error:
            traceback.print_exc()
            failure = failure_from(error)
            failure.reason = _for_the_user(failure.reason)
            message = protocol.encode(protocol.FAILED, failure)
        connection.send_bytes(message)


def _for_the_user(value: Any) -> Any:
    return sides.current.with_users_paths(value) if sides.current else value


class Responder:
    """Answers commands, and keeps what the earlier ones made."""

    def __init__(self, heartbeat: Callable[[], None], vote: Callable[[bool], bool] = bool) -> None:
        self._heartbeat, self._vote = heartbeat, vote
        self._imports = ImportLog()
        self._setup: Setup | None = None
        self._instance: Instance | None = None

    def answer(self, command: protocol.Command[Any]) -> Any:
        match command:
            case protocol.DescribeMachine():
                return describe_machine()
            case protocol.ListPackages():
                return list_packages()
            case protocol.DescribeClass(config, pickled):
                return setup.describe_class(setup.workload_class(config, pickled))
            case protocol.Preflight(config, pickled):
                return setup.preflight(setup.workload_class(config, pickled), config)
            case protocol.FindDevice(config, cache):
                return find_device(config, cache)
            case protocol.Predict(config, pickled, cache):
                return predict(config, pickled, cache, self._heartbeat)
            case protocol.ListModules():
                return list(sys.modules)
            case protocol.ListImports(target):
                return self._imports.read(target)
            case protocol.Configure(config, pickled, cache, host_cap, host_free, rank):
                if rank is None:
                    self._setup = configure(config, pickled, cache)
                else:
                    place = protocol.Rank(**rank)
                    self._setup = configure_rank(config, pickled, cache, place, self._vote)
                if host_cap is not None and host_free is not None:
                    self._setup.device.share_host(host_cap, host_free)
                return self._setup.device.memory()
        if self._setup is None:
            raise RuntimeError(f"{type(command).__name__} came before Configure")
        match command:
            case protocol.Build():
                torch_private.compile_without_a_pool()  # the probe has filled the cache
                self._instance = Instance(self._setup, self._heartbeat)
                return None
            case protocol.RunProbe(seconds):
                self._instance, probe = run_probe(self._setup, self._heartbeat, seconds)
                return probe
        if self._instance is None:
            raise RuntimeError(f"{type(command).__name__} came before Build")
        reply = _ask_instance(self._instance, command)
        # The worker may be killed next, and with work in flight that can hang a shared GPU.
        self._setup.device.synchronize()
        return reply


def _ask_instance(instance: Instance, command: protocol.Command[Any]) -> Any:
    match command:
        case protocol.WarmUp(steps, watch_backlog):
            return instance.warm_up(steps, watch_backlog)
        case protocol.TimeSlice(steps, lead_in):
            return instance.time_slice(steps, lead_in)
        case protocol.TimePeriodic(every, seen):
            return instance.time_periodic(every, seen)
        case protocol.ReadFacts():
            return instance.read_facts()
        case protocol.CountFlops(steps):
            return instance.count_flops(steps)
        case protocol.CheckPrecision():
            return instance.check_precision()
        case protocol.Trace(steps, path):
            return instance.trace(steps, path)
        case protocol.Examine():
            return instance.hooks.examine()
        case protocol.MeasureDrift(path, is_baseline):
            return instance.measure_drift(path, is_baseline)
    raise TypeError(f"{type(command).__name__} is not a command for a worker")


def failure_from(error: BaseException) -> Failure:
    message = " ".join(text(error).split())
    if isinstance(error, Skip | Unpredictable):
        return Failure("skipped", message or "the workload skipped it")
    if isinstance(error, UserError):
        return Failure("error", message, bad_input=True)
    whole = text("".join(traceback.format_exception(error)))
    causes = _with_causes(error)
    if any(isinstance(one, MemoryError) or _says(one, _HOST_IS_FULL) for one in causes):
        return Failure("oom", message, whole, on_host=True)
    if any(
        isinstance(one, torch.OutOfMemoryError) or _says(one, _DEVICE_IS_FULL) for one in causes
    ):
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
    own = [f for f in frames[1:] if not any(part in f.filename for part in _NOT_THE_USERS)]
    frame = (own or frames)[-1]
    return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
