"""A worker's loop: it answers each of the parent's commands with a reply or a failure.

`Configure` makes a `Setup`. From that, `Build` or `RunProbe` makes an `Instance` of the workload,
which answers the commands that step it or ask it something.
"""

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from mlbench.core import protocol
from mlbench.core.config import Config
from mlbench.core.errors import Skip, Unpredictable, UserError
from mlbench.core.protocol import Failure
from mlbench.worker import cuda, sides, torch_private
from mlbench.worker.devices import describe_machine, list_packages
from mlbench.worker.estimate import predict
from mlbench.worker.hooks import text
from mlbench.worker.imports import ImportLog, preload
from mlbench.worker.instance import Instance, run_probe
from mlbench.worker.setup import (
    Setup,
    configure,
    configure_rank,
    describe_class,
    find_device,
    preflight,
    workload_class,
)

torch_private.import_compiler()  # once in the server, and not in each worker's timed build

_INSTANCE_ANSWERS: dict[type, Callable[..., Any]] = {
    protocol.WarmUp: Instance.warm_up,
    protocol.TimeSlice: Instance.time_slice,
    protocol.TimePeriodic: Instance.time_periodic,
    protocol.ReadFacts: Instance.read_facts,
    protocol.CountFlops: Instance.count_flops,
    protocol.CheckPrecision: Instance.check_precision,
    protocol.Trace: Instance.trace,
    protocol.Examine: lambda instance: instance.hooks.examine(),
    protocol.MeasureDrift: Instance.measure_drift,
}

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
        self._setup: Setup | None = None
        self._instance: Instance | None = None
        # Each answer takes its command's fields by name.
        self._answers: dict[type, Callable[..., Any]] = {
            protocol.DescribeMachine: describe_machine,
            protocol.ListPackages: list_packages,
            protocol.ListModules: lambda: list(sys.modules),
            protocol.ListImports: ImportLog().read,
            protocol.DescribeClass: _describe_class,
            protocol.Preflight: _preflight,
            protocol.FindDevice: find_device,
            protocol.Predict: partial(predict, heartbeat=heartbeat),
            protocol.Configure: self._configure,
            protocol.Build: self._build,
            protocol.RunProbe: self._run_probe,
        }

    def answer(self, command: protocol.Command[Any]) -> Any:
        kind = type(command)
        if kind in self._answers:
            return self._answers[kind](**vars(command))
        if kind not in _INSTANCE_ANSWERS:
            raise TypeError(f"{kind.__name__} is not a command for a worker")
        device = self._setup_for(kind).device
        if self._instance is None:
            raise RuntimeError(f"{kind.__name__} came before Build")
        reply = _INSTANCE_ANSWERS[kind](self._instance, **vars(command))
        # The worker may be killed next, and with work in flight that can hang a shared GPU.
        device.synchronize()
        return reply

    def _configure(
        self,
        config: Config,
        pickled: str | None,
        cache: str,
        host_cap: int | None,
        host_free: int | None,
        rank: dict[str, Any] | None,
    ) -> protocol.DeviceMemory | None:
        if rank is None:
            self._setup = configure(config, pickled, cache)
        else:
            self._setup = configure_rank(config, pickled, cache, protocol.Rank(**rank), self._vote)
        if host_cap is not None and host_free is not None:
            self._setup.device.share_host(host_cap, host_free)
        return self._setup.device.memory()

    def _build(self) -> None:
        setup = self._setup_for(protocol.Build)
        torch_private.compile_without_a_pool()  # the probe has filled the cache
        self._instance = Instance(setup, self._heartbeat)

    def _run_probe(self, seconds: float) -> protocol.Probe:
        setup = self._setup_for(protocol.RunProbe)
        self._instance, probe = run_probe(setup, self._heartbeat, seconds)
        return probe

    def _setup_for(self, kind: type) -> Setup:
        if self._setup is None:
            raise RuntimeError(f"{kind.__name__} came before Configure")
        return self._setup


def _describe_class(config: Config, pickled: str | None) -> protocol.ClassInfo:
    return describe_class(workload_class(config, pickled))


def _preflight(config: Config, pickled: str | None) -> dict[str, Any]:
    return preflight(workload_class(config, pickled), config)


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
    own = [f for f in frames[1:] if not (sides.is_installed(f.filename) or "<frozen" in f.filename)]
    frame = (own or frames)[-1]
    return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
