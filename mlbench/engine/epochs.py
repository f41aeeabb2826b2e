"""The end of a script's epoch: validation, a checkpoint, and the restart of a loader's workers.

A run meets too few of them, or none. So they are taken out of the rounds, and weighed as a periodic
phase by the epoch's true length.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from mlbench.core.command import BATCHES
from mlbench.core.protocol import Epoch
from mlbench.results import comparison
from mlbench.results.schema import EPOCH_END, Round, TimedSet, Timing
from mlbench.results.steps import periodic_samples, timed_steps

_TELLING_END = 0.02  # of a step
SHORT_STEPS = 6  # in an epoch that is ended early
# A framework that knows the length, or reads ahead, ends a pass before the next one's first step.
_STEPS_OF_AN_END = 3
_SHORTEST_SET_APART = 20  # steps. The ends of shorter epochs are frequent enough to be ordinary


def steps_of(epoch: Epoch | None, timed: TimedSet) -> float | None:
    if epoch is None or not timed.holds.get(BATCHES):
        return None
    return epoch.batches * sum(one.steps for one in timed.rounds) / timed.holds[BATCHES]


def shortened(epoch: Epoch | None, timing: Timing) -> Epoch:
    assert epoch and timing.epoch_steps
    batches = math.ceil(SHORT_STEPS * epoch.batches / timing.epoch_steps - 0.5)
    return Epoch(max(1, batches), epoch.loader)


def set_ends_apart(timing: Timing, timed: TimedSet, starts: Sequence[Sequence[int]]) -> None:
    """`starts` has for each round the numbers of the steps that began an epoch."""
    if timing.epoch_steps is None or timing.epoch_steps <= _SHORTEST_SET_APART:
        return
    ends = _ends(timed, starts)
    if not ends:
        return
    times = [_times(one) for one in timed.rounds]
    rare = {place for end in ends for place in end}
    usual = [ms for i, own in enumerate(times) for j, ms in enumerate(own) if (i, j) not in rare]
    if not usual:
        return
    usual_ms = fmean(usual)
    enter(timing, timed, ends_ms(timed, starts, usual_ms))
    touched = {index for index, _ in rare}
    plain = [one for index, one in enumerate(timed.rounds) if index not in touched]
    for index in touched:
        own = [usual_ms if (index, j) in rare else ms for j, ms in enumerate(times[index])]
        _rewrite(timed.rounds[index], own, plain)


def ends_ms(timed: TimedSet, starts: Sequence[Sequence[int]], usual_ms: float) -> list[float]:
    """What each end added. The first is left out if it can be, as it also imports and compiles."""
    times = [_times(one) for one in timed.rounds]
    found = [max(0.0, sum(times[i][j] - usual_ms for i, j in end)) for end in _ends(timed, starts)]
    return found[1:] or found


def enter(timing: Timing, timed: TimedSet, samples_ms: list[float]) -> None:
    assert timing.epoch_steps is not None
    timing.every[EPOCH_END] = max(1, round(timing.epoch_steps))
    timed.periodic_ms[EPOCH_END] = samples_ms


def _ends(timed: TimedSet, starts: Sequence[Sequence[int]]) -> list[list[tuple[int, int]]]:
    """The steps of each end, by their round and their place in it."""
    places, ends = [], []
    for index, (one, own) in enumerate(zip(timed.rounds, starts, strict=True)):
        for place in range(len(_times(one))):
            places.append((index, place))
            if one.first_step - len(one.lead_in_ms) + place in own:
                ends.append(places[-_STEPS_OF_AN_END:])
    return ends


def _times(one: Round) -> list[float]:
    return [*one.lead_in_ms, *timed_steps(one)]


def _rewrite(one: Round, times: list[float], plain: Sequence[Round]) -> None:
    """Give the round these steps, and the phases that the plain rounds have in such a step."""
    like = plain or [one]
    whole_ms = sum(other.step_ms for other in like)
    one.lead_in_ms, one.steps_ms = times[: len(one.lead_in_ms)], times[len(one.lead_in_ms) :]
    one.step_ms = fmean(one.steps_ms)
    one.phases_ms = {
        name: one.step_ms * sum(other.phases_ms.get(name, 0) for other in like) / whole_ms
        for name in like[0].phases_ms
    }


def has_telling_end(timing: Timing) -> bool:
    samples, step = periodic_samples(timing).get(EPOCH_END), comparison.mean_step(timing)
    return bool(samples and step and fmean(samples) > _TELLING_END * step.value)
