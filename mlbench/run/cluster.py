"""Sending each point to a submitit job, with the settings of Hydra's submitit launcher.

A job is handed its point and its baseline, times the two together, and saves only its own record.
"""

import contextlib
import copy
import logging
import math
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil
from omegaconf import open_dict

from mlbench.core.device_kinds import CLUSTER_GPU, HOST
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Failure
from mlbench.plan.grid import Grid
from mlbench.plan.points import has_several_ranks
from mlbench.results.folder import Folder
from mlbench.run.job import POLL_S, PointJob
from mlbench.run.progress import Progress
from mlbench.run.recorder import Recorder
from mlbench.run.resume import Saved

LOCAL, SLURM = "submitit_local", "submitit_slurm"
_QUEUE_POLL_S = 15  # the controller is shared
_SETTLE_S = 10  # a shared file system may show a record later than Slurm shows its job's end
GPU_COUNTS = ("gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task")


class Needs(NamedTuple):
    gpus: int = 0
    cores: int = 0


class _Queue:
    """Which jobs have ended. submitit asks sacct, which knows nothing where accounting is off."""

    def __init__(self, local: bool) -> None:
        self._next_look = math.inf if local else 0.0
        self._listed: set[str] = set()
        self._ever_listed: set[str] = set()

    def has_ended(self, job: Any) -> bool:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _QUEUE_POLL_S
            command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                listing = subprocess.run(command, capture_output=True, check=True, timeout=60)
                self._listed = set(listing.stdout.decode().split())
                self._ever_listed |= self._listed
        return job.job_id not in self._listed if job.job_id in self._ever_listed else job.done()


def device_of_jobs(grid: Grid) -> str:
    """What `device=auto` means in Slurm jobs: a GPU if they ask for one, or have several ranks."""
    launcher = grid.whole.hydra.launcher
    given = {**launcher, **launcher.additional_parameters}
    asked = {str(key).replace("-", "_"): value for key, value in given.items() if value}
    resources = str(asked.get("gres", "")).split(",")
    asks_for_one = asked.keys() & GPU_COUNTS or any(map(is_gpu_resource, resources))
    return CLUSTER_GPU.name if asks_for_one or has_several_ranks(grid) else HOST.name


def launch(grid: Grid, points: Sequence[Point], recorder: Recorder, progress: Progress) -> None:
    launcher = grid.whole.hydra.launcher
    if launcher.nodes != 1 or launcher.tasks_per_node != 1:
        raise UserError("A point is one task on one node. Remove nodes and tasks_per_node.")
    for point in points:
        if point.failure:
            recorder.fail(point, point.failure)
    points = [point for point in points if not point.failure]
    local = grid.launcher == LOCAL
    # Local jobs take turns: they share this machine's cores even when their GPUs differ.
    batches = [[point] for point in points] if local else [points]
    for batch in filter(None, batches):
        saved = {p.id: record for p in batch if (record := recorder.folder.record(p.id))}
        for point in batch:  # a record from an earlier run must not be taken for this job's
            recorder.reserve(point)
        jobs: dict[Point, Any] = {}
        try:
            for needs in sorted(set(map(needs_of, batch))):  # an array's jobs all ask for the same
                alike = [point for point in batch if needs_of(point) == needs]
                submitted = _submit(grid, alike, recorder.folder, saved, local)
                jobs.update(zip(alike, submitted, strict=True))
            _wait(dict(jobs), recorder, progress, local)
        except (KeyboardInterrupt, UserError):
            for job in jobs.values():
                _cancel(job, local)
            raise


def _submit(
    grid: Grid, points: Sequence[Point], folder: Folder, saved: Saved, local: bool
) -> list[Any]:
    logging.getLogger("submitit").setLevel(logging.ERROR)
    try:
        needs = Needs() if local else needs_of(points[0])
        executor = _executor(grid, folder, "local" if local else "slurm", needs)
        own = [{p.id: saved[p.id]} if p.id in saved else {} for p in points]
        return executor.submit_array(
            [PointJob(p, folder, earlier, local) for p, earlier in zip(points, own, strict=True)]
        )
    except Exception as error:  # sbatch's own words, in several types
        raise UserError(
            f"{grid.launcher} could not submit the jobs: {' '.join(str(error).split())} Correct "
            "the hydra.launcher settings, or use hydra/launcher=submitit_local without Slurm."
        ) from error


