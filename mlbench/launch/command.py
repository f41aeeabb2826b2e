"""A worker that is a user's own command. The agents inside it answer for it.

The command is started again whenever that is needed: once it has shown what its step is or how
many ranks it has, and each time that it comes to its end.
"""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from mlbench.core import protocol
from mlbench.core.command import STEP_LINE, Board, Hello, Orders
from mlbench.core.config import select
from mlbench.core.device_kinds import Placement
from mlbench.core.protocol import Command, Configure, Epoch, Failure, Rank, ReplyT, Side
from mlbench.launch import endings, host, revisions
from mlbench.launch.keeper import Job
from mlbench.launch.ranks import Ranks, reserved_port
from mlbench.launch.resident import Resident
from mlbench.launch.runs import Run
from mlbench.launch.scratch import Scratch
from mlbench.launch.server import POLL_S, Worker

FEWEST_STEPS = 3  # after its start, for a probe
_MOST_STARTS = 6  # for one request
_EXIT_WAIT_S = 5  # for a launcher to pass on the end of its script
_WARMUP_SHARE = 0.25  # of the steps of a script that ends


@dataclass
class Known:
    """What earlier runs of a command have shown."""

    step: str | None = None
    ranks: int = 1
    length: float = math.inf  # the steps that it makes after its start
    loader: str | None = None  # as in Orders


@dataclass(frozen=True)
class Program:
    argv: list[str]
    name: str  # for messages
    cwd: Path
    variables: dict[str, str]
    libraries: list[Path]  # its Python's site-packages
    guard: str  # the tier
    known: Known
    short_epoch: Epoch | None = None  # to which its training loader is cut down
    config_text: str | None = None  # as in Orders
    predicts: bool = False


class _StartAgain(Exception):
    pass


class _Gone(Failure):
    """An agent's process has ended, for a reason that only the log and the exit code can tell."""


class _Agent(Worker):
    def __init__(self, hello: Hello, connection: Connection, timeout: float) -> None:
        super().__init__(hello.pid, connection, timeout, lambda: None, lambda: None)
        self.startup_bytes = hello.startup_bytes
        self._resident = Resident(self._process, hello.startup_bytes)

    def set_startup_aside(self) -> None:
        """The agent measured that itself, before the script made its model."""

    def _death(self) -> Failure:
        return _Gone("error", "")

    def _signal(self, number: int) -> None:
        """The run pauses all its processes together."""


