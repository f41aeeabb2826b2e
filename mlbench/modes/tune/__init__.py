"""Which setting is fastest within limits? Search, race, and measure the best two again."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mlbench.core.command import filled_command
from mlbench.core.config import has_own_setup
from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.engine import capacity
from mlbench.launch import host
from mlbench.modes.tune.answer import to_paste, tune_answer
from mlbench.modes.tune.search import ALL_VARIANTS_UP_TO, Search, Setting, most_trials
from mlbench.modes.tune.space import Candidates, Space
from mlbench.modes.tune.speedups import Finder, speedups_in
from mlbench.modes.tune.speedups_answer import speedups_table
from mlbench.modes.tune.state import REFUSED, Tuning, speedup_over, tuning_in
from mlbench.modes.tune.trials import Clock, Effort, Trials
from mlbench.plan.request import Request
from mlbench.report.table import Table, table
from mlbench.results import comparison
from mlbench.results.rows import Result
from mlbench.results.schema import ANSWERS, MeasuredRecord
from mlbench.run.session import Mode, Session

_HELP = """\
Search for the highest throughput, or for a latency workload the shortest step, within limits.

usage: python -m mlbench tune [key=value ...] [--config-dir DIR] [-- train.py arguments]

With a script and no list of values, it tries the speed-ups that suit it, and prints their edits.
Otherwise the keys are a sweep's, and their lists and ranges are the space to search.
The baseline is the first value of every key, unless +baseline.<column>=value says otherwise.

  measure.memory_gib=20  the memory cap; by default most of what is free
  tune.max_drift=0.02    the most that the output may differ from the baseline's at the same batch
  tune.drift=COLUMN      the column that this limits; by default drift_rel, or the workload's first
  tune.seconds=300       the time for the whole search; `resume DIR` goes on from there
  tune.batch=KEY         the key that is the batch size, if its name does not say so

