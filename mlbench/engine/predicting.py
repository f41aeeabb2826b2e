"""Asking a fresh worker for a point's memory, from a step on tensors with no storage."""

from collections.abc import Callable
from pathlib import Path

from mlbench.core.config import has_process_group, rank_count
from mlbench.core.point import Point
from mlbench.core.protocol import Failure, Predict, Prediction
from mlbench.launch.launcher import Launcher
from mlbench.launch.server import Worker

_HOST_RAN_OUT = (
    "the prediction itself ran out of this machine's memory, which says nothing of the point. "
    "The workload may hold large data that is not in tensors"
)
_SEVERAL_RANKS = (
    "the memory of several ranks is not predicted, since their buffers and shards come from a "
    "real process group. Measure it with the same command without `estimate`"
)
_NO_GROUP = "a prediction has no process group, which this workload may need"


def predict(
    point: Point,
    launcher: Launcher,
    log: Path | None = None,
    afterwards: Callable[[Worker], None] | None = None,
) -> Prediction:
    """Raises a Failure, which is `skipped` for a step that cannot be predicted and never `oom`.

    `afterwards` gets the worker once it has answered.
    """
    if point.failure:
        raise point.failure
    if rank_count(point.config) > 1:
        raise Failure("skipped", _SEVERAL_RANKS)
    cache = str(launcher.scratch / point.id / "predicted")
    try:
        with launcher.start_alone(launcher.launch_of(point.config), log) as worker:
            prediction = worker.ask(Predict(point.config, point.code.pickled, cache))
            if afterwards:
                afterwards(worker)
            return prediction
    except Failure as failure:
        if failure.status == "oom":
            raise Failure("error", _HOST_RAN_OUT, failure.traceback) from None
        if failure.status == "error" and has_process_group(point.config):
            raise Failure("skipped", f"{_NO_GROUP}: {failure}", failure.traceback) from None
        raise
