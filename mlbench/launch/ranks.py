"""A worker that is a group of processes: every command goes to all, and one reply comes back."""

import math
import re
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

from mlbench.core import protocol
from mlbench.core.protocol import (
    Command,
    Configure,
    DeviceMemory,
    Facts,
    Failure,
    Imports,
    Periodic,
    Probe,
    Rank,
    ReplyT,
    Slice,
    Warmup,
)
from mlbench.launch import host
from mlbench.launch.server import POLL_S, Worker, reply_from, timed_out

_CAUSE_WAIT_S = 5  # for the rank whose end the others have noticed to give its own reason
_STACK_WAIT_S = 1
_LOST_A_PEER = re.compile(
    r"(closed|reset) by peer|gloo/transport|broken pipe|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted",
    re.IGNORECASE,
)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
# Where Python stands during a collective. DDP's are in the backward pass, and a GPU's are queued.
_WAITING = re.compile(r"/torch/(distributed|nn/parallel|autograd|cuda)/|/worker/gloo_frees")
_LIBRARY = re.compile(r"-packages/|/lib/python3|^<|/mlbench/(worker|agent)/")


class Ranks:
    """Has `Worker`'s interface. `stack` ends the workers, and frees what they share.

    Its memory figures and `cap` are for one rank, the worst.
    """

    has_short_turns = False  # a rank that waits for another looks as if it were computing

    def __init__(
        self,
        workers: Sequence[Worker],
        places: Sequence[Rank],
        while_waiting: Callable[[], None],
        timeout: float,
        stack: ExitStack,
    ) -> None:
        self.cap: int | None = None
        self._workers, self._ranks, self._stack = workers, places, stack
        self._while_waiting, self._timeout = while_waiting, timeout
        self._shared_cap = math.inf  # on the host memory that they add together
        self._failure: Failure | None = None
        self.pid = self._workers[0].pid
        self.pids = [worker.pid for worker in self._workers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def startup_bytes(self) -> int:
        return max(worker.startup_bytes for worker in self._workers)

    def ask(self, command: Command[ReplyT], poll_s: float = POLL_S, extra_s: float = 0) -> ReplyT:
        """As `Worker.ask`. A failure ends every rank, since the rest would wait for that one."""
        if self._failure:
            raise self._failure
        try:
            return merged(self._ask_all(command, poll_s, self._timeout + extra_s))
        except Failure as failure:
            self._failure = failure
            self._stack.close()
            raise

    def pause(self) -> None:
        for worker in self._workers:
            worker.pause()

    def set_startup_aside(self) -> None:
        for worker in self._workers:
            worker.set_startup_aside()
        self._shared_cap = host.default_cap()

    def look_at_memory(self) -> int:
        peaks = []
        for rank, worker in enumerate(self._workers):
            try:
                peaks.append(worker.look_at_memory())
            except Failure as failure:
                raise self._of_rank(rank, failure) from None
        return max(peaks)

    def find_children(self) -> None:
        for worker in self._workers:
            worker.find_children()

    def children_cpu_seconds(self) -> float:
        return sum(worker.children_cpu_seconds() for worker in self._workers)

    def _ask_all(self, command: Command[Any], poll_s: float, timeout: float) -> list[Any]:
        for worker in self._workers:
            worker.cap = self.cap
            worker.resume()
        for place, worker in zip(self._ranks, self._workers, strict=True):
            worker.send(_for_rank(command, place))
        replies: dict[int, Any] = {}
        votes: dict[int, bool] = {}
        while len(replies) < len(self._workers):
            rank, kind, content = self._next_message(poll_s, timeout, [*replies, *votes])
            if kind == protocol.VOTE:
                votes[rank] = content
            elif kind != protocol.HEARTBEAT:
                try:
                    replies[rank] = reply_from(command, kind, content)
                except Failure as failure:
                    raise self._cause(rank, failure) from None
            if len(votes) == len(self._workers):
                for worker in self._workers:
                    worker.send(protocol.Decision(any(votes.values())))
                votes = {}
        if poll_s <= POLL_S:
            self._police(poll_s)
        return [replies[rank] for rank in sorted(replies)]

    def _next_message(self, poll_s: float, timeout: float, idle: list[int]) -> tuple[int, str, Any]:
        deadline = time.monotonic() + timeout
        while True:
            for rank, worker in enumerate(self._workers):
                try:
                    if message := worker.receive_if_any():
                        return rank, *message
                except Failure as failure:
                    raise self._cause(rank, failure) from None
            if not wait([worker.connection for worker in self._workers], poll_s):
                if time.monotonic() > deadline:
                    raise self._hang(idle)
                self._police(poll_s)
                self._while_waiting()

    def _police(self, poll_s: float) -> None:
        for rank, worker in enumerate(self._workers):
            try:
                worker.police(poll_s)
            except Failure as failure:
                raise self._cause(rank, failure) from None
        peaks = [worker.peak_bytes for worker in self._workers]
        if sum(peaks) > self._shared_cap:
            raise self._of_rank(peaks.index(max(peaks)), Failure("oom", "", on_host=True))

    def _cause(self, first: int, failure: Failure) -> Failure:
        """The first failure, unless it only echoes one that another rank is about to report."""
        others = {rank: worker for rank, worker in enumerate(self._workers) if rank != first}
        deadline = time.monotonic() + _CAUSE_WAIT_S
        while is_echo(failure) and others and time.monotonic() < deadline:
            for rank, worker in list(others.items()):
                if own := worker.failure_if_any():
                    if not is_echo(own):
                        return self._of_rank(rank, own)
                    del others[rank]
            time.sleep(POLL_S)
        return self._of_rank(first, failure)

    def _hang(self, idle: list[int]) -> Failure:
        if len(self._workers) == 1:
            return timed_out(self._timeout)
        files = {r.index: Path(r.stack_file) for r in self._ranks if r.index not in idle}
        for index in files:
            self._workers[index].dump_stack()
        time.sleep(_STACK_WAIT_S)
        stacks = dict.fromkeys(files, "")
        for index, file in files.items():
            with suppress(OSError):
                stacks[index] = file.read_text(errors="replace")
        rank, where = hang(stacks, idle)
        dumps = "\n".join(f"Rank {index}:\n{text}" for index, text in stacks.items())
        failure = replace(timed_out(self._timeout, where), traceback=dumps)
        return failure if rank is None else self._of_rank(rank, failure)

    def _of_rank(self, rank: int, failure: Failure) -> Failure:
        return failure.of_rank(rank) if len(self._workers) > 1 else failure


def _for_rank(command: Command[Any], rank: Rank) -> Command[Any]:
    return replace(command, rank=asdict(rank)) if isinstance(command, Configure) else command


@contextmanager
def reserved_port() -> Iterator[int]:
    """While it is held the system gives the port to no other sweep, yet a rank can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def is_echo(failure: Failure) -> bool:
    """Whether it only says that another rank has gone."""
    return bool(_LOST_A_PEER.search(f"{failure.reason} {failure.traceback}"))


def hang(stacks: Mapping[int, str], finished: Collection[int]) -> tuple[int | None, str]:
    """The rank that holds up the rest, if one does, and a sentence on where it stands.

    `stacks` has faulthandler's dump for each rank that has not `finished` the command.
    """
    # The main thread comes last, and its innermost frame first.
    frames = {rank: _FRAME.findall(text.strip().split("\n\n")[-1]) for rank, text in stacks.items()}
    if silent := [rank for rank, own in frames.items() if not own]:
        return silent[0], "It does not respond."
    busy = [rank for rank, own in frames.items() if not _WAITING.search(own[0][0])]
    if len(busy) == 1:
        return busy[0], f"It stood at {_place(frames[busy[0]])}."
    places = [f"rank {rank} stood at {_place(own)}" for rank, own in frames.items()]
    places += [f"rank {rank} had finished" for rank in finished]
    lead = "Several were busy" if busy else "Check that all ranks make the same collective calls"
    return None, f"{lead}: {'; '.join(places)}."


def _place(frames: list[tuple[str, str, str]]) -> str:
    file, line, function = next((f for f in frames if not _LIBRARY.search(f[0])), frames[0])
    return f"{Path(file).name}, line {line}, in {function}"


def merged(replies: Sequence[Any]) -> Any:
    """One reply from those of the ranks. What is not merged here is the first rank's."""
    match replies[0]:
        case Slice():
            return _slice(replies)
        case Probe():
            return _probe(replies)
        case Warmup():
            graphs, cpu_s = max(r.graphs for r in replies), sum(r.cpu_s for r in replies)
            slowest = max(replies, key=lambda reply: sum(reply.steps_ms))
            high_water = max(r.high_water for r in replies)
            return replace(slowest, graphs=graphs, cpu_s=cpu_s, high_water=high_water)
        case Periodic():
            return _periodic(replies)
        case Facts():
            warnings = list(dict.fromkeys(text for r in replies for text in r.warnings))
            graphs, backlog = max(r.graphs for r in replies), max(r.backlog for r in replies)
            return replace(replies[0], warnings=warnings, graphs=graphs, backlog=backlog)
        case Imports():
            files = {module: file for r in replies for module, file in r.files.items()}
            just_written = sorted({module for r in replies for module in r.just_written})
            return replace(replies[0], files=files, just_written=just_written)
        case DeviceMemory():
            return _device_memory(replies)
    return replies[0]


def _slice(slices: Sequence[Slice]) -> Slice:
    """The slowest rank's, whole. Each step's own maximum would count a wait on both its sides."""
    periodic_ms = [sum(map(sum, one.periodic_ms.values())) for one in slices]
    # Where only some ranks do periodic work, the others' ordinary steps hold the wait for it.
    busy = [one for one, ms in zip(slices, periodic_ms, strict=True) if 2 * ms >= max(periodic_ms)]
    slowest = max(busy, key=lambda one: one.step_ms)
    # A wait for a core may be a wait for another rank, which is the group's own cost.
    waited = slowest.waited if len(slices) == 1 else None
    units = [unit for unit in slowest.counts if all(unit in one.counts for one in slices)]
    return replace(
        slowest,
        waited=waited,
        cpu_s=sum(one.cpu_s for one in slices),
        counts={unit: sum(one.counts[unit] for one in slices) for unit in units},
        high_water=max(one.high_water for one in slices),
    )


def _probe(probes: Sequence[Probe]) -> Probe:
    worst: dict[str, Any] = {
        name: max(getattr(probe, name) for probe in probes)
        for name in (
            *("build_s", "first_step_ms", "helpers", "peak_varies"),
            *("startup_peak_bytes", "peak_bytes", "growth_bytes", "overhead_bytes"),
        )
    }
    memories = [probe.device_memory for probe in probes if probe.device_memory]
    return replace(
        probes[0],
        **worst,
        ranks=len(probes),
        compile_s=max((p.compile_s for p in probes if p.compile_s is not None), default=None),
        steps_ms=max((probe.steps_ms for probe in probes), key=sum),
        every={name: every for probe in probes for name, every in probe.every.items()},
        device_memory=_device_memory(memories) if memories else None,
    )


def _periodic(replies: Sequence[Periodic]) -> Periodic:
    every = {name: every for reply in replies for name, every in reply.every.items()}
    names = dict.fromkeys(name for reply in replies for name in reply.periodic_ms)
    slowest = {name: max((r.periodic_ms.get(name, []) for r in replies), key=sum) for name in names}
    return Periodic(every, slowest)


def _device_memory(memories: Sequence[DeviceMemory]) -> DeviceMemory:
    fullest = min(memories, key=lambda memory: memory.free)
    return replace(fullest, reserved=max(memory.reserved for memory in memories))
