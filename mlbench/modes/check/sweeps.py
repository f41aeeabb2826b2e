"""Running the check's sweeps through the engine that runs a user's."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from mlbench.core.device_kinds import DeviceKind, kind_named
from mlbench.launch.launcher import Launcher
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import Request
from mlbench.results.rows import Result
from mlbench.run import session
from mlbench.run.machines import best_device, describe_machine
from mlbench.run.progress import Progress

WORKLOADS = "mlbench.workloads.known"


class Sweeps:
    """`typed` are the user's overrides. `results` collects those of every sweep."""

    def __init__(
        self,
        launcher: Launcher,
        scratch: Path,
        typed: Sequence[str],
        progress: Callable[[], Progress],
    ) -> None:
        self._launcher, self._scratch, self._typed = launcher, scratch, typed
        self._progress = progress
        self.results: list[Result] = []

    @cached_property
    def kind(self) -> DeviceKind:
        config = self._sweep("Repeated", self._typed).grid.configs[0]
        name = config["device"]["type"]
        if name == "auto":
            name = best_device(describe_machine(self._launcher, config))
        return kind_named(name)

    def run(self, workload: str, *fixed: str, defaults: Sequence[str] = ()) -> list[Result]:
        """The user's overrides win over `defaults`, and `fixed` ones over the user's."""
        sweep = self._sweep(workload, [*defaults, *self._typed, *fixed])
        with self._progress() as progress:
            outcome = session.run(sweep, progress, self._launcher)
        if outcome.interrupt:
            raise outcome.interrupt
        self.results += outcome.results
        return outcome.results

    def _sweep(self, workload: str, overrides: Sequence[str]) -> Sweep:
        chosen = ["workload=custom", f"workload._target_={WORKLOADS}.{workload}"]
        folder = self._scratch / f"{len(self.results)}-{workload}"
        return Sweep(Request([*chosen, *overrides], output=folder))
