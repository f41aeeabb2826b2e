"""Timing one set: its workers take turns, round by round."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from mlbench.core import protocol
from mlbench.core.protocol import Epoch, Failure, Lines, Slice
from mlbench.engine import epochs, nvml
from mlbench.engine.budget import LONG_STEP_S
from mlbench.engine.measurement import Measurement
from mlbench.engine.short_turns import ShortTurns
from mlbench.engine.starting import Starter
from mlbench.launch import host
from mlbench.launch.command import CommandWorker
from mlbench.launch.ranks import Ranks
from mlbench.launch.server import QUIET_POLL_S
from mlbench.results.schema import EPOCH_END, Round, TimedSet, Timing

_SHORT_EPOCH_WARMUP = 2


class Turn:
    """Takes over the probe's worker, if that was kept, or else starts a process."""

    def __init__(
        self, measurement: Measurement, starter: Starter, short_epoch: Epoch | None
    ) -> None:
        self.measurement, self._starter, self.short_epoch = measurement, starter, short_epoch
        self.stack = ExitStack()  # ends the worker, and explains an `oom`
        kept = starter.take_kept(measurement)
        self._is_built = kept is not None
        if kept:
            self.worker = kept.worker
            self.stack.push(kept.stack)
        else:
            self.worker = starter.launch(measurement, short_epoch)
            self.stack.push(self.worker)
        self.timed = TimedSet(pid=self.worker.pid, warmup_ms=[], rounds=[])
        self.has_failed = self.is_in_slice = False
        self.cpu_s = 0.0
        self.steps_run = self.warm_high_water = self._graphs = 0
        self.high_waters: list[tuple[int, int]] = []  # of each slice, after the steps run by then
        self.epoch_starts: list[list[int]] = []  # in each round
        self.lines: list[Lines] = []  # of each round, if they are watched

    def configure(self) -> None:
        began = host.now()
        if not self._is_built:
            self.stack.enter_context(self._starter.configured(self.worker, self.measurement))
            if isinstance(self.worker, CommandWorker):
                self.worker.start_ahead()
        self.measurement.time_spent.starting_s += host.now() - began

    def begin(self) -> None:
        """Build the workload and warm it up, as far as the probe has not."""
        measurement, began = self.measurement, host.now()
        findings = measurement.probed
        if self._is_built:
            self.timed.warmup_ms += findings.probe.steps_ms
            steps = int(findings.pace.step_s < LONG_STEP_S)  # for an ordinary step's high water
        else:
            self.worker.ask(protocol.Build())
            self._starter.sources.verify(self.worker, measurement)
            fixed = measurement.point.measure["warmup"]
            steps = findings.pace.warmup if fixed is None else fixed
            steps = _SHORT_EPOCH_WARMUP if self.short_epoch else steps
        warmup = self.worker.ask(protocol.WarmUp(steps, watch_backlog=findings.pace.helpers > 0))
        self.worker.find_children()
        self.timed.pid = self.worker.pid  # a command has one only once it runs
        self.cpu_s, self._graphs = warmup.cpu_s, warmup.graphs
        self.steps_run, self.warm_high_water = warmup.steps_run, warmup.high_water
        self.timed.warmup_ms += warmup.steps_ms
        measurement.time_spent.starting_s += host.now() - began

    def catch_up(self, steps: int) -> None:
        """Warm up further, to reach the step number of the others."""
        began, timed = host.now(), self._run(steps, lead_in=0)
        self.timed.warmup_ms += timed.steps_ms or [timed.step_ms] * timed.steps
        self.measurement.time_spent.starting_s += host.now() - began

    @property
    def has_short_turns(self) -> bool:
        """A GPU or a helper's read goes on during a stop, and a call's latency would feel it."""
        probe, kind = self.measurement.probed.probe, self.measurement.point.device_kind
        return (
            kind.is_host and not (probe.helpers or probe.is_latency) and self.worker.has_short_turns
        )

    @property
    def pid(self) -> int:
        return self.worker.pid

    @property
    def threads(self) -> int:
        return self.measurement.probed.probe.threads

    def begin_slice(self, steps: int, lead_in: int) -> float:
        """For short turns. Returns the seconds that it should take."""
        assert not isinstance(self.worker, Ranks)
        self.worker.send_ahead(protocol.TimeSlice(steps, lead_in), self._extra_s(steps + lead_in))
        pace, self.is_in_slice = self.measurement.probed.pace, True
        return (steps + lead_in) * (pace.quickest_s or pace.step_s)

    def take_short_turn(self, seconds: float, core: int | None) -> None:
        assert not isinstance(self.worker, Ranks)
        began = host.now()
        # In a first slice it may start its threads, which would inherit the one core.
        self.is_in_slice = not self.worker.take_turn(seconds, core if self.timed.rounds else None)
        self.measurement.time_spent.switching_s += host.now() - began

    def _extra_s(self, steps: int) -> float:
        """The timeout is for one step."""
        return 4 * (steps - 1) * self.measurement.probed.pace.step_s

    def _run(self, steps: int, lead_in: int) -> Slice:
        extra_s = self._extra_s(steps + lead_in)
        timed = self.worker.ask(protocol.TimeSlice(steps, lead_in), QUIET_POLL_S, extra_s)
        self.cpu_s, self.steps_run = timed.cpu_s, timed.first_step + timed.steps
        self.high_waters.append((self.steps_run, timed.high_water))
        return timed

    def time_slice(self, steps: int, lead_in: int, at_s: float) -> None:
        began, timed = host.now(), self._run(steps, lead_in)
        counts = self.timed.counts if self.timed.rounds else dict.fromkeys(timed.counts, 0)
        self.timed.counts = {u: n + timed.counts[u] for u, n in counts.items() if u in timed.counts}
        self.timed.holds = {k: n + self.timed.holds.get(k, 0) for k, n in timed.holds.items()}
        pace = self.measurement.probed.pace
        pace.quickest_s = min(pace.quickest_s or math.inf, timed.step_ms / 1000) or None
        self.epoch_starts.append(timed.epoch_starts)
        self.lines += [timed.lines] if timed.lines else []
        for name, samples in timed.periodic_ms.items():
            self.timed.periodic_ms.setdefault(name, []).extend(samples)
        self.timed.rounds.append(
            Round(
                at_s=round(at_s, 4),
                first_step=timed.first_step,
                steps=timed.steps,
                step_ms=timed.step_ms,
                phases_ms=timed.phases_ms,
                phase_pass_ms=timed.phase_pass_ms,
                calls_ms=timed.calls_ms,
                steps_ms=timed.steps_ms,
                lead_in_ms=timed.lead_in_ms,
                streams_ms=timed.streams_ms,
                waited=timed.waited,
                load=0,
            )
        )
        timed_s, spent = timed.steps * timed.step_ms / 1000, self.measurement.time_spent
        spent.timed_s += timed_s
        spent.switching_s = max(0, spent.switching_s + host.now() - began - timed_s)

    def finish(self, timing: Timing) -> None:
        """Time the declared periodic work that no set has met, and read the facts."""
        measurement, began = self.measurement, host.now()
        seen = {name for one in (*timing.sets, self.timed) for name in one.periodic_ms}
        declared = {name: every for name, every in timing.every.items() if name != EPOCH_END}
        missed = self.worker.ask(protocol.TimePeriodic(declared, sorted(seen)), QUIET_POLL_S)
        timing.every |= missed.every
        self.timed.periodic_ms = missed.periodic_ms | self.timed.periodic_ms
        facts = self.worker.ask(protocol.ReadFacts())
        if len(measurement.first_steps) == 1 and not (self._is_built or measurement.watching):
            measurement.first_steps.append(self.worker.ask(protocol.ReadFirstSteps()))
        self._starter.sources.verify(self.worker, measurement)
        self.timed.recompiled, self.timed.backlog = facts.graphs - self._graphs, facts.backlog
        measurement.take_timed_facts(facts, is_first_set=not timing.sets)
        if not timing.sets:  # the longest
            measurement.epoch = facts.epoch
            timing.epoch_steps = epochs.steps_of(facts.epoch, self.timed)
        epochs.set_ends_apart(timing, self.timed, self.epoch_starts)
        measurement.time_spent.switching_s += host.now() - began


