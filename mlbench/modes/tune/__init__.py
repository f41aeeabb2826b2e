"""Which setting is fastest within limits? Runs the trials that its folder lacks."""

from collections.abc import Sequence
from dataclasses import replace

from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.engine import capacity
from mlbench.launch import host
from mlbench.modes.tune.answer import to_paste, tune_answer
from mlbench.modes.tune.space import Candidates, Space
from mlbench.modes.tune.state import Tuning, tuning_in
from mlbench.modes.tune.trials import Clock, Trials
from mlbench.modes.tune.tuner import Tuner, conclude
from mlbench.plan.request import Request
from mlbench.report.table import Table, table
from mlbench.results.rows import Result
from mlbench.results.schema import ANSWERS
from mlbench.run.session import Mode, Session

USAGE = ("[key=value ...]", "search for the fastest setting within limits")
_HELP = """\
Search for the highest throughput, or for a latency workload the shortest step, within limits.

usage: python -m mlbench tune [key=value ...] [--config-dir DIR] [-- train.py arguments]

The keys are a sweep's (see python -m mlbench --help), and their lists and ranges are the space.
The baseline is the first value of every key, unless +baseline.<column>=value says otherwise.

  measure.memory_gib=20  the memory cap; by default most of what is free
  tune.max_drift=0.02    the most that the output may differ from the baseline's at the same batch
  tune.drift=COLUMN      the column that this limits; by default drift_rel, or the workload's first
  tune.seconds=300       the time for the whole search; `resume DIR` goes on from there
  tune.batch=KEY         the key that is the batch size, if its name does not say so

Examples:
  python -m mlbench tune workload=lm_train 'sweep.batch_size=range(1,513)' precision=fp32,bf16
  python -m mlbench tune '+sweep.batch=range(1,257)' -- train.py --batch-size {batch}"""


class Tune(Mode):
    name, help, takes_lists = "tune", _HELP, True
    grid: Space

    def make_grid(self, request: Request) -> Space:
        return Space(request)

    def run(self, session: Session) -> None:
        space, folder = self.grid, session.folder
        clock = Clock(space.tune["seconds"], session.progress)
        # It stays open, since each trial is planned only once the search has chosen it.
        with session.planner() as planner:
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
            tuner = Tuner(space, candidates, trials, session.launcher, clock)

            def save_state() -> None:
                conclude(tuning, tuner, trials, candidates)
                trials.save_state()

            try:
                with session.on_devices(session.points, recorder):
                    tuner.run(after_each_wave=save_state)
            finally:
                save_state()

    def conclude(self, session: Session, results: list[Result]) -> tuple[list[Result], bool]:
        tuning = tuning_in(session.folder.manifest)
        if tuning is None:
            return [], False
        own = [r for r in results if r.record.id in (*tuning.tried, tuning.baseline)]
        is_answer = bool(tuning.best) or all(result.record.status in ANSWERS for result in own)
        return own, is_answer and not tuning.unfinished

    @staticmethod
    def table(results: Sequence[Result]) -> Table:
        if (tuning := tuning_in(results[0].manifest)) is None:
            return table(results)
        answer = tune_answer(results, tuning)
        return replace(table(results), answer=answer, to_paste=to_paste(results, tuning))


MODE = Tune


def _expected_cap(point: Point, machine: Machine) -> float:
    device = point.config["device"]
    card = machine.card(device["type"], device["index"])
    own = card.memory_bytes if card and point.device_kind.own_memory else None
    available = own or host.default_cap()
    return min(available, capacity.asked_cap(point) or available)
