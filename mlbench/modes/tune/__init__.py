"""One search from start to end: plan it, run the trials that its folder lacks, and read them."""

import contextlib

from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.engine import capacity
from mlbench.launch import host
from mlbench.launch.server import ForkServer
from mlbench.modes.tune.space import Candidates, Space
from mlbench.modes.tune.trials import Trials
from mlbench.modes.tune.tuner import Clock, Tuner, conclude
from mlbench.plan.points import Planner
from mlbench.results.folder import Folder, open_folder
from mlbench.results.rows import read_folder
from mlbench.results.schema import ANSWERS
from mlbench.results.speedup import manifest_in
from mlbench.results.tuning import Tuning
from mlbench.run import resume, sweep
from mlbench.run.device_locks import device_locks
from mlbench.run.preflight import Machines, Preflight, describe_machine
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder


def run_tune(
    space: Space,
    progress: Progress,
    server: ForkServer | None = None,
    summarize: sweep.Summarize | None = None,
) -> sweep.Outcome:
    """Like `run_sweep`. The results are the trials, and the answer is in the manifest."""
    clock, interrupt = Clock(space.tune["seconds"], progress), None
    argv = None if space.request.argv is None else ["tune", *space.request.argv]
    with open_folder(space.output, argv) as folder:
        try:
            with contextlib.nullcontext(server) if server else sweep.ForkServer() as server:
                server.while_waiting = clock.refresh
                progress.update("starting torch", None)
                _search(space, folder, server, clock)
        except KeyboardInterrupt as error:
            interrupt = error
        except UserError:
            if folder.manifest.tuning is None:
                folder.withdraw()
            raise
        results, problems = read_folder(folder.path)
        if results and summarize:
            summarize(folder.path, results, problems)
    tuning = folder.manifest.tuning
    if tuning is None:
        return sweep.Outcome(folder.path, [], False, interrupt)
    own = [r for r in results if r.record.id in (*tuning.tried, tuning.baseline)]
    is_answer = bool(tuning.best) or all(result.record.status in ANSWERS for result in own)
    return sweep.Outcome(folder.path, own, is_answer and not tuning.unfinished, interrupt)


def _search(space: Space, folder: Folder, server: ForkServer, clock: Clock) -> None:
    machines = Machines(server, describe_machine)
    auto, machine = sweep.check_devices(space, server, machines, clock)
    # It stays open, since each trial is planned only once the search has chosen it.
    with Preflight(server, space.request.classes, machine) as preflight:
        candidates = Candidates(space, Planner(space, preflight, auto))
        points, saved = candidates.refuse_mistakes(), folder.records()
        sweep.check_environments(points, machines, is_measured_here=True)
        resume.refuse_changed_code(saved, points)
        recorder = Recorder(folder, machines, points, clock)
        tuning = folder.manifest.tuning = _new_tuning(space, folder, candidates.baseline)
        folder.save_manifest()
        cap_bytes = _expected_cap(candidates.baseline, machines.of(candidates.baseline.config))
        trials = Trials(space, candidates, recorder, server, clock, tuning, cap_bytes)
        clock.on_record = trials.take
        if trials.records:
            clock.say(f"{len(trials.records)} settings have already been tried.")
        for warning in sweep.early_warnings(points, saved, recorder):
            clock.say(f"warning: {warning}")
        tuner = Tuner(space, candidates, trials, server, clock)

        def save_state() -> None:
            conclude(tuning, tuner, trials, candidates)
            folder.save_manifest()

        try:
            with device_locks(points, clock):
                tuner.run(after_each_wave=save_state)
        finally:
            save_state()


def _new_tuning(space: Space, folder: Folder, baseline: Point) -> Tuning:
    earlier = manifest_in(folder.path)
    return Tuning(
        settings=space.count,
        seconds=space.tune["seconds"],
        max_drift=space.tune["max_drift"],
        attempts=earlier.tuning.attempts if earlier and earlier.tuning else {},
        baseline=baseline.id,
        size_key=space.size_key,
    )


def _expected_cap(point: Point, machine: Machine) -> float:
    device = point.config["device"]
    card = machine.card(device["type"], device["index"])
    own = card.memory_bytes if card and point.device_kind.own_memory else None
    available = own or capacity.CAP_SHARE * host.memory().free
    return min(available, capacity.asked_cap(point) or available)
