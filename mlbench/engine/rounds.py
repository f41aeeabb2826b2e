"""Timing a group: sets of fresh workers that take turns, round by round."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from mlbench import stats
from mlbench.engine import budget, host
from mlbench.engine.alone import Runner
from mlbench.engine.capacity import Capacity
from mlbench.engine.measurement import Measurement, Timing
from mlbench.engine.pool import Worker
from mlbench.errors import Failure
from mlbench.figures import step_times

QUIET_POLL_S = 0.25  # while a slice is timed the parent hardly wakes


class Crowded(Exception):
    """A point that fits alone ran out of memory beside the others."""


@dataclass(eq=False)
class _Turn:
    """One worker of a set, and what it has measured."""

    measurement: Measurement
    stack: ExitStack = field(default_factory=ExitStack)
    worker: Worker = field(init=False)
    result: dict[str, Any] = field(default_factory=dict)
    cpu_s: float = 0
    graphs: int = 0


class Group:
    """`members[0]` is the baseline, if there is one. A member that fails drops out."""

    def __init__(
        self,
        members: Sequence[Measurement],
        loose: bool,
        runner: Runner,
        capacity: Capacity,
        on_failure: Callable[[Measurement], None],
        on_progress: Callable[[str, float], None],
    ) -> None:
        pairing = "none" if len(members) == 1 else "loose" if loose else "tight"
        self.timings = {m: Timing(pairing, every=dict(m.probe["every"])) for m in members}
        self._members, self._alone = list(members), pairing != "tight"
        self._settings = members[-1].settings
        self._runner, self._capacity = runner, capacity
        self._on_failure, self._on_progress = on_failure, on_progress
        self._random = random.Random()
        self._start = time.monotonic()

    def measure(self, seconds: float) -> None:
        fixed_sets, fixed_steps = self._settings["sets"], self._settings["steps"]
        overhead_s = sum(m.pace.overhead_s for m in self._members)
        round_s = sum(m.pace.round_s for m in self._members)
        stopped_by = "count"
        for done in range(fixed_sets or budget.MOST_SETS):
            if not fixed_sets and self._narrow_enough(done):
                stopped_by = "interval"
                break
            left = self._start + seconds - time.monotonic()
            rounds = budget.rounds_in_next_set(left, done, overhead_s, round_s, fixed_sets)
            if not rounds or not self._members:
                stopped_by = "budget"
                break
            slices = (
                budget.spread(fixed_steps, budget.FIXED_ROUNDS) if fixed_steps else [0] * rounds
            )
            set_s = overhead_s + len(slices) * round_s
            least = ((fixed_sets or stats.FEWEST_SETS) - done) * set_s
            most = least if fixed_sets else min(left, (budget.MOST_SETS - done) * set_s)
            self._on_progress(f"set {done + 1}", max(least, most))
            began, warmups = time.monotonic(), {m: m.pace.warmup for m in self._members}
            in_rounds = self._run_set(slices)
            overhead_s = time.monotonic() - began - in_rounds
            if self._settings["warmup"] is None:  # the next set skips what proved needless
                spared = sum((n - m.pace.warmup) * m.pace.step_s for m, n in warmups.items())
                overhead_s = max(overhead_s - spared, sum(m.pace.start_s for m in self._members))
            round_s = max(in_rounds / len(slices), 1e-4)
        for timing in self.timings.values():
            timing.stopped_by = stopped_by

    def _narrow_enough(self, sets: int) -> bool:
        times = [step_times(vars(self.timings[m])) for m in self._members]
        estimates = [stats.ratio(own, times[0]) for own in times[1:]]
        estimates = estimates or [stats.typical(own) for own in times]
        return stats.narrow_enough(estimates, sets, self._settings["interval"])

    def _run_set(self, slices: list[int]) -> float:
        """Returns the seconds spent in rounds. Only a whole set is kept."""
        turns = [_Turn(m) for m in self._random.sample(self._members, len(self._members))]
        in_rounds = 0.0
        for together in [[turn] for turn in turns] if self._alone else [turns]:
            with ExitStack() as workers:
                for turn in together:
                    workers.enter_context(turn.stack)
                    self._attempt(turn, self._begin)
                began = time.monotonic()
                self._run_rounds(together, slices)
                in_rounds += time.monotonic() - began
                self._observe_gpu(together)
                for turn in together:
                    self._attempt(turn, self._finish)
        for turn in turns:
            if (measurement := turn.measurement) in self._members:
                self.timings[measurement].sets.append(turn.result)
                rounds_ms = [one["step_ms"] for one in turn.result["rounds"]]
                measurement.pace.learn(turn.result["warmup_ms"], rounds_ms)
        return in_rounds

    def _run_rounds(self, turns: list[_Turn], slices: list[int]) -> None:
        order = list(turns)
        for index, steps in enumerate(slices):
            # An order and then its reverse, so that a steady drift falls on all alike.
            order = order[::-1] if index % 2 else self._random.sample(order, len(order))
            began, others = time.monotonic(), self._others_cpu_seconds(turns)
            for turn in order:
                self._attempt(turn, self._slice, steps)
            load = (self._others_cpu_seconds(turns) - others) / (time.monotonic() - began)
            for turn in self._live(turns):
                turn.result["rounds"][-1]["load"] = round(load, 3)

    def _begin(self, turn: _Turn) -> None:
        measurement = turn.measurement
        turn.worker = turn.stack.enter_context(self._runner.worker(measurement))
        turn.worker.call("build", pickled=measurement.point.pickled)
        fixed = measurement.settings["warmup"]
        warm = turn.worker.call(
            "warm_up", steps=measurement.pace.warmup if fixed is None else fixed
        )
        turn.worker.find_children()
        turn.cpu_s, turn.graphs = warm["cpu_s"], warm["graphs"]
        turn.result = {"pid": turn.worker.pid, "warmup_ms": warm["warmup_ms"], "rounds": []}
        turn.result["periodic_ms"] = {}

    def _slice(self, turn: _Turn, steps: int) -> None:
        pace = turn.measurement.pace
        steps, at = steps or pace.steps, round(time.monotonic() - self._start, 4)
        more_s = 4 * (steps + pace.lead_in - 1) * pace.step_s  # the timeout is for one step
        timed = turn.worker.call(
            "time", poll=QUIET_POLL_S, extra=more_s, steps=steps, lead_in=pace.lead_in
        )
        turn.cpu_s = timed.pop("cpu_s")
        for name, samples in timed.pop("periodic_ms").items():
            turn.result["periodic_ms"].setdefault(name, []).extend(samples)
        turn.result["rounds"].append({"at_s": at, **timed})

    def _finish(self, turn: _Turn) -> None:
        measurement, timing = turn.measurement, self.timings[turn.measurement]
        periodic = turn.result["periodic_ms"]
        missed = turn.worker.call(
            "time_periodic", poll=QUIET_POLL_S, every=timing.every, seen=list(periodic)
        )
        timing.every, turn.result["periodic_ms"] = missed["every"], missed["periodic_ms"] | periodic
        report = turn.worker.call("report")
        turn.result["recompiled"] = report["graphs"] - turn.graphs
        measurement.take_report(report, is_first=not timing.sets)

    def _attempt(self, turn: _Turn, action: Callable[..., None], *arguments: Any) -> None:
        if turn.measurement not in self._members:
            return
        try:
            with ExitStack() as on_failure:
                on_failure.push(turn.stack)  # ends the worker, and explains an `oom`
                action(turn, *arguments)
                on_failure.pop_all()
            turn.worker.sleep()
        except Failure as failure:
            if failure.oom and not failure.oom["capped"] and not self._alone:
                raise Crowded from None
            self._members.remove(turn.measurement)
            turn.measurement.failure = failure
            self._on_failure(turn.measurement)

    def _live(self, turns: list[_Turn]) -> list[_Turn]:
        return [turn for turn in turns if turn.measurement in self._members]

    def _others_cpu_seconds(self, turns: list[_Turn]) -> float:
        ours = sum(turn.cpu_s for turn in turns)
        ours += sum(turn.worker.children_cpu_seconds() for turn in self._live(turns))
        return host.others_cpu_seconds() - ours

    def _observe_gpu(self, turns: list[_Turn]) -> None:
        gpus = {turn: self._capacity.gpu(turn.measurement) for turn in self._live(turns)}
        for turn, gpu in gpus.items():
            if gpu:
                turn.result["gpu"] = gpu.observe([t.worker.pid for t in gpus if gpus[t] is gpu])
