"""What the timed rounds leave unknown: the peak of their steps, and the end of an epoch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from mlbench.core.device_kinds import MIB
from mlbench.core.protocol import Epoch, Failure
from mlbench.engine import epochs
from mlbench.engine.measurement import Measurement
from mlbench.engine.probing import Prober
from mlbench.engine.sets import SetTimer, Turn
from mlbench.engine.starting import Starter
from mlbench.results import comparison
from mlbench.results.schema import Timing

_MOST_SHORT_EPOCHS = 11  # ten and the first, which covers a validation on every second or fifth
_EPOCHS_SHARE = 0.25  # of the budget, after which no further short epoch begins
# A heap that fragments moves the mark too. The shares are of the tensors' peak.
_LEAST_RISE, _SURE_RISE, _JITTERS = 0.1, 0.3, 5
_NO_END = "in a run with a shortened loader, no new epoch began."


class WholeRun:
    """For the members of a group that has been timed. `in_step` ran the same step numbers."""

    def __init__(
        self,
        starter: Starter,
        prober: Prober,
        timings: Mapping[Measurement, Timing],
        in_step: Collection[Measurement],
        on_failure: Callable[[Measurement], None],
    ) -> None:
        self._starter, self._prober, self._on_failure = starter, prober, on_failure
        self._timings, self._in_step = timings, in_step
        self._seconds = 0.0

    def complete(self, turns: Sequence[Turn]) -> None:
        """`turns` are those of all the group's sets."""
        for member in self._timings:
            member.later_peak_bytes = 0  # a baseline's covers the steps of this group alone
        self._find_peaks(turns)
        met = {turn.measurement for turn in turns if any(turn.epoch_starts)}
        unmet = [m for m, timing in self._timings.items() if timing.epoch_steps and m not in met]
        unmet = [member for member in unmet if member.point.seeks_epoch_end and not member.failure]
        are_tight = all(self._timings[member].pairing == "tight" for member in unmet)
        for shift in [unmet] if unmet and are_tight else [[member] for member in unmet]:
            self._find_peaks(self._end_epochs_early(shift))

    def _find_peaks(self, turns: Sequence[Turn]) -> None:
        """Watching tensors would slow a CPU's timed steps, so a run of its own repeats them."""
        needed: dict[Measurement, int] = {}
        for turn in turns:
            member = turn.measurement
            if member.point.device_kind.is_host:
                needed[member] = max(needed.get(member, 0), _steps_to_watch(turn))
            else:
                peaks = [high_water for _, high_water in turn.high_waters]
                member.later_peak_bytes = max([member.later_peak_bytes, *peaks])
        short_epochs = {turn.measurement: turn.short_epoch for turn in turns}
        probed = {m: 0 if short_epochs[m] else len(m.probed.probe.steps_ms) for m in needed}
        in_step = [member for member in needed if member in self._in_step]
        if any(needed[member] for member in in_step):
            needed |= dict.fromkeys(in_step, max(max(needed[m], probed[m]) for m in in_step))
        # Peaks that grow can be compared only over the same steps.
        is_wanted = any(m.point.seeks_late_peak or m.probed.probe.peak_varies for m in needed)
        for member, steps in needed.items():
            if steps > probed[member] and is_wanted and not member.failure:
                self._watch(member, steps, short_epochs[member])

    def _watch(self, member: Measurement, steps: int, short_epoch: Epoch | None) -> None:
        try:
            peak = self._prober.peak_over(member, steps, short_epoch)
            member.later_peak_bytes = max(member.later_peak_bytes, peak)
        except Failure as failure:
            member.failure = failure
            self._on_failure(member)

    def _end_epochs_early(self, members: Sequence[Measurement]) -> list[Turn]:
        """Time one more set, whose loaders are so short that each round holds an epoch's end."""
        short_epochs = {m: epochs.shortened(m.epoch, self._timings[m]) for m in members}
        self._seconds = _EPOCHS_SHARE * sum(member.budget_s for member in members)
        timer = SetTimer(self._starter, {m: Timing(pairing="none") for m in members}, self._failed)
        turns, _ = timer.time(members, self, short_epochs)
        for turn in turns:
            timing = self._timings[turn.measurement]
            usual = comparison.mean_step(timing)
            if samples := epochs.ends_ms(
                turn.timed, turn.epoch_starts, usual.value if usual else 0
            ):
                epochs.enter(timing, timing.sets[-1], samples)
            elif not timing.unseen:
                timing.unseen = _NO_END
            if samples:
                timing.unseen = None  # it may have failed in a later epoch
        return turns

    def _failed(self, member: Measurement, failure: Failure) -> None:
        if failure.oom and (failure.oom.capped or self._timings[member].pairing != "tight"):
            failure.reason += ", at the end of an epoch"
            member.failure = failure
            self._on_failure(member)
        else:
            self._timings[member].unseen = f"a run with a shortened loader failed: {failure}"

    def wants_round(self, turns: Sequence[Turn], done: int, elapsed_s: float) -> bool:
        if not done:
            return True
        goes_on = any(turn.epoch_starts[-1] for turn in turns)
        compiles = any(turn.measurement.probed.probe.compile_s for turn in turns)
        if compiles and done == 1:  # the first end compiles its validation, and is left out
            return goes_on
        return goes_on and done < _MOST_SHORT_EPOCHS and elapsed_s < self._seconds

    def slices(self, turns: Sequence[Turn], round_index: int) -> list[tuple[int, int]]:
        return [(epochs.SHORT_STEPS, 0)] * len(turns)

    def catching_up(self, turns: Sequence[Turn]) -> list[int]:
        return [0] * len(turns)


def _steps_to_watch(turn: Turn) -> int:
    """How many steps it had run when the memory of its process last rose, or 0."""
    if not turn.timed.rounds:
        return 0
    if turn.measurement.probed.probe.peak_varies:
        return turn.high_waters[-1][0]
    sizes, peak = [size for _, size in turn.high_waters], turn.measurement.probed.probe.peak_bytes
    jitter = fmean([abs(b - a) for a, b in pairwise(sizes)] or [0])
    least_rise = max(MIB, _LEAST_RISE * peak, min(_JITTERS * jitter, _SURE_RISE * peak))
    level = min(sizes[:3])
    if turn.warm_high_water and turn.timed.rounds[0].steps > 1:  # every slice may hold the peak
        level = min(level, turn.warm_high_water)
    last = 0
    for steps_run, size in turn.high_waters:
        if size > level + least_rise:
            last, level = steps_run, size
    return last
