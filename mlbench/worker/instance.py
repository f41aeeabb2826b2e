"""A built workload: its first run, with its memory watched, and what the parent can then ask."""

import pickle
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch

from mlbench.core import protocol
from mlbench.core.contract import refuse_lazy
from mlbench.core.device_kinds import HOST, KINDS
from mlbench.core.errors import UserError
from mlbench.core.protocol import (
    LEAST_GROWTH_BYTES,
    Columns,
    Command,
    Facts,
    Flops,
    Operator,
    Periodic,
    Probe,
    RunProbe,
    Slice,
    Warmup,
)
from mlbench.worker import lines, torch_private
from mlbench.worker.devices import Device, device_class, live_tensors
from mlbench.worker.drift import numbers_in
from mlbench.worker.flops import flops_of_steps
from mlbench.worker.hooks import Hooks
from mlbench.worker.precision import ProductWatch, enforce
from mlbench.worker.processes import BacklogWatch, HelperWatch, WaitWatch, release_free_memory
from mlbench.worker.ranks import collectives_so_far
from mlbench.worker.setup import Setup, build_workload, seed, tf32_in_use
from mlbench.worker.timing import Steps, Timer, run_steps, trace
from mlbench.worker.torch_private import compiled_graphs
from mlbench.worker.weights import count_weights

WARMUP_STEPS = 32  # enough to see the end of a slow start of 20
LONG_STEP_S = 0.25  # a longer step is not warmed up: its first set shows whether it had settled
COMPILED_WARMUP_STEPS = 2  # CUDA graphs are recorded on the second step, and replayed on the third
_EVEN_PEAKS = 1.005
_MODULE_BYTES = 128 * 2**10  # of host memory, for each module that is imported
_COMPILER_BYTES = 2**30
_APART = (
    "the ranks made no collective call in their first steps, so these are separate copies of the "
    "workload, which share no gradients"
)


class Built(NamedTuple):
    seconds: float
    peak_bytes: int
    modules_before: int


