"""What runs inside a cluster job: one point, timed beside its own copy of the baseline."""

import contextlib
import os
import signal
import threading
import time
import traceback
from dataclasses import replace
from typing import Any

import psutil

from mlbench.core.device_kinds import KINDS
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Failure
from mlbench.launch.launcher import Launcher
from mlbench.results.folder import Folder
from mlbench.run.machines import Machines
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder
from mlbench.run.resume import Saved

POLL_S = 0.5
_REQUEUE_WAIT_S = 120


class PointJob:
    """Made in the sweep's process, and pickled for the job."""

    def __init__(self, point: Point, folder: Folder, saved: Saved, local: bool) -> None:
        self._point, self._folder = point, folder
        self._saved = saved
        self._cwd = os.getcwd()
        self._parent = os.getpid() if local else None  # a local job ends with this process
        # submitit's local executor overwrites these, which hides the GPU or picks another.
        choosing_cards = filter(None, (kind.visible_variable for kind in KINDS.values()))
        self._variables = {name: os.environ.get(name) for name in choosing_cards} if local else {}

    def __call__(self) -> Failure | None:
        """Measure the point and save its record, or return why that could not be done."""
        from submitit.core.utils import UncompletedJobError

        try:
            self._measure_until_terminated()
        except UncompletedJobError:
            return Failure("interrupted", "it ran out of time")
        except KeyboardInterrupt:
            return Failure("interrupted", "it was pre-empted or cancelled")
        except Exception as error:
            return Failure("error", f"{type(error).__name__}: {error}", traceback.format_exc())
        return None

    def checkpoint(self) -> Any:
        """submitit's hook: a job that is pre-empted is queued again."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _measure_until_terminated(self) -> None:
        """Slurm's SIGTERM also ends the workers, which must not read as the point's own fault."""
        submitits_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._measure()
        except KeyboardInterrupt:
            signal.signal(signal.SIGTERM, submitits_handler)
            if self._parent is None:
                time.sleep(_REQUEUE_WAIT_S)  # submitit's signal ends this, and queues the job again
            raise

    def _measure(self) -> None:
        os.chdir(self._cwd)
        for name, value in self._variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self._parent is not None:
            threading.Thread(target=_end_with, args=[self._parent], daemon=True).start()
        saved = self._folder.record(self._point.id)
        if saved and saved.status != "interrupted":  # it was queued again after it had saved
            return
        with Launcher() as launcher:
            machines = Machines(launcher)
            point = _failed_without_device(self._point, machines)
            if point.baseline:
                point = replace(point, baseline=_failed_without_device(point.baseline, machines))
            point = machines.skipped_if_too_few(point)
            recorder = Recorder(self._folder, machines, [point], Progress())
            recorder.measure([point], launcher, self._saved)


def _failed_without_device(point: Point, machines: Machines) -> Point:
    try:
        machines.require_device(point.config, point.config["device"]["type"])
    except UserError as error:
        return replace(point, failure=Failure("error", f"on the job's node: {error}"))
    return point


def _end_with(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_S)
    os.kill(os.getpid(), signal.SIGKILL)
