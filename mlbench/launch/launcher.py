"""All that starts one worker, and the one object that starts it."""

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from mlbench.core.command import filled_command
from mlbench.core.config import (
    Config,
    has_own_setup,
    has_process_group,
    rank_count,
    select,
    variables,
)
from mlbench.core.errors import UserError
from mlbench.core.protocol import Epoch, FirstSteps, Rank, Side
from mlbench.launch import host, runs
from mlbench.launch.command import CommandWorker, Known, Program
from mlbench.launch.other_python import OtherPython, find_python
from mlbench.launch.ranks import Ranks, reserved_port
from mlbench.launch.revisions import Revisions, words_of
from mlbench.launch.scratch import Scratch, clear_abandoned
from mlbench.launch.server import START_S, ForkServer, Worker
from mlbench.plan.config_file import edited_text

AnyWorker = Worker | Ranks | CommandWorker


@dataclass(frozen=True)
class Launch:
    python: str | None  # a value of env.python
    variables: dict[str, str | None]
    side: Side | None = None  # the revision's folder
    ranks: int | None = None  # None where there is no process group
    timeout: float = START_S
    program: Program | None = None  # a user's command, with its guard

    def with_short_epoch(self, epoch: Epoch) -> "Launch":
        assert self.program is not None, "only a command has epochs"
        known = replace(self.program.known, length=math.inf)  # its own end says nothing of others'
        return replace(self, program=replace(self.program, known=known, short_epoch=epoch))

    def predicting(self) -> "Launch":
        assert self.program is not None, "a class's worker needs no warning of a prediction"
        return replace(self, program=replace(self.program, predicts=True))