class Instance:
    """A built workload. `heartbeat` restarts the parent's timeout."""

    def __init__(self, setup: Setup, workload: Any, heartbeat: Callable[[], None]) -> None:
        self._setup, self._workload, self._heartbeat = setup, workload, heartbeat
        self.hooks = Hooks(workload)
        self.timer = Timer(setup.device, self.hooks.latency())
        self.timer.every |= self.hooks.periodic_phases()
        self._backlog: BacklogWatch | None = None
        self._longest_step_s = 0.0
        self._products = ProductWatch()
        self._has_stepped = False

    def step(self) -> None:
        result = self._workload.step()
        if not self._has_stepped:
            self._has_stepped = True
            refuse_lazy(result, "step()")

    def answer(self, command: Command[Any]) -> Steps[Any]:
        if type(command) not in _ANSWERS:
            raise TypeError(f"{type(command).__name__} is not a command for a worker")
        reply = _ANSWERS[type(command)](self, **vars(command))
        if isinstance(reply, Generator):
            reply = yield from reply
        # The worker may be killed next, and with work in flight that can hang a shared GPU.
        self._setup.device.synchronize()
        return reply

    def time_one_step(self) -> Steps[Slice]:
        timed = yield from self.timer.time(1, split=False)
        self._setup.device.flush_watch()
        self._heartbeat()
        return timed

    def warm_up(self, steps: int, watch_backlog: bool) -> Steps[Warmup]:
        steps_ms = []
        for index in range(steps):
            if index == steps - 1:
                release_free_memory()
                self._setup.device.reset_high_water()
            steps_ms.append((yield from self.time_one_step()).step_ms)
        self._backlog = BacklogWatch() if watch_backlog else None
        high_water = self._setup.device.high_water() if steps else 0
        graphs, steps_run = compiled_graphs(), self.timer.steps_run
        return Warmup(steps_ms, graphs, time.process_time(), steps_run, high_water)

    def time_slice(self, steps: int, lead_in: int) -> Steps[Slice]:
        self._setup.device.reset_high_water()
        waits, began = WaitWatch(), time.perf_counter()
        if lines.current:
            lines.current.begin(self._setup.device)
        before = self.timer.steps_run
        timed = yield from self.timer.time(steps, lead_in, split=not lines.current)
        if lines.current:
            timed.lines = lines.current.end(self.timer.steps_run - before)
        if (waited_s := waits.longest_s()) is not None:
            timed.waited = round(min(1, waited_s / (time.perf_counter() - began)), 4)
        self._longest_step_s = max(self._longest_step_s, timed.step_ms / 1000)
        timed.high_water = self._setup.device.high_water()
        timed.counts = {unit: steps * count for unit, count in self.hooks.counts().items()}
        timed.cpu_s = time.process_time()
        return timed

    def time_periodic(self, every: dict[str, int], seen: list[str]) -> Steps[Periodic]:
        """Step on until each periodic phase that the rounds missed has run."""
        every = every | self.timer.every
        found: dict[str, list[float]] = {}
        steps_left = max(every.values(), default=0)
        while self._setup.any_rank(steps_left > 0 and not every.keys() <= {*seen, *found}):
            found |= (yield from self.time_one_step()).periodic_ms
            steps_left -= 1
        return Periodic(every, found)

    def read_facts(self) -> Facts:
        patience_s = max(0.5, 3 * self._longest_step_s)
        backlog = self._backlog.waiting(self.timer.steps_run, patience_s) if self._backlog else 0
        columns, warnings = self.hooks.facts(), self.hooks.warnings()
        if self._setup.optimizer is not None:
            warnings += self._setup.optimizer.warnings()
        return Facts(columns, warnings, compiled_graphs(), backlog)

    def count_flops(self, steps: int) -> Steps[Flops]:
        self.timer.steps_run += steps
        with self._products.watching():  # in the same steps, which spares the check its own
            return (yield from flops_of_steps(steps))

    def check_precision(self) -> list[str]:
        return self._products.warnings(self._setup.precision)

    def trace(self, steps: int, path: str) -> Steps[list[Operator]]:
        self.timer.steps_run += steps
        saved_at = path if self._setup.writes_files else None
        return (yield from trace(self._setup.device, steps, saved_at))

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

    def probe(self, built: Built, asked: RunProbe) -> Steps[Probe]:
        """Warm up, and run one or more steady steps."""
        setup, device, any_rank = self._setup, self._setup.device, self._setup.any_rank
        most = min(WARMUP_STEPS, WARMUP_STEPS if asked.most_warmup is None else asked.most_warmup)
        with device.watch_memory() as startup:
            helpers, collectives = HelperWatch(), collectives_so_far()
            first, warmup = (yield from self.time_one_step()), []
            for _ in range(min(most, COMPILED_WARMUP_STEPS) * any_rank(compiled_graphs() > 0)):
                warmup.append((yield from self.time_one_step()))
        if torch_private.compiled_graphs():  # the compiler has processes and threads of its own
            helpers = HelperWatch()
        with device.watch_memory() as first_steady:
            steady = [(yield from self.time_one_step())]
        before_steady, peaks = startup, []
        if len(warmup) < most and not any_rank(steady[0].step_ms > 1000 * LONG_STEP_S):
            # That step was warm-up after all: DDP, for one, rebuilds its buckets in it.
            warmup += steady
            startup.peak, started = max(startup.peak, first_steady.peak), len(warmup)
            with device.watch_memory() as before_steady:
                yield from self._settle(warmup, most, asked.seconds)
            peaks += [before_steady.peak] * (len(warmup) > started)
            with device.watch_memory() as first_steady:
                steady = [(yield from self.time_one_step())]
        with device.watch_memory() as later_steady:
            # A long step runs again only to tell a leak from a buffer that was made late.
            if warmup or any_rank(first_steady.live - before_steady.live > LEAST_GROWTH_BYTES):
                steady.append((yield from self.time_one_step()))
            while any_rank(awaits_periodic(self.timer.every, steady)):
                steady.append((yield from self.time_one_step()))
            while self.timer.steps_run < asked.least_steps:
                steady.append((yield from self.time_one_step()))
        is_apart = collectives is not None and collectives == collectives_so_far()
        _refuse_other_devices(device)
        compiled = torch_private.compiled_graphs() > 0
        if setup.config["compile"] and not compiled:
            raise UserError("compile is on, but the class compiled nothing. Call torch.compile.")
        later_growth = (later_steady.live - first_steady.live) // max(1, len(steady) - 1)
        # Growth twice in a row, since a buffer that is made late grows once.
        growth = min(first_steady.live - before_steady.live, later_growth)
        peaks += [first_steady.peak, *[later_steady.peak] * (len(steady) > 1)]
        is_uneven = max(peaks) > _EVEN_PEAKS * min(peaks) and not self.timer.every
        hooks, weights = self.hooks, count_weights()
        packed_bytes = weights.packed_bytes if device.torch_device.type == HOST.name else 0
        overhead_bytes = (
            _MODULE_BYTES * (len(sys.modules) - built.modules_before) + device.watching_bytes
        )
        return Probe(
            build_s=built.seconds,
            first_step_ms=first.step_ms + sum(map(sum, first.periodic_ms.values())),
            compile_s=torch_private.compile_seconds() if compiled else None,
            steps_ms=[timed.step_ms for timed in (first, *warmup, *steady)],
            every=self.timer.every,
            startup_peak_bytes=max(built.peak_bytes, startup.peak + packed_bytes),
            peak_bytes=max(peaks) + packed_bytes,
            growth_bytes=growth,
            is_latency=hooks.latency(),
            peak_varies=is_uneven or growth > LEAST_GROWTH_BYTES,
            memory_method=device.memory_method,
            device_memory=device.memory(),
            parameters=weights.parameters,
            threads=torch.get_num_threads(),
            tf32=tf32_in_use(),
            counts=hooks.counts(),
            notes=hooks.notes() + ([_APART] if is_apart else []),
            task_keys=hooks.task_keys(),
            column_styles=hooks.column_styles(),
            has_output=hooks.has_output(),
            has_examine=hooks.has_examine(),
            always_drift=hooks.always_drift(),
            helpers=helpers.active(),
            overhead_bytes=overhead_bytes + (_COMPILER_BYTES if compiled else 0),
        )

    def _settle(self, warmup: list[Slice], most: int, seconds: float) -> Steps[None]:
        deadline = time.monotonic() + seconds
        while len(warmup) < most:
            last_s = warmup[-1].step_ms / 1000
            if self._setup.any_rank(time.monotonic() + last_s >= deadline):
                break
            warmup.append((yield from self.time_one_step()))


