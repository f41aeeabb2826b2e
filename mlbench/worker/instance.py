"""A built workload, and what the parent can ask of it."""

import pickle
import time
from collections.abc import Callable

import torch

from mlbench.core.contract import refuse_lazy
from mlbench.core.protocol import Columns, Facts, Flops, Operator, Periodic, Slice, Warmup
from mlbench.worker.drift import numbers_in
from mlbench.worker.flops import count_flops
from mlbench.worker.helpers import BacklogWatch, core_waits_s
from mlbench.worker.hooks import Hooks
from mlbench.worker.precision import ProductWatch
from mlbench.worker.setup import Setup, build_workload, seed
from mlbench.worker.timing import Timer, trace
from mlbench.worker.torch_private import compiled_graphs


class Instance:
    """Builds the point's workload. `heartbeat` restarts the parent's timeout."""

    def __init__(self, setup: Setup, heartbeat: Callable[[], None]) -> None:
        self._setup, self._heartbeat = setup, heartbeat
        self._workload = build_workload(setup)
        self.hooks = Hooks(self._workload)
        self.timer = Timer(self._first_step, setup.device, self.hooks.latency())
        self.timer.every |= self.hooks.periodic_phases()
        self._backlog: BacklogWatch | None = None
        self._longest_step_s = 0.0
        self._products = ProductWatch()

    def _first_step(self) -> None:
        """Check what it returns. The timer calls later steps directly."""
        self.timer.step = self._workload.step
        refuse_lazy(self._workload.step(), "step()")

    def time_one_step(self) -> Slice:
        timed = self.timer.time(1, split=False)
        self._heartbeat()
        return timed

    def warm_up(self, steps: int, watch_backlog: bool) -> Warmup:
        steps_ms = [self.time_one_step().step_ms for _ in range(steps)]
        self._backlog = BacklogWatch() if watch_backlog else None
        return Warmup(steps_ms, compiled_graphs(), time.process_time())

    def time_slice(self, steps: int, lead_in: int) -> Slice:
        before, began = core_waits_s(), time.perf_counter()
        timed = self.timer.time(steps, lead_in)
        after, elapsed_s = core_waits_s(), time.perf_counter() - began
        if waits := [after[thread] - before[thread] for thread in before.keys() & after.keys()]:
            timed.waited = round(min(1, max(waits) / elapsed_s), 4)
        self._longest_step_s = max(self._longest_step_s, timed.step_ms / 1000)
        timed.cpu_s = time.process_time()
        return timed

    def time_periodic(self, every: dict[str, int], seen: list[str]) -> Periodic:
        """Step on until each periodic phase that the rounds missed has run."""
        every = every | self.timer.every
        found: dict[str, list[float]] = {}
        steps_left = max(every.values(), default=0)
        while self._setup.any_rank(steps_left > 0 and not every.keys() <= {*seen, *found}):
            found |= self.time_one_step().periodic_ms
            steps_left -= 1
        return Periodic(every, found)

    def read_facts(self) -> Facts:
        patience_s = max(0.5, 3 * self._longest_step_s)
        backlog = self._backlog.waiting(self.timer.steps_run, patience_s) if self._backlog else 0
        columns, warnings = self.hooks.facts(), self.hooks.warnings()
        if self._setup.optimizer is not None:
            warnings += self._setup.optimizer.warnings()
        return Facts(columns, warnings, compiled_graphs(), backlog)

    def count_flops(self, steps: int) -> Flops:
        self.timer.steps_run += steps
        with self._products.watching():  # in the same steps, which spares the check its own
            return count_flops(self._workload.step, steps)

    def check_precision(self) -> list[str]:
        return self._products.warnings(self._setup.precision)

    def trace(self, steps: int, path: str) -> list[Operator]:
        self.timer.steps_run += steps
        saved_at = path if self._setup.writes_files else None
        return trace(self._workload.step, self._setup.device, steps, saved_at)

    def measure_drift(self, path: str, is_baseline: bool) -> Columns:
        """Compare the output with the one at `path`. A baseline saves its own there."""
        seed(self._setup.config["seed"])
        output = self.hooks.output()
        if not self._setup.writes_files:  # it has played its part in the output's collectives
            return Columns()
        if is_baseline:
            try:
                torch.save(output, path)
            except (pickle.PicklingError, AttributeError, TypeError):
                # Its class is local or from a notebook. The default measure needs only numbers.
                output = numbers_in(output)
                torch.save(output, path)
            return self.hooks.drift(output, output)
        # Not weights_only: the file is this sweep's own, and an output may be any object.
        return self.hooks.drift(output, torch.load(path, weights_only=False, mmap=True))
