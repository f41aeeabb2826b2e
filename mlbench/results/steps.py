"""The times in a `Timing`: by round, by phase and by step."""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import TypeVar

from mlbench.results.schema import Round, TimedSet, Timing

T = TypeVar("T")

_WAITED = 0.1  # the share of a slice that a thread was ready and had no core
_OTHERS_CORES = 0.1  # the kernel counts their time in ticks, so less may be none
_FEWEST_QUIET = 4  # rounds


def quiet_rounds(*timings: Timing) -> list[list[bool]]:
    """For each round of each set, whether no neighbour took a core from any of these sides."""
    sides = [
        [[_is_quiet(r, timing) for r in one.rounds] for one in timing.sets] for timing in timings
    ]
    return [list(map(all, zip(*one, strict=True))) for one in zip(*sides, strict=True)]


def _is_quiet(timed: Round, timing: Timing) -> bool:
    """A wait is the step's own if nobody else ran. Those of its helpers are not known."""
    may_have_waited = timing.helpers or timed.waited is None or timed.waited > _WAITED
    return not (may_have_waited and timed.load > _OTHERS_CORES)


def counted_rounds(*timings: Timing) -> list[list[bool]]:
    """The quiet rounds, or on a machine that was always busy, all."""
    quiet = quiet_rounds(*timings)
    return quiet if sum(flat(quiet)) >= _FEWEST_QUIET else [[True] * len(one) for one in quiet]


def only(flags: Sequence[Sequence[bool]], sets: Sequence[Sequence[T]]) -> list[list[T]]:
    """The values of the flagged rounds, in the sets that have any."""
    return [[*compress(one, own)] for one, own in zip(sets, flags, strict=True) if any(own)]


def rounds_of(timing: Timing) -> list[list[Round]]:
    return [one.rounds for one in timing.sets]


def step_times(timing: Timing) -> list[list[float]]:
    """Each round's milliseconds per step, with its share of the declared periodic work."""
    periodic = sum(_periodic_shares(timing).values())
    return [[timed.step_ms + periodic for timed in one.rounds] for one in timing.sets]


def phase_times(timing: Timing) -> dict[str, list[list[float]]]:
    """Each phase's milliseconds per step, by set and round."""
    periodic = _periodic_shares(timing)
    sets = [[timed.phases_ms | periodic for timed in one.rounds] for one in timing.sets]
    names = dict.fromkeys(name for phases in flat(sets) for name in phases)
    return {name: [[phases.get(name, 0.0) for phases in one] for one in sets] for name in names}


def phase_pass_stretch(timing: Timing) -> float:
    """How many times longer the step was while its phases were timed: 1 if in the same pass."""
    rounds = flat([one.rounds for one in timing.sets])
    extra_ms = [(timed.phase_pass_ms or timed.step_ms) - timed.step_ms for timed in rounds]
    if not any(extra_ms):
        return 1
    weights = [timed.steps for timed in rounds]
    return 1 + fmean(extra_ms, weights) / fmean(flat(step_times(timing)), weights)


def timed_steps(timed: Round) -> list[float]:
    """Each timed step's milliseconds, if the round kept them."""
    return timed.steps_ms or timed.calls_ms or []


def steps_run(one: TimedSet) -> int:
    """How many steps the process had run by the end of its rounds."""
    return max(timed.first_step + timed.steps for timed in one.rounds)


def by_step_number(rounds: Sequence[Round]) -> dict[int, float]:
    """The milliseconds of each step in a process's rounds, the lead-ins' too. The first is 0."""
    times: dict[int, float] = {}
    for timed in rounds:
        if timed_steps(timed):
            first = timed.first_step - len(timed.lead_in_ms)
            times |= dict(enumerate([*timed.lead_in_ms, *timed_steps(timed)], first))
    return times


def flat(sets: list[list[T]]) -> list[T]:
    """The values of all the rounds, whatever their set."""
    return [value for rounds in sets for value in rounds]


def periodic_samples(timing: Timing) -> dict[str, list[float]]:
    """For each periodic phase that ran, what a step's share of it was on each occasion."""
    shares = {
        name: [ms / every for one in timing.sets for ms in one.periodic_ms.get(name, [])]
        for name, every in timing.every.items()
    }
    return {name: samples for name, samples in shares.items() if samples}


def _periodic_shares(timing: Timing) -> dict[str, float]:
    return {name: fmean(samples) for name, samples in periodic_samples(timing).items()}