Examples:
  python -m mlbench tune -- train.py
  python -m mlbench tune workload=lm_train 'sweep.batch_size=range(1,513)' precision=fp32,bf16
  python -m mlbench tune 'batch=range(1,257)' -- train.py --batch-size {batch}"""
# Shares of tune.seconds.
_TRIALS_SHARE = 0.4  # what the expected trials are given. Starting their workers takes more
_FINAL_SHARE = 0.3  # what the search leaves for the best two
_FINAL_MARGIN = 0.6  # of the time that is left, since the engine may overrun a budget
_RACE_LENGTH = 2  # in trials
_TRIAL_STEPS, _TRIAL_BUILDS = 7, 2  # the fewest of a trial with one set


class Tune(Mode):
    name, help, needs_words = "tune", _HELP, True
    grid: Space

    def make_grid(self, request: Request) -> Space:
        return Space(request)

    def run(self, session: Session) -> None:
        space, folder = self.grid, session.folder
        clock = Clock(space.tune["seconds"], session.progress)
        # It stays open, since each trial is planned only once the search has chosen it.
        with session.planner() as planner:
            if not space.has_keys:
                Finder(space, session, planner, clock).run()
                return
            candidates = Candidates(space, planner)
            baseline, earlier = candidates.baseline, tuning_in(folder.earlier)
            tuning = Tuning(
                settings=space.count,
                seconds=space.tune["seconds"],
                max_drift=space.tune["max_drift"],
                attempts=earlier.attempts if earlier else {},
                baseline=baseline.id,
                size_key=space.size_key,
            )
            tuning.enter_in(folder.manifest)
            recorder = session.accept(candidates.refuse_mistakes(), clock)
            session.launcher.while_waiting = clock.refresh
            cap_bytes = _expected_cap(baseline, session.machines.of(baseline.config))
            trials = Trials(space, candidates, session, recorder, clock, tuning, cap_bytes)
            clock.on_record = trials.take
            if trials.records:
                clock.say(f"{len(trials.records)} settings have already been tried.")
            tuner = Tuner(space, candidates, trials, clock, tuning)
            try:
                with session.on_devices(session.points, recorder):
                    tuner.run()
            finally:
                tuner.save_answer()

    def conclude(self, session: Session, results: list[Result]) -> tuple[list[Result], bool]:
        if state := speedups_in(session.folder.manifest):
            tried = {
                state.unchanged,
                *(one.point for one in [*state.tries, *state.finalists]),
            }
            own = [result for result in results if result.record.id in tried]
            return own, state.is_finished
        tuning = tuning_in(session.folder.manifest)
        if tuning is None:
            return [], False
        own = [r for r in results if r.record.id in (*tuning.tried, tuning.baseline)]
        is_answer = bool(tuning.best) or all(result.record.status in ANSWERS for result in own)
        return own, is_answer and not tuning.unfinished

    @staticmethod
    def table(results: Sequence[Result]) -> Table:
        if state := speedups_in(results[0].manifest):
            return speedups_table(results, state)
        if (tuning := tuning_in(results[0].manifest)) is None:
            return table(results)
        answer = tune_answer(results, tuning)
        return replace(table(results), answer=answer, to_paste=to_paste(results, tuning))


def _expected_cap(point: Point, machine: Machine) -> float:
    device = point.config["device"]
    card = machine.card(device["type"], device["index"])
    own = card.memory_bytes if card and point.device_kind.own_memory else None
    available = own or host.default_cap()
    return min(available, capacity.asked_cap(point) or available)


class Tuner:
    def __init__(
        self, space: Space, candidates: Candidates, trials: Trials, clock: Clock, tuning: Tuning
    ) -> None:
        self._candidates, self._trials = candidates, trials
        self._clock, self._tuning = clock, tuning
        self._shape = [len(axis) for axis in space.others]
        values = [override.value for override in space.sizes] or [1]
        self._sizes = [value + max(0, 1 - values[0]) for value in values]  # the search takes logs
        variants = min(math.prod(self._shape), ALL_VARIANTS_UP_TO)
        self._trial_s = _TRIALS_SHARE * clock.seconds / min(space.count, most_trials(variants))

    def run(self) -> None:
        clock = self._clock
        # Each set of a command imports torch anew.
        sets = 1 if has_own_setup(self._candidates.baseline.config) else None
        self._trials.run_baseline(Effort(self._trial_s / 2, clock.end, sets))
        if self._trials.baseline_record is None:
            return
        is_over = self._explore(clock.end - _FINAL_SHARE * clock.seconds)
        self._confirm()
        # The last timing may have changed the winner, whose largest batch is then still to find.
        while is_over and self._next_wave():
            is_over = self._explore(clock.end)
            self._confirm()

    def _explore(self, stop: float) -> bool:
        """Run trials until the search is over, which is returned, or the time is up."""
        while wave := self._next_wave():
            if host.now() >= stop:
                return False
            before = self._trials.all()
            sets = 1 if self._is_costly() else None
            # There is nothing to measure again until two settings have been compared.
            end = stop if len(before) > 1 else self._clock.end
            if wave[0] in before:  # only a race repeats settings
                self._measure(wave, Effort(_RACE_LENGTH * self._trial_s, end, sets))
            else:  # a wave that is cut short is lost whole, so costly trials go one at a time
                self._measure(wave[:1] if sets else wave, Effort(self._trial_s, end, sets))
            if self._trials.all() == before:
                return False
        return True

    def _confirm(self) -> None:
        """Time the best two afresh, and the next if one of them then fails or drifts."""
        timed: list[Setting] = []
        while not self._is_confirmed() and (left_s := self._clock.end - host.now()) > 0:
            finalists = self._search().ranking()[:2]
            if not finalists or finalists == timed:
                return
            titles = " and ".join(map(self._candidates.title, finalists))
            self._clock.say(f"Measuring again: {titles}")
            seconds = _FINAL_MARGIN * left_s / len(finalists)
            self._measure(finalists, Effort(seconds, self._clock.end, is_final=True))
            timed = finalists

    def _measure(self, wave: Sequence[Setting], effort: Effort) -> None:
        self._trials.run(wave, effort)
        self.save_answer()

    def _search(self) -> Search:
        return Search(self._sizes, self._shape, self._trials.all(), self._trials.is_batch)

    def _next_wave(self) -> list[Setting]:
        search = self._search()
        if self._is_confirmed():  # a race would replace the records of the last timing
            return search.toward_largest(self._ranking()[0].variant) or search.next_settings()
        return search.next_settings() or search.race()

    def _is_confirmed(self) -> bool:
        finalists = self._search().ranking()[:2]
        return bool(finalists) and all(map(self._trials.is_final, finalists))

    def _ranking(self) -> list[Setting]:
        """The search's, unless the runner-up proved clearly faster when both were timed again."""
        ranking, measured = self._search().ranking(), self._trials.measured()
        if len(ranking) > 1 and self._is_confirmed():
            first, second, *rest = ranking
            lead = speedup_over(measured[first], measured[second], self._trials.batch_key)
            if lead and lead.high is not None and lead.high < 1:
                return [second, first, *rest]
        return ranking

    def _is_costly(self) -> bool:
        """Whether even one set of some trial so far took more than a trial's time."""
        return any(
            _TRIAL_STEPS * step.value / 1000 + _TRIAL_BUILDS * _start_s(record) > self._trial_s
            for record in self._trials.measured().values()
            if (step := comparison.mean_step(record.timing))
        )

    def save_answer(self) -> None:
        """So that a search that is killed still has its best so far."""
        tuning, trials = self._tuning, self._trials
        search, ranking = self._search(), self._ranking()
        ids = {setting: record.id for setting, record in trials.records.items()}
        tuning.tried = [ids[setting] for setting in search.trials if setting in ids]
        tuning.is_batch, tuning.is_confirmed = trials.is_batch, self._is_confirmed()
        tuning.ranking = [ids[setting] for setting in ranking]
        tuning.drifting = {
            ids[setting]: trials.drift(setting)
            for setting, trial in search.trials.items()
            if trial.outcome == "drifts"
        }
        bisection = search.toward_largest(ranking[0].variant) if ranking else []
        tuning.unfinished = ["search"] if set(search.next_settings()) - set(bisection) else []
        tuning.drift = tuning.largest = tuning.above_largest = tuning.oom_below_largest = None
        if ranking:
            self._enter_winner(ranking[0])
            if trials.is_batch:
                _enter_largest(tuning, search, ranking[0], ids)
        if tuning.largest in {r.id for r in trials.measured().values() if r.timing.unseen}:
            tuning.largest = tuning.above_largest = None
        trials.save_state()

    def _enter_winner(self, winner: Setting) -> None:
        tuning = self._tuning
        if not tuning.is_confirmed:
            tuning.unfinished.append("final")
        if tuning.is_confirmed or tuning.max_drift is not None:
            tuning.drift = self._trials.drift(winner)
        tuning.overrides = self._candidates.typed(winner)
        config = self._candidates.point(winner).config
        if has_own_setup(config):
            tuning.command = filled_command(config)


def _start_s(record: MeasuredRecord) -> float:
    """A command's build is only the part of its start that follows the import of torch."""
    if has_own_setup(record.config) and record.time_spent:
        return record.time_spent.probe_s
    return record.startup.build_s


def _enter_largest(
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
        tuning.unfinished.append("largest")


MODE = Tune
