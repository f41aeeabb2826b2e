"""All that starts one worker, and the one object that starts it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from mlbench.core.config import Config, has_process_group, rank_count, select, variables
from mlbench.core.protocol import Side
from mlbench.launch import host
from mlbench.launch.other_python import find_python
from mlbench.launch.ranks import AnyWorker, Ranks
from mlbench.launch.revisions import Revisions, clear_abandoned, words_of
from mlbench.launch.server import START_S, ForkServer, Worker


@dataclass(frozen=True)
class Launch:
    python: str | None  # a value of env.python
    variables: dict[str, str | None]
    side: Side | None = None  # the revision's folder
    ranks: int | None = None  # None where there is no process group
    timeout: float = START_S


class Launcher:
    """Keeps a fork server for each environment, and a copy of each revision, until it is closed."""

    def __init__(self) -> None:
        self.while_waiting: Callable[[], None] = lambda: None
        self.revisions = Revisions()
        self._servers: dict[str, ForkServer] = {}

    def __enter__(self) -> Self:
        clear_abandoned()
        return self

    def __exit__(self, *error: object) -> None:
        for server in self._servers.values():
            server.close()
        self.revisions.close()

    @property
    def scratch(self) -> Path:
        """A temporary folder, which goes even if this process is killed."""
        return self._server(Launch(None, {})).scratch

    def environment_of(self, config: Config) -> Launch:
        """For a worker that runs none of the user's code. A Python that is wrong is refused."""
        launch = Launch(select(config, "env.python"), variables(config))
        self._server(launch)
        return launch

    def launch_of(self, config: Config) -> Launch:
        side = None
        if select(config, "env.revision") is not None:
            commit = select(config, "env.commit") or self.revisions.commit_of(config)
            side = self.revisions.side(commit, list(words_of(config)))
        return Launch(
            select(config, "env.python"),
            variables(config),
            side,
            rank_count(config) if has_process_group(config) else None,
            config["measure"]["timeout"],
        )

    def start(self, launch: Launch, log: Path | None = None) -> AnyWorker:
        """A fresh process, or one for each rank. It may still be importing torch."""
        start = partial(self.start_alone, launch, log)
        if launch.ranks is None:
            return start()
        return Ranks(
            self.scratch, lambda: self.while_waiting(), start, launch.ranks, launch.timeout
        )

    def start_alone(self, launch: Launch, log: Path | None = None) -> Worker:
        """One process, however many ranks the launch has."""
        worker = self._server(launch).start(launch.timeout, log, launch.side)
        worker.cap = host.default_cap()
        return worker

    def preload(self, launch: Launch, modules: Iterable[str]) -> None:
        """Have later workers start with those of these modules that are safe to share."""
        self._server(launch).preload(modules)

    def _server(self, launch: Launch) -> ForkServer:
        """Variables must be set before torch's import, so each set of them has a server."""
        python = launch.python
        key = json.dumps([launch.variables, python and find_python(python)], sort_keys=True)
        if key not in self._servers:
            self._servers[key] = ForkServer(launch.variables, python, lambda: self.while_waiting())
        return self._servers[key]
