"""The runs that watch a group by its lines. They follow its timing, so they cannot inflate that."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from mlbench.core.protocol import Failure, Lines, Watching
from mlbench.engine import epochs
from mlbench.engine.measurement import Measurement
from mlbench.engine.sets import SetTimer, Turn
from mlbench.engine.starting import Starter
from mlbench.results.causes import Watched
from mlbench.results.schema import TimeSpent, Timing
from mlbench.results.steps import counted_rounds, steps_run

# Of the budget that the group's timing used. Starting the workers comes on top.
_TIME_SHARE, _TENSORS_SHARE, _EPOCHS_SHARE = 0.4, 0.15, 0.1
_SLICE_S = 0.25
_FEWEST_ROUNDS = 4


@dataclass
class _Plan:
    steps: Mapping[str, int]  # in a slice, by the point's id
    seconds: float
    fewest: int = _FEWEST_ROUNDS
    most: float = math.inf
    is_in_step: bool = False

    def wants_round(self, turns: Sequence[Turn], done: int, elapsed_s: float) -> bool:
        return done < self.fewest or (done < self.most and elapsed_s < self.seconds)

    def slices(self, turns: Sequence[Turn], round_index: int) -> list[tuple[int, int]]:
        return [(self.steps[turn.measurement.point.id], 0) for turn in turns]

    def catching_up(self, turns: Sequence[Turn]) -> list[int]:
        ahead = max((turn.steps_run for turn in turns), default=0)
        return [ahead - turn.steps_run if self.is_in_step else 0 for turn in turns]


def watch_lines(
    starter: Starter,
    timings: Mapping[Measurement, Timing],
    in_step: Collection[Measurement],
    spent_s: float,
) -> None:
    """Give each member of a group that has been timed its `watched`."""
    members = [member for member in timings if not member.failure]
    if not members:
        return
    runs = _Runs(starter, {member: timings[member] for member in members})
    own = {m: max(1, round(_SLICE_S / m.probed.pace.step_s)) for m in members}
    shared = min((own[m] for m in members if m in in_step), default=1)
    steps = {m.point.id: shared if m in in_step else own[m] for m in members}
    is_in_step = all(member in in_step for member in members)

    timed = runs.run("time", _Plan(steps, _TIME_SHARE * spent_s, is_in_step=is_in_step))
    for member in timed:
        runs.watched[member].sampled = runs.quiet_lines(member, timed)
    if any(
        epochs.has_telling_end(timings[m]) and not any(t.epoch_starts) for m, t in timed.items()
    ):
        runs.sample_ends(_EPOCHS_SHARE * spent_s)

    # As far as the timed runs went, so that what grows reaches the same peak.
    longest = min(max(map(steps_run, timings[member].sets)) for member in members)
    each = max(1, min(*own.values(), longest // _FEWEST_ROUNDS))
    plan = _Plan(dict.fromkeys(steps, each), _TENSORS_SHARE * spent_s, is_in_step=True)
    plan.most = longest / each
    for member, turn in runs.run("tensors", plan).items():
        runs.watched[member].inspected = turn.lines


class _Runs:
    def __init__(self, starter: Starter, timings: Mapping[Measurement, Timing]) -> None:
        self._starter, self._timings = starter, timings
        self._are_together = all(timing.pairing != "loose" for timing in timings.values())
        self.watched = {member: Watched() for member in timings}
        for member, watched in self.watched.items():
            member.watched = watched

    def run(
        self, watching: Watching, plan: _Plan, ends_early: bool = False
    ) -> dict[Measurement, Turn]:
        """In copies of the members, so that a failure costs only the explanation."""
        members = {
            replace(m, watching=watching, time_spent=TimeSpent()): m
            for m, timing in self._timings.items()
            if not ends_early or (m.epoch and timing.epoch_steps)
        }
        short = {
            c: epochs.shortened(m.epoch, self._timings[m]) for c, m in members.items() if ends_early
        }

        def note(copy: Measurement, failure: Failure) -> None:
            if failure.status == "interrupted":
                raise failure
            copy.failure = failure
            self.watched[members[copy]].reasons[watching] = failure.reason or "out of memory"

        shifts = [list(members)] if self._are_together else [[copy] for copy in members]
        plan.seconds /= len(shifts)
        turns: list[Turn] = []
        for shift in shifts:
            timer = SetTimer(self._starter, {copy: Timing(pairing="none") for copy in shift}, note)
            turns += timer.time(shift, plan, short)[0]
            if turns:  # the rest run as many steps
                plan.fewest = len(turns[0].lines)
                plan.most = plan.fewest
        for turn in turns:
            for lines in turn.lines:
                self.watched[members[turn.measurement]].sources |= lines.sources
        return {members[turn.measurement]: turn for turn in turns}

    def quiet_lines(self, member: Measurement, turns: Mapping[Measurement, Turn]) -> list[Lines]:
        beside = turns if self._are_together else {member: turns[member]}
        timings = [
            Timing(pairing="none", sets=[turn.timed], helpers=self._timings[other].helpers)
            for other, turn in beside.items()
        ]
        return list(compress(turns[member].lines, counted_rounds(*timings)[0]))

    def sample_ends(self, seconds: float) -> None:
        steps = {member.point.id: epochs.SHORT_STEPS for member in self._timings}
        for member, turn in self.run("time", _Plan(steps, seconds, 2), ends_early=True).items():
            ends = [
                lines for lines, starts in zip(turn.lines, turn.epoch_starts, strict=True) if starts
            ]
            watched = self.watched[member]
            watched.ends = ends[1:] or ends  # the first also imports and compiles
            watched.epoch_steps = self._timings[member].epoch_steps