def _executor(grid: Grid, folder: Folder, cluster: str, needs: Needs) -> Any:
    """submitit's executor. It wants the settings of only one kind of cluster under a prefix."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    config = copy.deepcopy(grid.whole)
    with open_dict(config):
        config.hydra.sweep.dir = str(folder.path)
    values = grid.composer.resolve(config, grid.cells[0], "hydra.launcher")
    del values["_target_"]
    if any(needs):
        values = with_needs(values, needs)
    common = vars(BaseQueueConf())
    named = {key if key in common else f"{cluster}_{key}": value for key, value in values.items()}
    logs = named.pop("submitit_folder")
    at_creation = {key: named.pop(key) for key in named.keys() & {"slurm_max_num_timeout"}}
    executor = submitit.AutoExecutor(logs, cluster=cluster, **at_creation)
    executor.update_parameters(**named)
    return executor


def _wait(jobs: dict[Point, Any], recorder: Recorder, progress: Progress, local: bool) -> None:
    ended_at: dict[Point, float] = {}
    queue, settle_s = _Queue(local), 0 if local else _SETTLE_S
    progress.update(f"waiting for job {next(iter(jobs.values())).job_id}", None)
    while jobs:
        progress.refresh()
        time.sleep(POLL_S)
        for point, job in list(jobs.items()):
            has_ended = queue.has_ended(job)
            record = recorder.folder.record(point.id)
            if record and record.status != "interrupted" and (has_ended or not local):
                progress.finished(point.title, record)
                del jobs[point]
            elif has_ended:
                now = time.monotonic()
                if now - ended_at.setdefault(point, now) >= settle_s:
                    recorder.fail(point, _why_no_record(job))
                    del jobs[point]


def _why_no_record(job: Any) -> Failure:
    log = f"Its log is in {job.paths.folder}"
    if not job.paths.result_pickle.exists():
        return Failure(
            "interrupted", f"job {job.job_id} was pre-empted or lost ({job.state}). {log}"
        )
    if job.exception():  # it could not even start its point
        return Failure("error", f"job {job.job_id} failed. {log}", str(job.exception()))
    failure = job.result() or Failure("interrupted", "it ended without a record")
    reason = f"job {job.job_id} failed: {failure.reason.rstrip('.')}. {log}"
    return Failure(failure.status, reason, failure.traceback)


def _cancel(job: Any, local: bool) -> None:
    """A local job is killed, since its tasks ignore SIGTERM as Slurm's do."""
    with contextlib.suppress(psutil.Error, OSError, subprocess.SubprocessError):
        if local:
            controller = psutil.Process(int(job.job_id))
            for process in [*controller.children(), controller]:
                process.kill()
        else:
            job.cancel(check=False)


def needs_of(point: Point) -> Needs:
    """Of the point or its baseline, whichever has more. One rank gets what the user asked for."""
    gpus = cores = 0
    for one in filter(None, (point, point.baseline)):
        placement = one.placement
        if placement.ranks > 1:
            gpus = max(gpus, placement.cards.stop if placement.kind.own_memory else 0)
            cores = max(cores, placement.ranks * (one.config["device"]["threads"] or 1))
    return Needs(gpus, cores)


def with_needs(launcher: Mapping[str, Any], needs: Needs) -> dict[str, Any]:
    """The launcher's settings, raised to the needs. A GPU's type, and a larger number, are kept."""
    own, extra = dict(launcher), dict(launcher.get("additional_parameters") or {})
    own["additional_parameters"] = extra
    given = {
        str(key).replace("-", "_"): (settings, key)
        for settings in (own, extra)
        for key, value in settings.items()
        if value
    }
    if needs.cores and "cpus_per_gpu" not in given:
        settings, key = given.get("cpus_per_task", (own, "cpus_per_task"))
        settings[key] = max(int(settings.get(key) or 0), needs.cores)
    if not needs.gpus:
        return own
    has_asked = False
    for name in given.keys() & GPU_COUNTS:
        settings, key = given[name]
        value, has_asked = settings[key], True
        settings[key] = max(value, needs.gpus) if isinstance(value, int) else _raised(value, needs)
    if "gres" in given:
        settings, key = given["gres"]
        entries = str(settings[key]).split(",")
        has_asked = has_asked or any(map(is_gpu_resource, entries))
        settings[key] = ",".join(_raised(e, needs) if is_gpu_resource(e) else e for e in entries)
    return own if has_asked else own | {"gpus_per_node": needs.gpus}


def is_gpu_resource(entry: str) -> bool:
    """For an entry of `gres`, such as gpu:a100:2."""
    return entry.partition(":")[0] == "gpu"


def _raised(request: str, needs: Needs) -> str:
    """A request ends in its number, or has none and means one."""
    *kind, last = request.split(":")
    if not re.fullmatch(r"[0-9]+", last):
        return f"{request}:{needs.gpus}"
    return ":".join([*kind, str(max(int(last), needs.gpus))])
