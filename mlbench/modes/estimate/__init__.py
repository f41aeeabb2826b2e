"""Will it fit? Plans a grid for any device, and predicts what its folder lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlbench.core.config import has_own_setup, has_process_group, rank_count
from mlbench.core.device_kinds import CARD_GIB, CLUSTER_GPU
from mlbench.core.errors import COMPILED, UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Configure, Failure, Predict, Prediction
from mlbench.engine.measurement import Measurement
from mlbench.engine.starting import SourceWatch
from mlbench.launch import host
from mlbench.launch.command import CommandWorker
from mlbench.launch.launcher import AnyWorker, Launch
from mlbench.modes.estimate.table import prediction_table
from mlbench.plan.grid import Grid
from mlbench.plan.request import Override, Request
from mlbench.results.folder import LOG
from mlbench.results.schema import PredictedRecord, Record
from mlbench.run import resume
from mlbench.run.recorder import shared_fields
from mlbench.run.session import Mode, Session

_HELP = """\
Predict each point's peak memory and say whether it fits, with no GPU, weights or arithmetic.

usage: python -m mlbench estimate [key=value ...] [-- train.py arguments]

It takes the keys and flags of a sweep, which python -m mlbench --help lists.
  device=cuda             predict for an NVIDIA GPU; this machine needs none
  device.card=L4          the GPU that it must fit; by default, this machine's
  measure.memory_gib=22   or any other limit

Examples:
  python -m mlbench estimate device.card=L4 apply.batch_size=32,64,128 -- train.py
  python -m mlbench estimate workload=lm_train device.card=L4 precision=bf16 \\
      sweep.batch_size=1,2,4,8"""
_HOST_RAN_OUT = (
    "the prediction itself ran out of this machine's memory, which says nothing of the point. "
    "The workload may hold large data that is not in tensors"
)
_SEVERAL_RANKS = (
    "the memory of several ranks is not predicted, since their buffers and shards come from a "
    "real process group. Measure it with the same command without `estimate`"
)
_NO_GROUP = "a prediction has no process group, which this workload may need"


class Estimate(Mode):
    name, help, predicts = "estimate", _HELP, True
    table = staticmethod(prediction_table)

    def make_grid(self, request: Request) -> Grid:
        """A card, or a script, is asked about for a GPU unless a device is named."""
        grid = Grid(request)
        devices = [config["device"] for config in grid.configs]
        if any(one["card"] and one["type"] not in ("auto", "cuda") for one in devices):
            raise UserError("device.card names an NVIDIA GPU. Remove it, or use device=cuda.")
        wants_gpu = any(one["card"] for one in devices) or has_own_setup(grid.configs[0])
        if wants_gpu and all(one["type"] == "auto" for one in devices):
            grid = Grid(replace(request, axes=[*request.axes, [Override("device", "cuda")]]))
            grid.request = request
        return grid

    def run(self, session: Session) -> None:
        with session.planner() as planner:
            for note in self._notes(planner.auto):
                session.progress.say(note)
            points = planner.plan_without_baselines()
        _Estimator(session, points).predict_all()

    def _notes(self, auto: str) -> Iterator[str]:
        grid = self.grid
        if auto != CLUSTER_GPU.name and any(c["device"]["type"] == "auto" for c in grid.configs):
            yield (
                f"This predicts for the {auto.upper()}, which device=auto stands for here. For an "
                "NVIDIA GPU add device=cuda, which needs none on this machine."
            )
        if grid.launcher != "basic":
            yield "warning: An estimate runs on this machine, and launches no job."
        if grid.baseline:
            yield "warning: An estimate has no ratios, so the baseline is not used."


MODE = Estimate


class _Estimator:
    def __init__(self, session: Session, points: Sequence[Point]) -> None:
        self._session, self._points = session, points
        self._folder, self._machines = session.folder, session.machines
        self._progress, self._recorder = session.progress, session.accept(points)
        self._saved = self._folder.records()
        self._sources = SourceWatch(resume.known_files(self._saved, points))

    def predict_all(self) -> None:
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
            self._session.reserve(point, self._recorder)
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
            prediction = self._ask_worker(found)
        except Failure as failure:
            self._recorder.fail(point, failure)
            return
        record = self._record(found, prediction)
        self._folder.save(record)
        self._progress.finished(point.title, record)

    def _ask_worker(self, found: Measurement) -> Prediction:
        """A step that cannot be predicted is a `skipped` Failure, and never an `oom` one."""
        point, launcher = found.point, self._session.launcher
        if point.failure:
            raise point.failure
        if rank_count(point.config) > 1:
            raise Failure("skipped", _SEVERAL_RANKS)
        if (kind := point.config["device"]["type"]) not in ("cpu", "cuda"):
            raise Failure(
                "skipped", f"Memory on {kind} cannot be predicted. Use device=cuda or device=cpu."
            )
        if point.config["compile"]:
            raise Failure("skipped", f"{COMPILED} Use compile=false for an estimate.")
        launch = launcher.launch_of(point.config)
        try:
            if launch.program:
                return self._of_script(found, launch.predicting())
            return self._ask(found, launcher.start_alone(launch, found.folder / LOG))
        except Failure as failure:
            if failure.status == "oom":
                raise Failure("error", _HOST_RAN_OUT, failure.traceback) from None
            if failure.status == "error" and has_process_group(point.config):
                raise Failure("skipped", f"{_NO_GROUP}: {failure}", failure.traceback) from None
            raise

    def _of_script(self, found: Measurement, launch: Launch) -> Prediction:
        """A second run has epochs just long enough for its memory to level off, and ends those."""
        start, log = self._session.launcher.start, found.folder / LOG
        first = self._ask(found, start(launch, log))
        if first.short_epoch is None or first.is_growing:
            return first
        try:
            whole = self._ask(found, start(launch.with_short_epoch(first.short_epoch), log))
        except Failure as failure:
            if failure.status == "interrupted":
                raise
            first.notes.append(f"a run with a short epoch failed: {failure}")
            return first
        return whole if whole.peak_bytes >= first.peak_bytes else replace(first, notes=whole.notes)

    def _ask(self, found: Measurement, worker: AnyWorker) -> Prediction:
        point = found.point
        cache = str(self._session.launcher.scratch / point.id / "predicted")
        with worker:
            if isinstance(worker, CommandWorker):
                worker.cap = host.default_cap()
                worker.ask(Configure(point.config, None, cache))
            prediction = worker.ask(Predict(point.config, point.code.pickled, cache))
            self._sources.verify(worker, found)
            return prediction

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
        if name := device.get("card"):
            return int(CARD_GIB[name] * 2**30)
        card = self._machines.of(point.config).card(device["type"], device["index"])
        return card.memory_bytes if card and point.device_kind.own_memory else None
