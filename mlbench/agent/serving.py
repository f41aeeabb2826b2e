"""The agent of a process that has imported torch. Between two steps it answers the parent.

"Run n steps" means: return to the script, and come back here n steps later.
"""

import atexit
import contextlib
import dataclasses
import faulthandler
import gc
import json
import os
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mlbench.agent import config_file, first_steps
from mlbench.agent.loop import Loop
from mlbench.agent.patching import Patcher
from mlbench.agent.predicting import Predictor
from mlbench.agent.script import Script
from mlbench.agent.steps import Finder
from mlbench.core import protocol
from mlbench.core.command import Board, Hello, Orders, socket_address
from mlbench.core.device_kinds import HOST, KINDS
from mlbench.core.errors import UserError
from mlbench.core.protocol import Rank
from mlbench.worker import cuda, lines, ranks, torch_private
from mlbench.worker.devices import (
    Cpu,
    Device,
    Usage,
    live_tensors,
    old_objects_frozen,
    open_device,
    versions,
)
from mlbench.worker.imports import ImportLog
from mlbench.worker.instance import Built, Instance
from mlbench.worker.link import Link
from mlbench.worker.precision import Precision
from mlbench.worker.processes import own_bytes
from mlbench.worker.setup import Setup
from mlbench.worker.timing import Steps


