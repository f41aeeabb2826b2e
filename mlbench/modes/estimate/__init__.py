"""One estimate from start to end: plan a grid for any device, and predict what its folder lacks."""

import contextlib
from collections.abc import Sequence

from mlbench.core.device_kinds import CLUSTER_GPU
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Failure, Prediction
from mlbench.engine.measurement import Measurement
from mlbench.engine.predicting import predict
from mlbench.engine.starting import SourceWatch
from mlbench.launch.server import ForkServer
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.results.folder import LOG, Folder, open_folder, write_hydra_files
from mlbench.results.rows import read_folder
from mlbench.results.schema import ANSWERS, PredictedRecord, Record
from mlbench.run import cluster, resume
from mlbench.run.preflight import Machines, Preflight, best_device, describe_machine
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder, shared_fields
from mlbench.run.sweep import Outcome, Summarize


def run_estimate(
    grid: Grid,
    progress: Progress,
    server: ForkServer | None = None,
    summarize: Summarize | None = None,
) -> Outcome:
    """Like `run_sweep`, but it needs no device and locks none."""
    points: list[Point] = []
    interrupt = None
    argv = None if grid.request.argv is None else ["estimate", *grid.request.argv]
    with open_folder(grid.output, argv, predicted=True) as folder:
        try:
            with contextlib.nullcontext(server) if server else ForkServer() as server:
                server.while_waiting = progress.refresh
                progress.update("starting torch", None)
                try:
                    machines = Machines(server, describe_machine)
                    points = _plan(grid, server, machines, folder, progress)
                    estimator = _Estimator(folder, server, machines, points, progress)
                except UserError:
                    folder.withdraw()
                    raise
                folder.save_manifest()
                estimator.predict_all(grid.whole.hydra.output_subdir)
        except KeyboardInterrupt as error:
            interrupt = error
        results, problems = read_folder(folder.path)
        if results and summarize:
            summarize(folder.path, results, problems)
    by_id = {result.record.id: result for result in results}
    own = [by_id[point.id] for point in points if point.id in by_id]
    answers = sum(result.record.status in ANSWERS for result in own)
    return Outcome(folder.path, own, answers == len(points), interrupt)


def _plan(
    grid: Grid, server: ForkServer, machines: Machines, folder: Folder, progress: Progress
) -> list[Point]:
    saved = folder.records()
    for config in grid.configs:  # a Python that is wrong is refused before any imports torch
        server.for_config(config)
    if grid.launcher == cluster.SLURM:
        auto = cluster.device_of_jobs(grid)
    else:
        auto = best_device(machines.of(grid.configs[0]))
    if auto != CLUSTER_GPU.name and any(c["device"]["type"] == "auto" for c in grid.configs):
        progress.say(
            f"This predicts for the {auto.upper()}, which device=auto stands for here. For an "
            "NVIDIA GPU add device=cuda, which needs none on this machine."
        )
    if grid.launcher != "basic":
        progress.say("warning: An estimate runs on this machine, and launches no job.")
    if grid.baseline:
        progress.say("warning: An estimate has no ratios, so the baseline is not used.")
    # With no machine, no point is changed or skipped for what this one's hardware lacks.
    with Preflight(server, grid.request.classes) as preflight:
        points = Planner(grid, preflight, auto, progress.planned).plan_without_baselines()
    resume.refuse_changed_code(saved, points)
    return points


class _Estimator:
    def __init__(
        self,
        folder: Folder,
        server: ForkServer,
        machines: Machines,
        points: Sequence[Point],
        progress: Progress,
    ) -> None:
        self._folder, self._server, self._machines = folder, server, machines
        self._points, self._progress = points, progress
        self._recorder = Recorder(folder, machines, points, progress)
        self._saved = folder.records()
        self._sources = SourceWatch(resume.known_files(self._saved, points))

    def predict_all(self, hydra_subdir: str | None) -> None:
        resume.delete_unplanned(self._folder, self._saved, self._points)
        left = []
        for point in self._points:
            saved = self._saved.get(point.id)
            if saved is None or not self._still_holds(saved, point):
                self._recorder.reserve(point)
                left.append(point)
            elif isinstance(saved, PredictedRecord):  # the limit may be another one now
                saved.config["measure"], saved.card_bytes = point.measure, self._card_bytes(point)
                saved.environment = self._recorder.environment(point)
                saved.sweep = self._folder.manifest.sweep
                self._folder.save(saved)
            if hydra_subdir:
                write_hydra_files(self._folder.of(point.id) / hydra_subdir, point)
        self._progress.begin(len(left))
        if kept := len(self._points) - len(left):
            self._progress.say(f"{kept} of {len(self._points)} points are already finished.")
        for point in left:
            self._progress.update(f"predicting {point.title}", None)
            self._predict(point)

    def _still_holds(self, saved: Record, point: Point) -> bool:
        """Another release of torch or transformers may keep other tensors."""
        has_same_versions = saved.environment.versions == self._machines.of(point.config).versions
        return has_same_versions and resume.is_finished(point, self._saved)

    def _predict(self, point: Point) -> None:
        found = Measurement(point, self._folder.of(point.id))
        try:
            prediction = predict(
                point,
                self._server,
                found.folder / LOG,
                lambda worker: self._sources.verify(worker, found),
            )
        except Failure as failure:
            self._recorder.fail(point, failure)
            return
        record = self._record(found, prediction)
        self._folder.save(record)
        self._progress.finished(point.title, record)

    def _record(self, found: Measurement, prediction: Prediction) -> PredictedRecord:
        point = found.point
        shared = shared_fields(
            found, self._folder.manifest.sweep, self._recorder.environment(point)
        )
        shared["notes"] += prediction.notes
        return PredictedRecord(
            status="ok", prediction=prediction, card_bytes=self._card_bytes(point), **shared
        )

    def _card_bytes(self, point: Point) -> int | None:
        device = point.config["device"]
        card = self._machines.of(point.config).card(device["type"], device["index"])
        return card.memory_bytes if card and point.device_kind.own_memory else None
