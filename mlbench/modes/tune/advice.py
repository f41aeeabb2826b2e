"""Which changes to a script are worth a trial, and which to keep. It measures nothing.

The search goes in rounds. Each tries single changes on top of those that won before, since one
waste can hide another. Compilation has the last to itself, as it is by far the slowest to try.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from mlbench.core import changes
from mlbench.core.changes import COMPILE, OPTIMIZER, PERSISTENT, PRECISION, WORKERS
from mlbench.results.stats import Estimate

Change = dict[str, Any]  # values by key. Two changes whose first key is the same exclude each other

ROUNDS = 3
DEFAULT_DRIFT = 0.02  # bf16 usually moves the first losses by a tenth of that
_LEAST_SHARE = 0.04  # of the step, for a phase to be worth shortening
_LEAST_GAIN = 0.02
_USUAL_WORKERS, _MOST_WORKERS = 8, 32  # a loader that waits for a disk gains from more than cores


class Sight(NamedTuple):
    """What was seen of the script, with the changes so far."""

    ran_with: Mapping[str, Any]
    shares: Mapping[str, float]  # of the step, by phase
    device: str
    cores: int
    has_hardware: Collection[str]  # for these precisions


class Try(Struct, kw_only=True):
    """One change, measured on top of those that had won before its round."""

    change: Change
    round: int
    point: str
    ratio: tuple[float, float | None, float | None] | None = None  # None if it did not run
    phase_gain: float = 0  # the least share of the step that the phase which it aims at has lost
    memory_ratio: float | None = None
    drift: float | None = None
    objection: str | None = None  # why it cannot be kept, whatever its speed

    @property
    def estimate(self) -> Estimate:
        return Estimate(*self.ratio) if self.ratio else Estimate(math.inf, None, None)

    @property
    def helps(self) -> bool:
        value, _, high = self.estimate
        is_faster = high is not None and high < 1 and value < 1 - _LEAST_GAIN
        # A short phase can be timed more closely than the whole step.
        return not self.objection and (is_faster or (value < 1 and self.phase_gain > _LEAST_GAIN))

    @property
    def may_help(self) -> bool:
        """It was not shown to, but the noise or another waste may have hidden that."""
        value, low, _ = self.estimate
        return not (self.objection or self.helps) and value < 1.02 and (low or 0) < 1 - _LEAST_GAIN


def next_changes(
    sight: Sight, earlier: list[Try], pinned: Collection[str], number: int
) -> list[Change]:
    """For round `number`, from 0. `pinned` are the keys that the user has set."""
    last = {str(one.change): one for one in earlier}
    fused, has_new_base = last.get(str({OPTIMIZER: "fused"})), bool(winners(earlier))
    if number < ROUNDS - 1:
        wanted = list(_worth_trying(sight, can_fuse=not fused or bool(fused.ratio)))
    else:
        computing = sight.shares.get("forward", 0) + sight.shares.get("backward", 0)
        is_worth_it = sight.ran_with.get(COMPILE) is False and computing > 5 * _LEAST_SHARE
        wanted = [{COMPILE: True}] if is_worth_it else []
    found = []
    for change in wanted:
        tried = last.get(str(change))
        is_open = tried is None or (tried.may_help and (has_new_base or tried.estimate.value < 1))
        if is_open and change not in found and not change.keys() & set(pinned):
            found.append(change)
    return found


def winners(tries: list[Try]) -> list[Try]:
    """The best for each key in each round, in the order of their rounds and then of their gains."""
    best: dict[tuple[int, str], Try] = {}
    for one in sorted(tries, key=lambda one: (one.round, one.estimate.value)):
        if one.helps:
            best.setdefault((one.round, next(iter(one.change))), one)
    return list(best.values())


def combined(tries: list[Try]) -> Change:
    return {key: value for one in tries for key, value in one.change.items()}


def _worth_trying(sight: Sight, can_fuse: bool) -> Iterator[Change]:
    ran, is_cuda = sight.ran_with, sight.device == "cuda"
    if ran.get(changes.ANOMALY):
        yield {changes.ANOMALY: False}
    yield from _for_the_loader(sight)
    if (
        ran.get(OPTIMIZER) not in (None, "fused")
        and sight.shares.get("optimizer", 0) > _LEAST_SHARE
    ):
        if can_fuse:
            yield {OPTIMIZER: "fused"}
        elif ran[OPTIMIZER] != "foreach":
            yield {OPTIMIZER: "foreach"}
    if ran.get(PRECISION) in ("fp32", "tf32"):
        if "bf16" in sight.has_hardware:
            yield {PRECISION: "bf16"}
        elif is_cuda:
            yield {PRECISION: "fp16"}
        if ran[PRECISION] == "fp32" and "tf32" in sight.has_hardware:
            yield {PRECISION: "tf32"}
    for key in (changes.CHANNELS_LAST, changes.CUDNN_BENCHMARK):
        if ran.get(key) is False:
            yield {key: True}


def _for_the_loader(sight: Sight) -> Iterator[Change]:
    ran, waiting = sight.ran_with, sight.shares.get("data", 0)
    if (workers := ran.get(WORKERS)) is None:
        return
    if waiting > _LEAST_SHARE:
        # A batch takes the wait to make, or with workers as many steps as there are of those.
        needed = 1 + math.ceil((workers or waiting) / max(1 - waiting, 0.01))
        for most in (
            min(max(sight.cores, _USUAL_WORKERS), _MOST_WORKERS),
            min(sight.cores, _MOST_WORKERS),
        ):
            if min(needed, most) > workers:
                yield {WORKERS: min(needed, most), PERSISTENT: True}
    if workers and not ran[PERSISTENT] and sight.shares.get("epoch_end", 0) > _LEAST_GAIN:
        yield {PERSISTENT: True}
    if sight.device == "cuda" and not ran[changes.PINNED] and workers:
        yield {changes.PINNED: True}