_ANSWERS: dict[type, Callable[..., Any]] = {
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


def run_probe(
    setup: Setup, heartbeat: Callable[[], None], asked: RunProbe
) -> tuple[Instance, Probe]:
    """Build a class's workload with its memory watched, and probe it."""
    modules = len(sys.modules)
    with enforce(setup.precision):
        with setup.device.watch_memory() as building:
            start = time.perf_counter()
            instance = Instance(setup, build_workload(setup), heartbeat)
            setup.device.synchronize()
            build_s = time.perf_counter() - start
        heartbeat()
        built = Built(build_s, building.peak, modules)
        return instance, run_steps(instance.probe(built, asked), instance.step)


def awaits_periodic(every: dict[str, int], steady: list[Slice]) -> bool:
    """Whether a periodic phase has yet to run among the steady steps, and is still due."""
    seen = {name for timed in steady for name in timed.periodic_ms}
    return len(steady) < max(every.values(), default=0) and not every.keys() <= seen


def _refuse_other_devices(measured: Device) -> None:
    """Only the measured device is waited for, so work on another would be timed as it is queued."""
    own = measured.torch_device.type
    used = {tensor.device.type for tensor in live_tensors()}
    used |= {name for name in KINDS if device_class(name).was_used()}
    if others := used - {own, HOST.name}:
        raise UserError(
            f"The class used {min(others).upper()} while the {own.upper()} was measured. "
            "Give its constructor a `device` argument, and put the tensors there."
        )
