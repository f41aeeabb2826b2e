"""One sweep from start to end: plan it, measure what its folder lacks, and read the results."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlbench.core.config import select
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.launch.server import ForkServer
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.results import advice
from mlbench.results.folder import Folder, open_folder, write_hydra_files
from mlbench.results.rows import Result, read_folder
from mlbench.results.schema import ANSWERS
from mlbench.run import cluster, resume
from mlbench.run.device_locks import device_locks
from mlbench.run.preflight import Machines, Preflight, best_device, describe_machine, why_unusable
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder

Summarize = Callable[[Path, Sequence[Result], Sequence[str]], None]


@dataclass
class Outcome:
    folder: Path
    results: list[Result]  # of this grid alone, in its order
    answered: bool  # every point has an answer, and a ratio if its baseline was measured
    interrupt: KeyboardInterrupt | None


def run_sweep(
    grid: Grid,
    progress: Progress,
    server: ForkServer | None = None,
    summarize: Summarize | None = None,
) -> Outcome:
    """Measure the grid into its folder.

    A `server` that is handed in spares the import of torch, and stays open. `summarize` gets the
    folder, all its results and its unreadable records, while the folder is still locked.
    """
    points: list[Point] = []
    interrupt = None
    with open_folder(grid.output, grid.request.argv) as folder:
        try:
            with contextlib.nullcontext(server) if server else ForkServer() as server:
                server.while_waiting = progress.refresh
                progress.update("starting torch", None)
                try:
                    machines = Machines(server, describe_machine)
                    points = _plan(grid, server, machines, folder, progress)
                    recorder = Recorder(folder, machines, points, progress)
                except UserError:
                    folder.withdraw()
                    raise
                folder.save_manifest()
                _measure(grid, points, recorder, server, progress)
        except KeyboardInterrupt as error:
            interrupt = error
        results, problems = read_folder(folder.path)
        if results and summarize:
            summarize(folder.path, results, problems)
    by_id = {result.record.id: result for result in results}
    own = [by_id[point.id] for point in points if point.id in by_id]
    return Outcome(folder.path, own, _all_answered(points, own), interrupt)


def _plan(
    grid: Grid, server: ForkServer, machines: Machines, folder: Folder, progress: Progress
) -> list[Point]:
    auto, measuring = check_devices(grid, server, machines, progress)
    saved = folder.records()
    earlier = [key for key, old in saved.items() if old.status == "ok" and not old.baseline]
    with Preflight(server, grid.request.classes, measuring) as preflight:
        points = Planner(grid, preflight, auto, progress.planned).plan(earlier)
    check_environments(points, machines, is_measured_here=measuring is not None)
    resume.refuse_changed_code(saved, points)
    return [machines.skipped_if_too_few(point) for point in points] if measuring else points


def check_devices(
    grid: Grid, server: ForkServer, machines: Machines, progress: Progress
) -> tuple[str, Machine | None]:
    """Returns what device=auto stands for, and this machine if it is the one that measures."""
    for config in grid.configs:  # a Python that is wrong is refused before any imports torch
        server.for_config(config)
    machine = machines.of(grid.configs[0])
    for config in grid.configs:
        code = grid.request.classes.get(config["workload"]["_target_"])
        machines.refuse_foreign_bytecode(config, code)
    if grid.launcher == cluster.SLURM:  # this machine's devices are not the jobs'
        auto, measuring = cluster.device_of_jobs(grid), None
    else:
        auto, measuring = best_device(machine), machine
        for config in grid.configs:
            kind = config["device"]["type"]
            machines.require_device(config, auto if kind == "auto" else kind)
        if any(config["device"]["type"] == "auto" for config in grid.configs):
            for kind in machine.start_errors:
                progress.say(
                    f"warning: {why_unusable(kind, machine)} This sweep uses the {auto.upper()}."
                )
    return auto, measuring


def check_environments(points: Sequence[Point], machines: Machines, is_measured_here: bool) -> None:
    for point in points:  # a baseline may have an environment that the grid lacks
        machines.refuse_foreign_bytecode(point.config, point.code)
        if is_measured_here and select(point.config, "env.python"):
            machines.require_device(point.config, point.config["device"]["type"])


def _measure(
    grid: Grid, points: Sequence[Point], recorder: Recorder, server: ForkServer, progress: Progress
) -> None:
    saved = recorder.folder.records()
    left = [point for point in points if not resume.is_finished(point, saved)]
    resume.delete_unplanned(recorder.folder, saved, points)
    for point in left:
        if point.id not in saved:
            recorder.reserve(point)
        if subdir := grid.whole.hydra.output_subdir:
            write_hydra_files(recorder.folder.of(point.id) / subdir, point)
    progress.begin(len(left))
    for note in resume.notes(saved, points):
        progress.say(note)
    if grid.launcher == cluster.SLURM:
        cluster.launch(grid, left, recorder, progress)
        return
    for warning in early_warnings(left, saved, recorder):
        progress.say(f"warning: {warning}")
    with device_locks(left, progress):
        if grid.launcher == cluster.LOCAL:
            cluster.launch(grid, left, recorder, progress)
        else:
            recorder.measure(left, server, saved)


def early_warnings(points: Sequence[Point], saved: resume.Saved, recorder: Recorder) -> list[str]:
    """What the user should know before the wait."""
    warnings = []
    for point in points:
        if changes := recorder.differences(saved, point):
            warnings.append(
                f"Since this folder's other points were measured, {'; '.join(changes)}. "
                "Ratios are still paired, but times from before and after may differ."
            )
        for one in filter(None, (point, point.baseline)):
            now = recorder.environment(one)
            if not one.failure and (text := advice.slow_half(one.config, now, [])):
                warnings.append(text)
    return list(dict.fromkeys(warnings))


def _all_answered(points: Sequence[Point], results: Sequence[Result]) -> bool:
    records = {result.record.id: result.record for result in results}
    statuses = {key: record.status for key, record in records.items()}
    return all(statuses.get(point.id) in ANSWERS for point in points) and all(
        resume.is_finished(point, records)
        for point in points
        if statuses[point.id] == "ok"
        if point.baseline is None or statuses.get(point.baseline.id) == "ok"
    )