class Launcher:
    """Keeps a fork server for each environment, and a copy of each revision, until it is closed."""

    def __init__(self) -> None:
        self.while_waiting: Callable[[], None] = lambda: None
        self.revisions = Revisions(lambda: self._space.new_folder())
        self.first_steps: dict[str, list[FirstSteps]] = {}  # of the scripts' runs, by their config
        self.compile_s: dict[str, float | None] = {}  # by the id of a point that keeps its cache
        self._servers: dict[str, ForkServer] = {}
        self._pythons: dict[str, OtherPython] = {}
        self._guards: dict[tuple[str, bool], str] = {}
        self._known: dict[str, Known] = {}

    def __enter__(self) -> Self:
        clear_abandoned()
        return self

    def __exit__(self, *error: object) -> None:
        for server in self._servers.values():
            server.close()
        if "_space" in vars(self):
            self._space.close()

    def begin_sweep(self) -> None:
        """Forget what may have changed since the last: branches, files and what scripts do."""
        self.revisions.forget()
        self._guards.clear()
        self._known.clear()
        self.first_steps.clear()

    @cached_property
    def _space(self) -> Scratch:
        return Scratch()

    @property
    def scratch(self) -> Path:
        """A temporary folder, which goes even if this process is killed."""
        return self._space.shared

    def environment_of(self, config: Config) -> Launch:
        """For a worker that runs none of the user's code. A Python that is wrong is refused."""
        launch = Launch(select(config, "env.python"), variables(config))
        self._server(launch)
        return launch

    def launch_of(self, config: Config) -> Launch:
        side = None
        if select(config, "env.revision") is not None:
            commit = select(config, "env.commit") or self.revisions.commit_of(config)
            side = self.revisions.side(commit, list(words_of(config)), self._build(config))
        launch = Launch(
            select(config, "env.python"),
            variables(config),
            side,
            rank_count(config) if has_process_group(config) else None,
            config["measure"]["timeout"],
        )
        return (
            replace(launch, program=self._program(launch, config))
            if has_own_setup(config)
            else launch
        )

    def start(self, launch: Launch, log: Path | None = None) -> AnyWorker:
        """A fresh process, or one for each rank. It may still be importing torch."""
        if launch.program:
            log = log or self._space.new_folder() / "log.txt"
            return CommandWorker(
                launch.program, launch.side, launch.ranks, log, self._space, self._wait
            )
        if launch.ranks is None:
            return self.start_alone(launch, log)
        with ExitStack() as stack:
            meeting = tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True)
            folder, port = stack.enter_context(meeting), stack.enter_context(reserved_port())
            places = [Rank(index, launch.ranks, folder, port) for index in range(launch.ranks)]
            workers = [stack.enter_context(self.start_alone(launch, log)) for _ in places]
            return Ranks(workers, places, self._wait, launch.timeout, stack.pop_all())

    def start_alone(self, launch: Launch, log: Path | None = None) -> Worker:
        """One forked process, whatever ranks or command the launch has."""
        worker = self._server(launch).start(launch.timeout, log, launch.side)
        worker.cap = host.default_cap()
        return worker

    def preload(self, launch: Launch, modules: Iterable[str]) -> None:
        """Have later workers start with those of these modules that are safe to share."""
        if not launch.program:
            self._server(launch).preload(modules)

    def _wait(self) -> None:
        self.while_waiting()

    def _server(self, launch: Launch) -> ForkServer:
        """Variables must be set before torch's import, so each set of them has a server."""
        key = _environment_key(launch)
        if key not in self._servers:
            python, own = self._environment(launch)
            self._servers[key] = ForkServer(own, python, self._space.new_folder(), self._wait)
        return self._servers[key]

    def _environment(self, launch: Launch) -> tuple[OtherPython | None, dict[str, str]]:
        merged = {**os.environ, **launch.variables}
        own = {name: value for name, value in merged.items() if value is not None}
        if launch.python is None:
            return None, own
        key = _environment_key(launch)
        if key not in self._pythons:
            self._pythons[key] = OtherPython(launch.python, own)
        return self._pythons[key], self._pythons[key].variables

    def _build(self, config: Config) -> runs.GuardedBuild | None:
        if (command := select(config, "env.build")) is None:
            return None
        other, own = self._environment(Launch(select(config, "env.python"), variables(config)))
        python = other.program if other else sys.executable
        # So that `python` in the command is the one whose torch will load the products.
        own = own | {
            "PATH": os.pathsep.join([os.path.dirname(python), own.get("PATH", os.defpath)])
        }
        network = select(config, "workload.network", False)
        return runs.GuardedBuild(
            command, tuple(own.items()), self._guard(config), network, self._space, self._wait
        )

    def _guard(self, config: Config) -> str:
        asked = select(config, "workload.guard", "auto"), select(config, "workload.network", False)
        if asked not in self._guards:
            self._guards[asked] = self._choose_guard(*asked)
        return self._guards[asked]

    def _program(self, launch: Launch, config: Config) -> Program:
        guard, side = self._guard(config), launch.side
        other, own = self._environment(launch)
        python, path = other.program if other else None, own.get("PATH", os.defpath)
        words, cwd, files = filled_command(config), Path.cwd(), Path.cwd()
        if side and side.commit:
            files = side.folder / cwd.relative_to(side.root)
            if guard != "overlay":  # which shows the commit at the checkout's own path
                cwd, own = files, own | {"PWD": str(files)}
                words = [word.replace(f"{side.root}/", f"{side.folder}/") for word in words]
        argv = runs.argv_of(words, python, path, files)
        name = next((word for word in words if word.endswith((".py", ".sh"))), "The command")
        pythons = [python or sys.executable, argv[0], shutil.which("python", path=path)]
        prefixes = {Path(one).absolute().parent.parent for one in pythons if one and os.sep in one}
        libraries = [found for one in prefixes for found in one.glob("lib/python3*/site-packages")]
        key = json.dumps([argv, _environment_key(launch), side and side.commit, launch.ranks])
        key += str([select(config, k) for k in ("workload.step", "apply.batch_size", "config")])
        known, text = self._known.setdefault(key, Known()), None
        if values := config.get("config"):
            file = config["workload"]["config"]
            text = edited_text(files / os.path.expanduser(file), file, values)
        return Program(argv, name, cwd, own, libraries, guard, known, config_text=text)

    def _choose_guard(self, asked: str, network: bool) -> str:
        if asked == "none":
            return asked
        tiers = ["overlay", "confine"] if asked == "auto" else [asked]
        here = os.stat(".")
        if os.geteuid() and (here.st_uid, here.st_gid) != (os.geteuid(), os.getegid()):
            tiers.reverse()  # without root, an overlay cannot change files with another's ids
        reasons = []
        for tier in tiers:
            if (reason := runs.why_unavailable(tier, self._space, network)) is None:
                return tier
            reasons.append(f"{tier}: {reason}")
        other = "" if asked == "auto" else "Try workload.guard=auto. "
        raise UserError(
            f"mlbench cannot keep your files safe from the command here ({'; '.join(reasons)}). "
            f"{other}With workload.guard=none it runs anyway, and its writes really happen."
        )


def _environment_key(launch: Launch) -> str:
    python = launch.python and find_python(launch.python)
    return json.dumps([launch.variables, python], sort_keys=True)
