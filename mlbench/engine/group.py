"""Timing a group within its budget: how many sets it gets, and how long each one runs."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean, median

from msgspec.structs import replace

from mlbench.core.protocol import Failure
from mlbench.engine import budget
from mlbench.engine.measurement import Measurement
from mlbench.engine.sets import SetTimer, Turn
from mlbench.engine.starting import Starter
from mlbench.launch import host
from mlbench.results import comparison, stats, uneven
from mlbench.results.schema import Pairing, TimedSet, Timing
from mlbench.results.steps import quiet_rounds


class GroupOutOfMemory(Exception):
    """A point that fits alone ran out of memory beside the others."""


class Group:
    """`members[0]` is the baseline, if there is one. A member that fails drops out."""

    def __init__(
        self,
        members: Sequence[Measurement],
        loose: bool,
        starter: Starter,
        on_failure: Callable[[Measurement], None],
        on_progress: Callable[[str, float], None],
    ) -> None:
        pairing: Pairing = "none" if len(members) == 1 else "loose" if loose else "tight"
        self.timings = {
            m: Timing(
                pairing=pairing, every=dict(m.probed.probe.every), helpers=m.probed.probe.helpers
            )
            for m in members
        }
        self._members, self._together = list(members), pairing != "loose"
        self._measure = members[-1].point.measure
        self._starter = starter
        self._on_failure, self._on_progress = on_failure, on_progress
        self._timer = SetTimer(starter, self.timings, self._drop)
        self._random = random.Random()
        self._uneven: set[Measurement] = set()
        self.turns: list[Turn] = []  # of the sets that are done
        self.in_step = _in_step(members)
        self._sets_done = 0
        self._deadline = self._most_slice_s = self._set_s = 0.0
        self._fixed_rounds: int | None = None

    def measure(self, seconds: float, probing_s: float) -> None:
        """Time the group within a budget of `seconds`, of which its probes have had a part."""
        sets_s, allowance_s = budget.seconds_for_sets(seconds, probing_s)
        self._deadline = host.now() + sets_s
        self._most_slice_s = seconds / len(self._members) / budget.FEWEST_SLICES
        overhead_s = sum(m.probed.pace.overhead_s for m in self._members)
        stopped_by = "count"
        while self._members and self._sets_done < (self._measure["sets"] or budget.MOST_SETS):
            if self._measure["sets"] is None and self._narrow_enough():
                stopped_by = "interval"
                break
            kept = [m for m in self._members if self._starter.is_kept(m)]
            saved_s = sum(m.probed.pace.overhead_s for m in kept)
            sets = self._sets_to_come(allowance_s + saved_s, overhead_s)
            if not sets:
                stopped_by = "budget"
                break
            left_s = self._deadline - host.now()
            self._set_s = self._length_of_set(
                sets, left_s + saved_s - sets * overhead_s, overhead_s
            )
            floor_s = sets * (overhead_s + self._set_s) if self._set_s > left_s / sets else 0
            self._on_progress(f"set {self._sets_done + 1}", max(left_s, floor_s))
            began = host.now()
            in_rounds_s = self._time_set()
            untimed_s = host.now() - began - in_rounds_s
            allowance_s -= untimed_s
            overhead_s = sum(m.probed.pace.overhead_s for m in self._members) if kept else untimed_s
        for timing in self.timings.values():
            timing.stopped_by = stopped_by

    def _sets_to_come(self, allowance_s: float, overhead_s: float) -> int:
        """How many sets the rest of the budget is spread over."""
        if fixed := self._measure["sets"]:
            return fixed - self._sets_done
        left_s = self._deadline - host.now()
        earlier = len(self._joined(self._members[-1]).sets)
        fewest = (stats.FEWEST_SETS if self._together else stats.FEWEST_LOOSE_SETS) - earlier
        affordable = budget.affordable_sets(
            self._sets_done, left_s, allowance_s, overhead_s, self._round_s()
        )
        if self._uneven or not affordable:  # one set for the rest, if that would time enough
            affordable = int(left_s > 3 * overhead_s + 2 * self._round_s())
        affordable = min(affordable, int(left_s / (overhead_s + 2 * self._round_s())))
        return max(fewest, not self._sets_done, affordable)

    def _length_of_set(self, sets: int, timed_s: float, overhead_s: float) -> float:
        """The seconds of the next set's rounds, if `sets` sets are to share `timed_s`."""
        seconds = timed_s / sets
        if not self._sets_done:
            fewest_steps = min(sum(self._slice(m, stretch=1)) for m in self._members)
            seconds = budget.first_set_s(timed_s, sets, overhead_s, self._round_s() / fewest_steps)
        return max(seconds, overhead_s / 3)  # after a costly start, more rounds are nearly free

    def _time_set(self) -> float:
        """Time one set, and return the seconds spent in its rounds. Only a whole set is kept."""
        shifts = [self._members] if self._together else [[m] for m in self._members]
        self._fixed_rounds = None
        if steps := self._measure["steps"]:
            self._fixed_rounds = len(budget.spread(steps, budget.FIXED_ROUNDS))
        elif not self._together:
            self._fixed_rounds = max(budget.FEWEST_ROUNDS, round(self._set_s / self._round_s()))
        timed: dict[Measurement, TimedSet] = {}
        in_rounds_s = 0.0
        for shift in self._random.sample(shifts, len(shifts)):
            turns, seconds = self._timer.time(list(shift), self)
            timed |= {turn.measurement: turn.timed for turn in turns}
            self.turns += turns
            in_rounds_s += seconds
        if self._measure["warmup"] is None:
            self._learn_warmups(timed)
        for member, one in timed.items():
            self.timings[member].sets.append(one)
        self._sets_done += 1
        self._find_uneven({})
        return in_rounds_s

    def wants_round(self, turns: Sequence[Turn], done: int, elapsed_s: float) -> bool:
        for turn in turns:
            _learn_step(turn)
        if self._fixed_rounds is not None:
            return done < self._fixed_rounds
        if done < (1 if any(turn.measurement.probed.pace.helpers for turn in turns) else 2):
            return True
        if elapsed_s + elapsed_s / done / 2 < self._set_s:
            return True
        if self._lacks_quiet_rounds(turns) and elapsed_s < 2 * self._set_s:
            return host.now() < self._deadline
        # Its time is up, unless a step is uneven or still warming up: then this set goes on.
        if not self._uneven and not self._sets_done:
            self._find_uneven({turn.measurement: turn.timed for turn in turns})
        is_warming = not self._sets_done and any(uneven.is_warming(turn.timed) for turn in turns)
        left_s = self._deadline - host.now()
        reserved = 0 if self._sets_done else 1 - budget.UNEVEN_SET_SHARE
        may_go_on = (self._uneven or is_warming) and self._measure["sets"] is None
        return bool(may_go_on) and left_s > reserved * (elapsed_s + left_s) + elapsed_s / done

    def _lacks_quiet_rounds(self, turns: Sequence[Turn]) -> bool:
        """Without them a set would add nothing, and a neighbour's burst may soon be over."""
        timings = [replace(self.timings[turn.measurement], sets=[turn.timed]) for turn in turns]
        return sum(quiet_rounds(*timings)[0]) < budget.FEWEST_ROUNDS

    def catching_up(self, turns: Sequence[Turn]) -> list[int]:
        ahead = max((t.steps_run for t in turns if t.measurement in self.in_step), default=0)
        return [
            min(
                ahead - turn.steps_run,
                int(self._most_slice_s / turn.measurement.probed.pace.step_s),
            )
            if turn.measurement in self.in_step
            else 0
            for turn in turns
        ]

    def slices(self, turns: Sequence[Turn], round_index: int) -> list[tuple[int, int]]:
        # Slices vary in length, or work on every k-th step could always fall on a lead-in.
        stretch = self._random.uniform(0.85, 1.15)
        return [self._next_slice(turn.measurement, round_index, stretch) for turn in turns]

    def _next_slice(
        self, measurement: Measurement, round_index: int, stretch: float
    ) -> tuple[int, int]:
        steps, lead_in = self._slice(measurement, stretch)
        if fixed := self._measure["steps"]:
            steps = budget.spread(fixed, budget.FIXED_ROUNDS)[round_index]
        if measurement.probed.pace.helpers:
            needed_s = measurement.probed.pace.draining_s
            is_short = needed_s > max(1.5 * self._most_slice_s, measurement.probed.pace.slice_s)
            self.timings[measurement].draining_budget_s = (
                budget.FEWEST_SLICES * needed_s if is_short else None
            )
        if not round_index and self._pacer(measurement).probed.pace.helpers:
            lead_in *= 2  # a loader's queue has also filled during the build
        return steps, lead_in

    def _slice(self, member: Measurement, stretch: float) -> tuple[int, int]:
        pace = self._pacer(member).probed.pace
        if len(self._members) == 1 and pace.step_s < pace.slice_s:
            stretch *= budget.LONE_SLICES
        return pace.slice(self._most_slice_s, stretch)

    def _pacer(self, member: Measurement) -> Measurement:
        """Whose slice it takes: that of the baseline, unless a loader needs a longer one."""
        if member not in self.in_step:
            return member
        helped = [m for m in self.in_step if m.probed.pace.helpers]
        return max(
            [self.in_step[0], *helped], key=lambda m: m.probed.pace.slice(self._most_slice_s, 1)
        )

    def _round_s(self) -> float:
        return sum(sum(self._slice(m, stretch=1)) * m.probed.pace.step_s for m in self._members)

    def _find_uneven(self, running: dict[Measurement, TimedSet]) -> None:
        timings = {m: self.timings[m] for m in self._members}
        for member, one in running.items():
            timings[member] = replace(timings[member], sets=[*timings[member].sets, one])
        self._uneven |= {m for m, timing in timings.items() if uneven.needs_long_run(timing)}

    def _learn_warmups(self, timed: dict[Measurement, TimedSet]) -> None:
        """Shorten a warm-up that proved needless, and count a slow start's rounds as warm-up."""
        slow_rounds = 0
        for member, one in timed.items():
            pace, rounds_ms = member.probed.pace, [r.step_ms for r in one.rounds]
            slow = 0 if pace.helpers or self._fixed_rounds else uneven.slow_start(one)
            slow_rounds = max(slow_rounds, slow)
            if slow:
                pace.warmup = one.rounds[slow].first_step
            else:
                pace.learn_warmup([*one.warmup_ms, *rounds_ms])
        for one in timed.values():
            one.warmup_ms += [ms for r in one.rounds[:slow_rounds] for ms in [r.step_ms] * r.steps]
            del one.rounds[:slow_rounds]

    def _joined(self, member: Measurement) -> Timing:
        return member.with_earlier(self.timings[member])

    def _narrow_enough(self) -> bool:
        if self._sets_done < budget.FEWEST_SETS_TO_STOP:
            return False
        first = self._members[0]
        compared = [m for m in self._members if m.baseline is first]
        estimates = [
            comparison.ratio(self._joined(m), m.baseline_with_earlier(self.timings[first]))
            for m in compared
        ] or [comparison.mean_step(self._joined(m)) for m in self._members]
        return stats.narrow_enough(estimates, self._measure["interval"])

    def _drop(self, member: Measurement, failure: Failure) -> None:
        if failure.oom and not failure.oom.capped and self._together and len(self.timings) > 1:
            raise GroupOutOfMemory from None
        self._members.remove(member)
        member.failure = failure
        self._on_failure(member)


def _in_step(members: Sequence[Measurement]) -> list[Measurement]:
    """Those that run the same step numbers as the first, since a step may change as it runs."""
    first_s, within = members[0].probed.pace.step_s, budget.IN_STEP_WITHIN
    return [m for m in members if 1 / within <= m.probed.pace.step_s / first_s <= within]


def _learn_step(turn: Turn) -> None:
    """Size the slices by the step as the rounds now find it."""
    pace = turn.measurement.probed.pace
    times = [timed.step_ms for timed in turn.timed.rounds[-15:]]
    if pace.helpers and times:  # a loader's waits come in bursts
        pace.step_s = max(fmean(times) / 1000, 1e-7)
    elif len(times) >= 5 and not math.isclose(median(times) / 1000, pace.step_s, rel_tol=0.25):
        pace.step_s = max(median(times) / 1000, 1e-7)
