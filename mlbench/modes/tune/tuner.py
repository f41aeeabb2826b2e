"""Spending a search's time: on trials, on rematches, and on measuring the winner again."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from mlbench.core.command import fill
from mlbench.core.config import has_own_setup, select
from mlbench.core.errors import UserError
from mlbench.core.protocol import Failure
from mlbench.engine.predicting import predict
from mlbench.launch import host
from mlbench.launch.launcher import Launcher
from mlbench.modes.tune.search import ALL_VARIANTS_UP_TO, Search, Setting, Variant, most_trials
from mlbench.modes.tune.space import Candidates, Space
from mlbench.modes.tune.speedup import speedup_over
from mlbench.modes.tune.state import REFUSED, Tuning
from mlbench.modes.tune.trials import Clock, Effort, Trials
from mlbench.results import comparison

# Shares of tune.seconds.
_TRIALS_SHARE = 0.4  # what the expected trials are given. Starting their workers takes more
_FINAL_SHARE, _MOST_FINAL_SHARE = 0.25, 0.6  # what is kept back for the winner
_SLOW_STEP_SHARE = 0.01  # a trial with a longer step waits until a winner has been confirmed
_PREDICTION_SHARE = 0.05
# The fewest steps and builds of a trial with one set, and of the final with two.
_TRIAL_STEPS, _TRIAL_BUILDS = 7, 2
_FINAL_STEPS, _FINAL_BUILDS = 12, 4
_REMATCH_LENGTH = 2  # in trials
_FINAL_MARGIN = 0.6  # of the time that is left, since the engine may overrun a budget


class Tuner:
    def __init__(
        self, space: Space, candidates: Candidates, trials: Trials, launcher: Launcher, clock: Clock
    ) -> None:
        self._space, self._candidates, self._trials = space, candidates, trials
        self._launcher, self._clock = launcher, clock
        self._shape = [len(axis) for axis in space.others]
        values = [override.value for override in space.sizes] or [1]
        self._sizes = [value + max(0, 1 - values[0]) for value in values]  # the search takes logs
        variants = min(math.prod(self._shape), ALL_VARIANTS_UP_TO)
        self._trial_s = _TRIALS_SHARE * clock.seconds / min(space.count, most_trials(variants))
        self._predicted: dict[Variant, float] = {}
        self._can_predict = True
        self._after_each_wave: Callable[[], None] = lambda: None

    def run(self, after_each_wave: Callable[[], None]) -> None:
        self._after_each_wave = after_each_wave
        self._trials.run_baseline(Effort(self._trial_s / 2, self._clock.end))
        if self._trials.baseline_record is None:
            return
        self._explore(self._before_final, _SLOW_STEP_SHARE * self._clock.seconds)
        self._confirm()
        while self._explore(lambda: self._clock.end, math.inf):
            self._confirm()

    def search(self, is_affordable: Callable[[Setting], bool] = lambda setting: True) -> Search:
        trials = self._trials
        return Search(
            self._sizes, self._shape, trials.all(), trials.is_batch, self._predicted, is_affordable
        )

    def ranking(self) -> list[Setting]:
        """Those that were measured again come first. Only a clear result changes their order."""
        ranking, measured = self.search().ranking(), self._trials.measured()
        finalists = [setting for setting in ranking if self._trials.is_final(setting)][:2]
        if len(finalists) < min(2, len(ranking)):
            return ranking
        if len(finalists) == 2:
            first, second = (measured[setting] for setting in finalists)
            lead = speedup_over(first, second, self._trials.batch_key)
            if lead and lead.high is not None and lead.high < 1:
                finalists.reverse()
        return [*finalists, *(setting for setting in ranking if setting not in finalists)]

    def is_confirmed(self) -> bool:
        ranking = self.ranking()
        return bool(ranking) and all(map(self._trials.is_final, ranking[:2]))

    def _is_overtaken(self) -> bool:
        return not self._trials.is_final(self.search().ranking()[0])

    def _explore(self, deadline: Callable[[], float], longest_step_s: float) -> bool:
        """Run trials until the search is over or the time is up. Returns whether any finished."""
        has_run = False
        while host.now() < (stop := deadline()):
            search = self.search(partial(self._is_affordable, stop, longest_step_s))
            if self._predict_limits(search, stop):
                continue
            wave, seconds = search.next_settings(), self._trial_s
            if self.is_confirmed():
                wave = search.toward_largest(self.ranking()[0].variant) or wave
            # A rematch replaces records, so a confirmed winner has one only if a final can follow.
            may_rematch = not self.is_confirmed() or (
                stop < self._clock.end and self._is_overtaken()
            )
            if not wave and may_rematch:
                wave, seconds = search.rematch(), _REMATCH_LENGTH * self._trial_s
                if self._cost_s(wave, seconds) > stop - host.now():
                    wave = []
            while len(wave) > 1 and self._cost_s(wave, seconds) > stop - host.now():
                wave.pop()
            if not wave:
                break
            is_costly = max(self._least_s(setting) for setting in wave) > seconds
            self._trials.run(wave, Effort(seconds, stop, sets=1 if is_costly else None))
            self._after_each_wave()
            if self._trials.all() == search.trials:
                break
            has_run = True
        return has_run

    def _confirm(self) -> None:
        """Time the best two afresh, and the next if one of them then fails or drifts."""
        while finalists := self.search().ranking()[:2]:
            if self.is_confirmed() and not self._is_overtaken():
                return
            left_s = self._clock.end - host.now()
            if left_s < self._final_s(finalists) / 2:
                return
            titles = " and ".join(map(self._candidates.title, finalists))
            self._clock.say(f"Measuring again: {titles}")
            seconds = _FINAL_MARGIN * left_s / len(finalists)
            self._trials.run(finalists, Effort(seconds, self._clock.end, is_final=True))
            self._after_each_wave()
            if self.search().ranking()[:2] == finalists:
                return

    def _before_final(self) -> float:
        needed = self._final_s(self.search().ranking()[:2]) / self._clock.seconds
        share = min(max(_FINAL_SHARE, needed), _MOST_FINAL_SHARE)
        return self._clock.end - share * self._clock.seconds

    def _final_s(self, finalists: Sequence[Setting]) -> float:
        paces = [self._pace(setting) for setting in (*finalists, None)]
        return sum(_FINAL_STEPS * step_s + _FINAL_BUILDS * build_s for step_s, build_s in paces)

    def _is_affordable(self, stop: float, longest_step_s: float, setting: Setting) -> bool:
        is_slow = self._pace(setting)[0] > max(longest_step_s, 4 * self._pace(None)[0])
        return not is_slow and self._cost_s([setting], 0) <= stop - host.now()

    def _cost_s(self, wave: Sequence[Setting], seconds: float) -> float:
        return self._least_s(None) + sum(max(seconds, self._least_s(one)) for one in wave)

    def _least_s(self, setting: Setting | None) -> float:
        step_s, build_s = self._pace(setting)
        return _TRIAL_STEPS * step_s + _TRIAL_BUILDS * build_s

    def _pace(self, setting: Setting | None) -> tuple[float, float]:
        """The seconds that a step and a build are expected to take. None is the anchor."""
        record, growth = self._trials.anchor_record, 1.0
        if setting and (measured := self._trials.measured()):
            size = self._sizes[setting.position]
            nearest = min(
                measured,
                key=lambda one: (abs(math.log(self._sizes[one.position] / size)), one != setting),
            )
            record, growth = measured[nearest], size / self._sizes[nearest.position]
        step = record and comparison.mean_step(record.timing)
        return (growth * step.value / 1000, record.startup.build_s) if record and step else (0, 0)

    def _predict_limits(self, search: Search, stop: float) -> bool:
        """For each variant with one trial, where the line from it to a prediction meets the cap."""
        before, last = len(self._predicted), len(self._sizes) - 1
        for setting, trial in search.trials.items():
            is_alone = sum(other.variant == setting.variant for other in search.trials) == 1
            is_wanted = is_alone and trial.fits and setting.position == 0 < last - 3
            if is_wanted and self._can_predict and setting.variant not in self._predicted:
                largest = self._predicted_bytes(Setting(setting.variant, last), stop)
                record = self._trials.measured()[setting]
                if largest and (growth := largest - record.memory.startup_peak_bytes) > 0:
                    share = (1 - trial.memory) * self._trials.cap_bytes / growth
                    span = self._sizes[last] - self._sizes[0]
                    self._predicted[setting.variant] = self._sizes[0] + min(1, share) * span
                else:
                    self._can_predict = False
        return len(self._predicted) > before

    def _predicted_bytes(self, setting: Setting, stop: float) -> int | None:
        self._clock.update(f"predicting {self._candidates.title(setting)}", None)
        stop = min(stop, host.now() + _PREDICTION_SHARE * self._clock.seconds)
        with suppress(Failure, UserError):
            point = self._candidates.point(setting)
            with self._clock.stopping_at(stop):
                prediction = predict(point, self._launcher)
                return max(prediction.peak_bytes, prediction.startup_peak_bytes)
        return None


def conclude(tuning: Tuning, tuner: Tuner, trials: Trials, candidates: Candidates) -> None:
    search, ranking = tuner.search(), tuner.ranking()
    tuning.overtaken_by = tuning.drift = tuning.oom_below_largest = None
    tuning.largest = tuning.above_largest = tuning.fits_so_far = None
    ids = {setting: record.id for setting, record in trials.records.items()}
    tuning.tried = [ids[setting] for setting in search.trials if setting in ids]
    tuning.is_batch = trials.is_batch
    tuning.ranking = [ids[setting] for setting in ranking]
    tuning.drifting = {
        ids[setting]: trials.drift(setting)
        for setting, trial in search.trials.items()
        if trial.outcome == "drifts"
    }
    left = search.next_settings()
    if ranking:
        left = [one for one in left if one not in search.toward_largest(ranking[0].variant)]
    tuning.unfinished = ["search"] if left else []
    if not ranking:
        return
    winner, leader = ranking[0], search.ranking()[0]
    tuning.is_confirmed = tuner.is_confirmed()
    if tuning.is_confirmed and not trials.is_final(leader):
        tuning.overtaken_by = ids[leader]
    if tuning.overtaken_by or not tuning.is_confirmed:
        tuning.unfinished.append("final")
    if tuning.is_confirmed or tuning.max_drift is not None:
        tuning.drift = trials.drift(winner)
    tuning.overrides = candidates.typed(winner)
    config = candidates.point(winner).config
    if has_own_setup(config):
        tuning.command = fill(select(config, "workload.command") or [], config["sweep"])
    if trials.is_batch:
        _conclude_largest(tuning, search, winner, ids)


def _conclude_largest(
    tuning: Tuning, search: Search, winner: Setting, ids: dict[Setting, str]
) -> None:
    limit = search.limit(winner.variant)
    assert limit is not None, "the winner fits"
    fits, above = (Setting(winner.variant, at) for at in (limit.fits, limit.fails))
    smaller = [one for one in search.trials if one.variant == fits.variant and one < fits]
    if ooms := [one for one in smaller if search.trials[one].outcome == "oom"]:
        tuning.oom_below_largest = ids[min(ooms)]
    if limit.is_exact:
        tuning.largest = ids[fits]
        tuning.above_largest = ids.get(above, REFUSED) if above in search.trials else None
    else:
        tuning.fits_so_far = ids[fits]
        tuning.unfinished.append("largest")