class SetPlan(Protocol):
    """Says how long the set goes on, and how long each slice is."""

    def wants_round(self, turns: Sequence[Turn], done: int, elapsed_s: float) -> bool: ...

    def slices(self, turns: Sequence[Turn], round_index: int) -> list[tuple[int, int]]:
        """The timed steps of each, and the lead-in."""

    def catching_up(self, turns: Sequence[Turn]) -> list[int]:
        """The further steps of warm-up for each."""


class SetTimer:
    """`on_failure` hears of each point that fails, which takes no further turn."""

    def __init__(
        self,
        starter: Starter,
        timings: dict[Measurement, Timing],
        on_failure: Callable[[Measurement, Failure], None],
    ) -> None:
        self._starter, self._timings, self._on_failure = starter, timings, on_failure
        self._random = random.Random()
        self._start = host.now()
        self._short_turns = ShortTurns()

    def time(
        self,
        members: Sequence[Measurement],
        plan: SetPlan,
        short_epochs: Mapping[Measurement, Epoch] | None = None,
    ) -> tuple[list[Turn], float]:
        """The turns of the members that have not failed, and the seconds spent in rounds."""
        with ExitStack() as workers:
            turns = []
            # All start before any is asked to build, so that their imports overlap.
            for member in self._random.sample(members, len(members)):
                turns.append(Turn(member, self._starter, (short_epochs or {}).get(member)))
                workers.push(turns[-1].stack)
            for turn in turns:
                self._attempt(turn, turn.configure)
            for turn in turns:
                self._attempt(turn, turn.begin)
            for turn, steps in zip(_alive(turns), plan.catching_up(_alive(turns)), strict=True):
                if steps:
                    self._attempt(turn, turn.catch_up, steps)
            with self._observing_gpus(turns), _observing_swap(turns):
                in_rounds_s = self._time_rounds(turns, plan)
            for turn in [] if short_epochs else turns:
                self._attempt(turn, turn.finish, self._timings[turn.measurement])
        return [turn for turn in turns if not turn.measurement.failure], in_rounds_s

    def _time_rounds(self, turns: list[Turn], plan: SetPlan) -> float:
        began, order, done = host.now(), turns, 0
        while _alive(turns) and plan.wants_round(_alive(turns), done, host.now() - began):
            # An order and then its reverse, so that a steady drift falls on all alike.
            order = order[::-1] if done % 2 else self._random.sample(order, len(order))
            self._time_round(order, plan, done)
            done += 1
        return host.now() - began

    def _time_round(self, order: list[Turn], plan: SetPlan, index: int) -> None:
        began, others_s = self._totals(order)
        alive = _alive(order)
        slices = dict(zip(alive, plan.slices(alive, index), strict=True))
        if len(alive) > 1 and all(turn.has_short_turns for turn in alive):
            expected_s = {turn: turn.begin_slice(*own) for turn, own in slices.items()}
            self._short_turns.run(expected_s, self._take_short_turn)
        for turn, (steps, lead_in) in slices.items():
            self._attempt(turn, turn.time_slice, steps, lead_in, host.now() - self._start)
        ended, later_others_s = self._totals(order)
        for turn in _alive(order):
            turn.timed.rounds[-1].load = round((later_others_s - others_s) / (ended - began), 3)

    def _totals(self, turns: Sequence[Turn]) -> tuple[float, float]:
        """The seconds so far, and other processes' on the cores, without the bursts waited out."""
        held = self._short_turns
        return host.now() - held.held_s, _others_cpu_seconds(turns) - held.others_s

    def _take_short_turn(self, turn: Turn, seconds: float, core: int | None) -> bool:
        self._attempt(turn, turn.take_short_turn, seconds, core)
        return turn.has_failed or not turn.is_in_slice

    def _attempt(self, turn: Turn, action: Callable[..., None], *arguments: Any) -> None:
        """Let the worker act, and stop it again."""
        if turn.has_failed:
            return
        try:
            with ExitStack() as on_failure:
                on_failure.push(turn.stack)
                action(*arguments)
                on_failure.pop_all()
            turn.worker.pause()
        except Failure as failure:
            turn.has_failed = True
            self._on_failure(turn.measurement, failure)

    @contextmanager
    def _observing_gpus(self, turns: list[Turn]) -> Iterator[None]:
        gpus = {turn: self._starter.capacity.gpus(turn.measurement.point) for turn in turns}
        slowed_ns = {gpu: gpu.slowed_ns() for gpu in set().union(*gpus.values())}
        began = host.now()
        yield
        states = {}
        for gpu, before in slowed_ns.items():
            users = [turn for turn in _alive(turns) if gpu in gpus[turn]]
            pids = [turn.worker.pids[gpus[turn].index(gpu)] for turn in users]
            states[gpu] = gpu.observe(pids, before, host.now() - began)
        for turn in _alive(turns):
            if gpus[turn]:
                turn.timed.gpu = nvml.worst_state([states[gpu] for gpu in gpus[turn]])


@contextmanager
def _observing_swap(turns: list[Turn]) -> Iterator[None]:
    sharing = [turn for turn in turns if turn.measurement.point.device_kind.shares_host_memory]
    before = host.swap_bytes() if sharing else 0
    yield
    for turn in sharing:
        turn.timed.swapped_bytes = max(0, host.swap_bytes() - before)


def _alive(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if not turn.has_failed]


def _others_cpu_seconds(turns: Sequence[Turn]) -> float:
    ours = sum(turn.cpu_s for turn in turns)
    ours += sum(turn.worker.children_cpu_seconds() for turn in _alive(turns))
    return host.others_cpu_seconds() - ours
