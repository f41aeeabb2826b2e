"""Running the check's sweeps through the engine that runs a user's."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mlbench.cli.progress import TerminalProgress
from mlbench.core.device_kinds import DeviceKind, kind_named
from mlbench.launch.server import ForkServer
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.results.rows import Result
from mlbench.run.preflight import best_device, describe_machine
from mlbench.run.sweep import run_sweep

WORKLOADS = "mlbench.workloads.known"


class Sweeps:
    """`typed` are the user's overrides. `results` collects those of every sweep."""

    def __init__(self, server: ForkServer, scratch: Path, typed: Sequence[str]) -> None:
        self._server, self._scratch, self._typed = server, scratch, typed
        self.results: list[Result] = []

    @cached_property
    def kind(self) -> DeviceKind:
        config = self._grid("Repeated", self._typed).configs[0]
        name = config["device"]["type"]
        if name == "auto":
            name = best_device(describe_machine(self._server, config))
        return kind_named(name)

    def run(self, workload: str, *fixed: str, defaults: Sequence[str] = ()) -> list[Result]:
        """The user's overrides win over `defaults`, and `fixed` ones over the user's."""
        grid = self._grid(workload, [*defaults, *self._typed, *fixed])
        with TerminalProgress() as progress:
            outcome = run_sweep(grid, progress, self._server)
        if outcome.interrupt:
            raise outcome.interrupt
        self.results += outcome.results
        return outcome.results

    def _grid(self, workload: str, overrides: Sequence[str]) -> Grid:
        chosen = ["workload=custom", f"workload._target_={WORKLOADS}.{workload}"]
        folder = self._scratch / f"{len(self.results)}-{workload}"
        return Grid(Request([*chosen, *overrides], output=folder))