class Agent:
    def __init__(self, folder: Path, orders: Orders, board: Board, imports: ImportLog) -> None:
        self._folder, self._orders, self._board = folder, orders, board
        self._config = orders.config
        self._began, self._modules = time.perf_counter(), len(sys.modules)
        self._startup_bytes, self._imports = own_bytes(), imports
        finder = Finder(board, self._config["measure"]["timeout"])
        self._serving = self._serve()
        self._loop = Loop(orders, finder, self._serving.__next__)
        self._cpu, self._building = Cpu(), Usage()
        self._watching = contextlib.ExitStack()
        self._link: Link | None = None

    def watch(self, patcher: Patcher) -> None:
        """Called as torch has been imported. It must not start CUDA, which the script sets up."""
        self._board.numbers[Board.HAS_TORCH] = True
        device = self._config["device"]
        if device["threads"] and os.environ.get("OMP_NUM_THREADS") == str(device["threads"]):
            torch.set_num_threads(device["threads"])
        if torch.version.cuda:
            os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")  # a pause is no hang
            if device["type"] == HOST.name or self._orders.predicts:
                cuda.hide_cards()
        torch.manual_seed(self._config["seed"])
        if self._orders.group and os.getpid() == os.getsid(0):  # the command is this very Python
            rank = Rank(**{**self._orders.group, "index": int(os.environ["RANK"])})
            ranks.join_group(rank, torch.device(device["type"], rank.index))
        if self._orders.predicts:
            self._predictor = Predictor(self._loop, self._orders, patcher)
        self._loop.watch(patcher)
        if watching := self._orders.watching:
            shared = Path(self._orders.cache).parent / f"lines-{self._folder.name}"
            lines.start(watching, self._config, Path(self._orders.cwd), shared)
        atexit.register(self._stop_watching)
        if self._orders.short_epoch or self._orders.predicts:
            atexit.register(self._outlive_script)
        os.register_at_fork(after_in_child=self._after_fork)
        if self._orders.watches_memory and device["type"] == HOST.name:
            self._building = self._watching.enter_context(self._cpu.watch_memory())

    def _stop_watching(self) -> None:
        """A process that ends while torch's profiler is on crashes."""
        self._serving.close()
        self._watching.__exit__(GeneratorExit, GeneratorExit(), None)

    def _outlive_script(self) -> None:
        """What follows a script's only epoch is that epoch's end. Later steps are empty."""
        error = getattr(sys, "last_value", None)
        if self._link is None or not isinstance(error, StopIteration | None):
            return
        if not self._loop.epochs:
            self._loop.on_epoch()
        while True:
            self._loop.hand_over()

    def _after_fork(self) -> None:
        self._loop.after_fork()
        if self._link:
            self._link.close()
            self._link = None

    def _serve(self) -> Steps[None]:
        """Resumed between each two steps, from the end of the script's start."""
        self._build_s = time.perf_counter() - self._began
        self._watching.close()
        torch_private.import_compiler()
        if gc.isenabled() and not self._orders.watches_memory:  # as a watch of memory does too
            gc.collect()  # the collection that the imports were spared must not fall in a step
        # The worker watches the files of imported modules for edits, but passes over __main__.
        sys.modules["__script__"] = sys.modules["__main__"]
        link = self._link = self._connect()
        while True:
            for stream in (sys.stdout, sys.stderr):  # the process will be killed, not ended
                with contextlib.suppress(Exception):
                    stream.flush()
            with contextlib.closing(self._answer(link.receive())) as answering:
                while _needs_step(answering, link):
                    yield
                    self._board.numbers[Board.STEPS] = self._loop.steps - self._first_step

    def _connect(self) -> Link:
        channel = socket.socket(socket.AF_UNIX)
        channel.settimeout(None)  # the script may have set a default
        with socket_address(self._folder) as address:
            channel.connect(address)
        connection = Connection(channel.detach())
        if dist.is_available() and dist.is_initialized():
            rank, count = dist.get_rank(), dist.get_world_size()
        else:
            rank, count = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_WORLD_SIZE"))
        other_loader = self._loop.changes.loaders.other_origin(self._loop.loader)
        hello = Hello(os.getpid(), rank, count, self._startup_bytes, other_loader)
        connection.send_bytes(json.dumps(dataclasses.asdict(hello)).encode())
        self._first_step = self._loop.steps
        return Link(connection)

    def _answer(self, command: protocol.Command[Any]) -> Steps[Any]:
        match command:
            case protocol.Configure() if self._orders.predicts:
                return None
            case protocol.Predict():
                assert self._link is not None
                prediction = yield from self._predictor.predict(self._link.heartbeat)
                config_file.require_read(self._orders, self._board)
                return prediction
            case protocol.Configure():
                return self._configure(command)
            case protocol.FindDevice():
                return _name_of(self._device.torch_device)
            case protocol.Build():
                return None
            case protocol.ListModules():
                return list(sys.modules)
            case protocol.ListImports(target):
                return self._imports.read(target)
            case protocol.RunProbe():
                peak = max(self._building.peak, self._device.peak_so_far())
                built = Built(self._build_s, peak, self._modules)
                with old_objects_frozen():
                    probe = yield from self._instance.probe(built, command)
                return dataclasses.replace(probe, versions=versions())
            case protocol.TimeSlice():
                timed = yield from self._instance.answer(command)
                samples = timed.holds.pop("samples")
                timed.counts = {} if self._loop.samples.why_unknown() else {"samples": samples}
                return timed
            case protocol.ReadFacts():
                facts = yield from self._instance.answer(command)
                return dataclasses.replace(facts, epoch=self._script.epoch())
            case protocol.CheckPrecision():  # what follows its first sentence is for a class
                warnings = yield from self._instance.answer(command)
                return [f"{warning.partition('. ')[0]}." for warning in warnings]
            case protocol.ReadFirstSteps():
                while self._loop.steps < first_steps.STEPS:
                    yield
                config_file.require_read(self._orders, self._board)
                return self._script.first_steps()
        return (yield from self._instance.answer(command))

    def _configure(self, command: protocol.Configure) -> protocol.DeviceMemory | None:
        assert command.rank is not None and self._link is not None
        rank, config = Rank(**command.rank), self._config
        # The descriptor stays open for good.
        faulthandler.register(
            protocol.STACK_SIGNAL, os.open(rank.stack_file, os.O_WRONLY | os.O_CREAT)
        )
        device = self._device = self._open_device(is_alone=rank.count == 1)
        if config["measure"]["memory_gib"] is not None:
            device.limit(int(config["measure"]["memory_gib"] * 2**30))
        if command.host_cap is not None and command.host_free is not None:
            device.share_host(command.host_cap, command.host_free)
        precision = Precision(device.torch_device, None, config["precision"]["autocast"])
        setup = Setup(config, None, device, precision, None, rank.index == 0, self._link.vote)
        self._script = Script(self._loop, self._orders)
        self._instance = Instance(setup, self._script, self._link.heartbeat)
        self._instance.timer.tally = self._script.tally
        self._loop.on_epoch = self._instance.timer.note_epoch_start
        self._loop.on_batch = lambda of: device.flush_watch()  # a validation is one long step
        return device.memory()

    def _open_device(self, is_alone: bool) -> Device:
        """The one that the script uses. Some tensors on the CPU beside a GPU's are usual."""
        kinds = {tensor.device.type for tensor in live_tensors()} - {HOST.name}
        used, asked = min(kinds, default=HOST.name), self._config["device"]["type"]
        if used not in KINDS:
            raise UserError(f"The script runs on {used}, which mlbench cannot measure.")
        if asked not in (used, "auto"):
            raise UserError(
                f"The script runs on {used}, while {asked} is measured. Set device={used}, or give "
                f"it the arguments that choose {asked}."
            )
        if not KINDS[used].own_memory:
            return self._cpu if used == HOST.name else open_device(used, 0)
        cards = cuda.used_cards()
        if len(cards) > 1 and is_alone:
            raise UserError(
                f"One process of the script uses {len(cards)} GPUs, as DataParallel does, and only "
                "one can be measured for each. Add +env.vars.CUDA_VISIBLE_DEVICES=0, or start a "
                "rank for each with torchrun."
            )
        return open_device(used, cards[0] if cards else 0)


def _name_of(device: torch.device) -> str:
    """A card by its UUID, since the script may have chosen which cards it sees."""
    if not KINDS[device.type].own_memory:
        return device.type
    return f"{device.type}:{torch.cuda.get_device_properties(device).uuid}"


def _needs_step(answering: Steps[Any], link: Link) -> bool:
    """If not, the command has had its reply or its failure."""
    try:
        try:
            next(answering)
        except StopIteration as done:
            link.reply(done.value)
            return False
    except Exception as error:
        link.fail(error)
        return False
    return True
