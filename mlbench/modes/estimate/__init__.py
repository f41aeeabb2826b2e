"""Will it fit? Plans a grid for any device, and predicts what its folder lacks."""

from collections.abc import Iterator, Sequence

from mlbench.core.config import has_process_group, rank_count
from mlbench.core.device_kinds import CLUSTER_GPU
from mlbench.core.point import Point
from mlbench.core.protocol import Failure, Predict, Prediction
from mlbench.engine.measurement import Measurement
from mlbench.engine.starting import SourceWatch
from mlbench.modes.estimate.table import prediction_table
from mlbench.results.folder import LOG
from mlbench.results.schema import PredictedRecord, Record
from mlbench.run import resume
from mlbench.run.recorder import shared_fields
from mlbench.run.session import Mode, Session

USAGE = ("[key=value ...]", "predict memory, with no GPU and no weights")
_HELP = """\
Predict each point's peak memory and say whether it fits, with no GPU, weights or arithmetic.

usage: python -m mlbench estimate [key=value ...] [-m] [flags]

It takes the keys and flags of a sweep, which python -m mlbench --help lists.
  device=cuda             predict for an NVIDIA GPU; this machine needs none
  measure.memory_gib=24   the card's whole memory; by default, that of this machine's card

Example:
  python -m mlbench estimate workload=lm_train device=cuda precision=bf16 \\
      sweep.batch_size=1,2,4,8 measure.memory_gib=24 -m"""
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
        cache = str(launcher.scratch / point.id / "predicted")
        launch = launcher.launch_of(point.config)
        try:
            with launcher.start_alone(launch, found.folder / LOG) as worker:
                prediction = worker.ask(Predict(point.config, point.code.pickled, cache))
                self._sources.verify(worker, found)
                return prediction
        except Failure as failure:
            if failure.status == "oom":
                raise Failure("error", _HOST_RAN_OUT, failure.traceback) from None
            if failure.status == "error" and has_process_group(point.config):
                raise Failure("skipped", f"{_NO_GROUP}: {failure}", failure.traceback) from None
            raise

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