class CommandWorker:
    """Has `Worker`'s interface. `Configure` is kept, and the next request starts the command."""

    def __init__(
        self,
        program: Program,
        side: Side | None,
        copies: int | None,
        log: Path,
        space: Scratch,
        while_waiting: Callable[[], None],
    ) -> None:
        self.pid, self.pids = 0, [0]
        self.cap: int | None = None
        self.has_failed = False
        self.startup_bytes = 0
        self._program, self._side, self._copies, self._log = program, side, copies, log
        self._space, self._while_waiting, self._known = space, while_waiting, program.known
        self._stack = ExitStack()
        self._ranks: Ranks | None = None
        self._is_launched = self._is_built = False
        self._warmup = 2
        self._ended_cpu_s = 0.0
        self.start_s = 0.0  # of its last start, with its import of torch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._end()

    def ask(self, command: Command[ReplyT], poll_s: float = POLL_S, extra_s: float = 0) -> Any:
        if isinstance(command, Configure):
            self._configure, self._timeout = command, command.config["measure"]["timeout"]
            return None
        try:
            for _ in range(_MOST_STARTS):
                try:
                    return self._ask(command, poll_s, extra_s)
                except _StartAgain:
                    self._end()
            raise endings.too_short(self._program.name, int(self._steps_made))
        except Failure:
            self.has_failed = True
            self._end()
            raise

    @property
    def has_short_turns(self) -> bool:
        """Not for a script that is known to end, whose slices may have to be cut."""
        is_alone = self._ranks is not None and len(self._agents) == 1
        return is_alone and self._agents[0].has_short_turns and math.isinf(self._known.length)

    def send_ahead(self, command: Command[Any], extra_s: float) -> None:
        self._agents[0].send_ahead(command, extra_s)

    def take_turn(self, seconds: float, core: int | None) -> bool:
        self._while_waiting()
        with host.waking_on(core, self.pid):
            self._run.resume()
        try:
            return self._agents[0].run_turn(seconds)
        except _Gone:  # `ask` finds out why
            return True

    def pause(self) -> None:
        if self._ranks:
            self._run.pause()

    def set_startup_aside(self) -> None:
        """Each agent does that for itself."""

    def look_at_memory(self) -> int:
        assert self._ranks is not None
        return self._ranks.look_at_memory()

    def find_children(self) -> None:
        if self._ranks:
            self._run.find_groups()
            self._ranks.find_children()

    def children_cpu_seconds(self) -> float:
        return self._ended_cpu_s + (self._ranks.children_cpu_seconds() if self._ranks else 0)

    @property
    def _steps_made(self) -> float:
        return self._run.board.numbers[Board.STEPS]

    def _ask(self, command: Command[Any], poll_s: float, extra_s: float) -> Any:
        try:
            if self._ranks is None:
                self._start(watches_memory=isinstance(command, protocol.RunProbe))
            assert self._ranks is not None
            self._run.resume()
            self._ranks.cap = self.cap
            reply = self._ranks.ask(self._within_length(command), poll_s, extra_s)
        except _Gone:
            raise self._why_gone() from None
        self._look_for_late_ranks()
        self._is_built = True
        return reply

    def _within_length(self, command: Command[Any]) -> Command[Any]:
        """Cut down to the steps that the script has left."""
        length = self._known.length
        left = length - self._steps_made
        match command:
            case protocol.RunProbe() if math.isfinite(length):
                most_warmup = int(_WARMUP_SHARE * (length - FEWEST_STEPS))
                least_steps = int(min(command.least_steps, length - 1))
                return replace(command, most_warmup=most_warmup, least_steps=least_steps)
            case protocol.WarmUp(steps):
                self._warmup = max(self._warmup, steps)
                return replace(command, steps=int(min(steps, _WARMUP_SHARE * length, left)))
            case protocol.TimeSlice(steps, lead_in):
                if left < 1:
                    raise _StartAgain
                lead_in = int(min(lead_in, _WARMUP_SHARE * left))
                return replace(command, steps=int(min(steps, left - lead_in)), lead_in=lead_in)
        return command

    def start_ahead(self) -> None:
        """After `Configure`, so that several commands can import their libraries at once."""
        self._launch(watches_memory=False)

    def _launch(self, watches_memory: bool) -> None:
        run = self._run = Run(self._space)
        self._is_launched = True
        self._stack.callback(self._note_end, run)
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        port = self._port = self._stack.enter_context(reserved_port())
        group = Rank(0, self._copies, str(run.folder), port) if self._copies else None
        run.start(self._job(group), self._orders(watches_memory, group), self._program.libraries)

    def _start(self, watches_memory: bool) -> None:
        began = host.now()
        if not self._is_launched:
            self._launch(watches_memory)
        agents = self._agents = self._wait_for_agents()
        self.start_s = host.now() - began
        run, port = self._run, self._port
        places = [Rank(index, len(agents), str(run.folder), port) for index in range(len(agents))]
        self._ranks = Ranks(agents, places, self._while_waiting, self._timeout, ExitStack())
        self._ranks.set_startup_aside()
        self.pid, self.pids = self._ranks.pid, self._ranks.pids
        self.startup_bytes = self._ranks.startup_bytes
        self.find_children()
        self._ranks.ask(self._configure)
        if self._is_built:  # so that a start is never timed as a step
            self._ranks.ask(self._within_length(protocol.WarmUp(self._warmup)))

    def _job(self, group: Rank | None) -> Job:
        program, config = self._program, self._configure.config
        variables = dict(program.variables)
        threads = config["device"]["threads"] or (group and variables.get("OMP_NUM_THREADS", 1))
        if threads:
            variables["OMP_NUM_THREADS"] = str(threads)
        each = [variables]
        if group:
            placement = Placement.of(config)
            if visible := placement.kind.visible_variable:  # so that LOCAL_RANK names the card
                variables[visible] = ",".join(placement.card_names(variables))
            each = [variables | replace(group, index=i).variables() for i in range(group.count)]
        job = Job(
            program.argv,
            str(program.cwd),
            each,
            program.guard,
            select(config, "workload.network", False),
            str(self._run.layers),
            str(self._space.shared),
            str(self._log),
        )
        if self._side and self._side.commit and program.guard == "overlay":
            job.copied, job.written = revisions.checkout_changes(self._side)
        return job

    def _orders(self, watches_memory: bool, group: Rank | None) -> Orders:
        config, side = self._configure.config, self._side
        if side and self._program.guard == "overlay":  # there the commit stands at the usual path
            side = replace(side, folder=side.root)
        step = select(config, "workload.step") or self._known.step
        if step and STEP_LINE.fullmatch(step):
            step = os.path.join(self._program.cwd, step)
        return Orders(
            config,
            str(self._program.cwd),
            self._program.guard,
            step,
            watches_memory,
            self._configure.cache,
            str(self._space.shared),
            dataclasses.asdict(side) if side else None,
            dataclasses.asdict(group) if group else None,
            dataclasses.asdict(short) if (short := self._program.short_epoch) else None,
            self._configure.watching,
            self._known.loader,
            self._program.config_text,
            self._program.predicts,
        )

    def _wait_for_agents(self) -> list[Worker]:
        """One for each rank, each of which has run the script to the end of its start."""
        run, expected = self._run, self._copies or self._known.ranks
        is_finding = not (select(self._configure.config, "workload.step") or self._known.step)
        agents: dict[tuple[int, int], Worker] = {}
        resident, cap = Resident(run.process), host.default_cap()
        deadline = time.monotonic() + self._timeout
        while len(agents) < expected:
            if arrived := run.next_agent(2 * POLL_S):
                hello, connection = arrived
                self._stack.callback(connection.close)
                if hello.other_loader and not self._known.loader:
                    self._known.loader = hello.other_loader
                    raise _StartAgain
                agents[hello.rank, hello.pid] = _Agent(hello, connection, self._timeout)
                expected = max(expected, hello.ranks)
                continue
            code, numbers = run.exit_code(), run.board.numbers
            has_seen_all = code == 0 or (code is not None and numbers[Board.WAS_CUT])
            if is_finding and run.board.best_kind and (numbers[Board.HAS_DECIDED] or has_seen_all):
                self._known.step = run.board.best_kind
                raise _StartAgain
            if code is not None:
                raise self._ending().failure(code) or self._ending().no_step()
            if time.monotonic() > deadline:
                raise self._ending().timeout(self._timeout)
            if resident.added(with_children=True) > cap:
                raise Failure("oom", "", on_host=True)
            self._while_waiting()
        if is_finding:
            self._known.step = run.board.best_kind
        return [agents[key] for key in sorted(agents)]

    def _look_for_late_ranks(self) -> None:
        """Processes that train with no process group do not say how many they are."""
        late = 0
        while arrived := self._run.next_agent(0):
            self._stack.callback(arrived[1].close)
            late += 1
        if late and (self._copies or self._is_built):
            raise endings.uncounted_ranks(self._program.name, bool(self._copies))
        if late:
            self._known.ranks = len(self.pids) + late
            raise _StartAgain

    def _why_gone(self) -> Exception:
        deadline = time.monotonic() + _EXIT_WAIT_S
        while self._run.exit_code() is None and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if failure := self._ending().failure(self._run.exit_code()):
            return failure
        # A request that ends it again takes more steps than it says, so leave more room.
        made = self._steps_made
        self._known.length = made if made < self._known.length else self._known.length // 2
        if self._known.length < FEWEST_STEPS:
            return endings.too_short(self._program.name, int(made))
        return _StartAgain()

    def _ending(self) -> endings.Ending:
        printed = b""
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - endings.TAIL_BYTES))
            printed = log.read()
        return endings.Ending(
            self._program.name,
            printed.decode(errors="replace"),
            self._program.guard,
            self._configure.config,
            has_torch=bool(self._run.board.numbers[Board.HAS_TORCH]),
        )

    def _end(self) -> None:
        self._ranks, self._is_launched = None, False
        self._stack.close()

    def _note_end(self, run: Run) -> None:
        run.end()
        self._ended_cpu_s += run.cpu_s
