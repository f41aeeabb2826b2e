"""A worker's loop: it answers each of the parent's commands with a reply or a failure.

`Configure` makes a `Setup`. From that, `Build` or `RunProbe` makes an `Instance` of the workload,
which answers the commands that step it or ask it something.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mlbench.core import protocol
from mlbench.core.command import Board
from mlbench.core.config import Config
from mlbench.worker import cuda, lines, torch_private
from mlbench.worker.clock import CLOCKS, PausedClock
from mlbench.worker.devices import describe_machine, list_packages
from mlbench.worker.estimate import predict
from mlbench.worker.imports import ImportLog, preload
from mlbench.worker.instance import Instance, run_probe
from mlbench.worker.link import Link
from mlbench.worker.setup import (
    Setup,
    build_workload,
    configure,
    configure_rank,
    describe_class,
    preflight,
    workload_class,
)
from mlbench.worker.timing import run_steps

torch_private.import_compiler()  # once in the server, and not in each worker's timed build


def serve(descriptor: int) -> None:
    """Answer commands until the parent ends this process."""
    link = Link(Connection(descriptor))
    sys.path.insert(0, os.getcwd())
    cuda.ask_the_driver()
    responder = Responder(link.heartbeat, link.vote)
    while True:
        command = link.receive()
        if isinstance(command, protocol.Preload):
            preload(command.modules)
            continue
        try:
            link.reply(responder.answer(command))
        except BaseException as error:
            link.fail(error)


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
            protocol.ListImports: ImportLog(Path.cwd()).read,
            protocol.DescribeClass: _describe_class,
            protocol.Preflight: _preflight,
            protocol.Predict: partial(predict, heartbeat=heartbeat),
            protocol.Configure: self._configure,
            protocol.Build: self._build,
            protocol.RunProbe: self._run_probe,
        }

    def answer(self, command: protocol.Command[Any]) -> Any:
        kind = type(command)
        if kind in self._answers:
            return self._answers[kind](**vars(command))
        self._setup_for(kind)
        if self._instance is None:
            raise RuntimeError(f"{kind.__name__} came before Build")
        return run_steps(self._instance.answer(command), self._instance.step)

    def _configure(
        self,
        config: Config,
        pickled: str | None,
        cache: str,
        host_cap: int | None,
        host_free: int | None,
        rank: dict[str, Any] | None,
        board: str | None,
        watching: str | None,
    ) -> protocol.DeviceMemory | None:
        if board:  # before the user's code binds them, since a step may go by the clock too
            shared = Board(Path(board))
            for name in CLOCKS:
                setattr(time, name, PausedClock(name, shared))
        if rank is None:
            self._setup = configure(config, pickled, cache)
        else:
            self._setup = configure_rank(config, pickled, cache, protocol.Rank(**rank), self._vote)
        if host_cap is not None and host_free is not None:
            self._setup.device.share_host(host_cap, host_free)
        if watching:
            lines.start(watching, config, Path.cwd(), Path(cache).parent / f"lines{os.getpid()}")
        return self._setup.device.memory()

    def _build(self) -> None:
        setup = self._setup_for(protocol.Build)
        torch_private.compile_without_a_pool()  # the probe has filled the cache
        self._instance = Instance(setup, build_workload(setup), self._heartbeat)

    def _run_probe(self, **asked: Any) -> protocol.Probe:
        setup = self._setup_for(protocol.RunProbe)
        self._instance, probe = run_probe(setup, self._heartbeat, protocol.RunProbe(**asked))
        return probe

    def _setup_for(self, kind: type) -> Setup:
        if self._setup is None:
            raise RuntimeError(f"{kind.__name__} came before Configure")
        return self._setup


def _describe_class(config: Config, pickled: str | None) -> protocol.ClassInfo:
    return describe_class(workload_class(config, pickled))


def _preflight(config: Config, pickled: str | None) -> dict[str, Any]:
    return preflight(workload_class(config, pickled), config)
