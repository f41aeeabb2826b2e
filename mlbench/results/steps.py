"""The times in a `Timing`: by round, by phase and by step."""

from statistics import fmean
from typing import TypeVar

from mlbench.results.schema import Round, TimedSet, Timing

T = TypeVar("T")


def step_times(timing: Timing) -> list[list[float]]:
    """Each round's milliseconds per step, with its share of the declared periodic work."""
    times = []
    for one in timing.sets:
        periodic = sum(_periodic_shares(timing, one).values())
        times.append([timed.step_ms + periodic for timed in one.rounds])
    return times


def phase_times(timing: Timing) -> dict[str, list[list[float]]]:
    """Each phase's milliseconds per step, by set and round."""
    sets = []
    for one in timing.sets:
        periodic = _periodic_shares(timing, one)
        sets.append([timed.phases_ms | periodic for timed in one.rounds])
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


def by_step_number(one: TimedSet) -> dict[int, float]:
    """The milliseconds of each step in a process's rounds, the lead-ins' too. The first is 0."""
    times: dict[int, float] = {}
    for timed in one.rounds:
        if timed_steps(timed):
            first = timed.first_step - len(timed.lead_in_ms)
            times |= dict(enumerate([*timed.lead_in_ms, *timed_steps(timed)], first))
    return times


def flat(sets: list[list[T]]) -> list[T]:
    """The values of all the rounds, whatever their set."""
    return [value for rounds in sets for value in rounds]


def _periodic_shares(timing: Timing, own: TimedSet) -> dict[str, float]:
    """Each periodic phase's milliseconds per step. A set that never ran it takes the others'."""
    shares = {}
    for name, every in timing.every.items():
        samples = own.periodic_ms.get(name)
        samples = samples or flat([one.periodic_ms.get(name, []) for one in timing.sets])
        if samples:
            shares[name] = fmean(samples) / every
    return shares
