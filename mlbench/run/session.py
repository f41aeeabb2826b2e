"""The one way from a request to its results: lock the folder, let the mode work, and read it."""

import contextlib
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from mlbench.core.config import has_own_setup, select
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.launch.launcher import Launcher
from mlbench.launch.revisions import WORKTREE
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.plan.request import Request
from mlbench.report import formats, table
from mlbench.results import advice
from mlbench.results.folder import Folder, open_folder, write_hydra_files
from mlbench.results.rows import Result, read_folder
from mlbench.results.schema import ANSWERS
from mlbench.run import cluster, resume
from mlbench.run.machines import Machines, best_device, using_devices, why_unusable
from mlbench.run.preflight import Preflight
from mlbench.run.progress import Progress
from mlbench.run.recorder import Doubts, Recorder


class Mode(ABC):
    """One asking of a question: where its points come from, what is done, and how it reads."""

    name: ClassVar[str]  # its module under modes/, and its word on the command line
    is_default: ClassVar[bool] = False  # the command line needs no word for it
    help: ClassVar[str | None] = None  # for --help, in place of the general text
    predicts: ClassVar[bool] = False  # it measures nothing, and needs no device
    needs_words: ClassVar[bool] = False  # with none, it prints its help

    def __init__(self, request: Request) -> None:
        self.grid = self.make_grid(request)

    def make_grid(self, request: Request) -> Grid:
        return Grid(request)

    @abstractmethod
    def run(self, session: "Session") -> None:
        """Plan points, have the session accept them, and give each a record."""

    def conclude(self, session: "Session", results: list[Result]) -> tuple[list[Result], bool]:
        """Which of the folder's results are this command's, and whether they answer it."""
        by_id = {result.record.id: result for result in results}
        own = [by_id[point.id] for point in session.points if point.id in by_id]
        return own, _all_answered(session.points, own)

    def verdict(self, outcome: "Outcome") -> tuple[int, list[str]] | None:
        """The exit code and its findings, for a mode that judges its rows."""
        return None

    @staticmethod
    def table(results: Sequence[Result]) -> table.Table:
        """From saved results alone, so that `report` can rebuild it."""
        return table.table(results)


@dataclass
class Outcome:
    folder: Path
    results: list[Result]
    answered: bool
    interrupt: KeyboardInterrupt | None


def run(
    mode: Mode, progress: Progress, launcher: Launcher | None = None, summarize: bool = False
) -> Outcome:
    """A `launcher` that is handed in spares the import of torch, and stays open."""
    interrupt, argv = None, mode.grid.request.argv
    if argv is not None and not mode.is_default:
        argv = [mode.name, *argv]
    with open_folder(mode.grid.output, argv, mode.name, mode.predicts) as folder:
        if typed := mode.grid.request.typed:
            folder.manifest.sweep.command = shlex.join(["python", "-m", "mlbench", *typed])
        with contextlib.nullcontext(launcher) if launcher else Launcher() as launcher:
            session = Session(mode, folder, launcher, progress)
            try:
                mode.run(session)
            except KeyboardInterrupt as error:
                interrupt = error
            except UserError:
                if not session.points:
                    folder.withdraw()
                raise
        results, problems = read_folder(folder.path)
        if results and summarize:
            formats.write_summaries(folder.path, results, problems, mode.table)
    return Outcome(folder.path, *mode.conclude(session, results), interrupt)


class Session:
    """What a mode works with."""

    def __init__(self, mode: Mode, folder: Folder, launcher: Launcher, progress: Progress) -> None:
        self.grid, self.folder, self.launcher, self.progress = mode.grid, folder, launcher, progress
        self.machines = Machines(launcher)
        self.points: list[Point] = []  # those that it has accepted
        self._predicts = mode.predicts
        self._measures_here = not mode.predicts and self.grid.launcher != cluster.SLURM
        launcher.while_waiting = progress.refresh
        launcher.begin_sweep()

    @contextlib.contextmanager
    def planner(self) -> Iterator[Planner]:
        """It asks workers about each class, and they end with the block."""
        self.progress.update("starting torch", None)
        auto, machine = self._check_devices()
        with Preflight(self.launcher, self.grid.request.classes, machine) as preflight:
            yield Planner(self.grid, preflight, auto, self.progress.planned)

    def accept(self, points: Sequence[Point], progress: Progress | None = None) -> Recorder:
        """Refuse points that cannot run or cannot join the folder. Only then is it changed."""
        for point in points:  # a baseline may have an environment that the grid lacks
            self.machines.refuse_foreign_bytecode(point.config, point.code)
            if self._measures_here and select(point.config, "env.python"):
                self.machines.require_device(point.config, point.config["device"]["type"])
        resume.refuse_changed_code(self.folder.records(), points)
        if self._measures_here:
            points = [self.machines.skipped_if_too_few(point) for point in points]
        recorder = Recorder(self.folder, self.machines, points, progress or self.progress)
        self.folder.save_manifest()
        self.points = list(points)
        return recorder

    def measure_grid(self, explains: bool = False, explains_if: Doubts | None = None) -> Recorder:
        """Plan the whole grid with its baselines, and measure what the folder lacks of it."""
        saved = self.folder.records()
        baselines = [key for key, old in saved.items() if old.status == "ok" and not old.baseline]
        with self.planner() as planner:
            points = planner.plan(baselines)
        if explains:
            points = [replace(point, is_explained=True) for point in points]
        recorder = self.accept(points)
        recorder.explains_if = explains_if
        left = [point for point in self.points if not resume.is_finished(point, saved)]
        resume.delete_unplanned(self.folder, saved, self.points)
        for point in left:
            self.reserve(point, recorder)
        self.progress.begin(len(left))
        for note in resume.notes(saved, self.points):
            self.progress.say(note)
        with self.on_devices(left, recorder) if self._measures_here else contextlib.nullcontext():
            if self.grid.launcher in (cluster.SLURM, cluster.LOCAL):
                cluster.launch(self.grid, left, recorder, self.progress)
            else:
                recorder.measure(left, self.launcher, saved)
        return recorder

    def reserve(self, point: Point, recorder: Recorder) -> None:
        """Give the point its folder, with a row for if this process is killed."""
        if self.folder.record(point.id) is None:
            recorder.reserve(point)
        if subdir := self.grid.whole.hydra.output_subdir:
            write_hydra_files(self.folder.of(point.id) / subdir, point)

    @contextlib.contextmanager
    def on_devices(self, points: Sequence[Point], recorder: Recorder) -> Iterator[None]:
        """Say what the user should know before the wait, and mark the devices as in use."""
        for warning in _early_warnings(points, self.folder.records(), recorder):
            self.progress.say(f"warning: {warning}")
        with using_devices(points, self.launcher.scratch, self.progress):
            yield

    def _refuse_wrong_words(self) -> None:
        """A wrong revision, script or Python is found before the wait for torch."""
        for config in self.grid.configs:
            if config["device"]["card"] and not self._predicts:
                raise UserError("device.card is for `estimate`. To measure, remove it.")
            revision = select(config, "env.revision")
            if revision is not None:
                self.launcher.revisions.commit_of(config)
            if has_own_setup(config) and revision in (None, WORKTREE):
                self.launcher.launch_of(config)
        for config in self.grid.configs:
            self.launcher.environment_of(config)

    def _check_devices(self) -> tuple[str, Machine | None]:
        """What device=auto stands for, and this machine if it is the one that measures."""
        grid, machines = self.grid, self.machines
        self._refuse_wrong_words()
        machine = machines.of(grid.configs[0])
        for config in grid.configs:
            code = grid.request.classes.get(config["workload"]["_target_"])
            machines.refuse_foreign_bytecode(config, code)
        if grid.launcher == cluster.SLURM:  # this machine's devices are not the jobs'
            return cluster.device_of_jobs(grid), None
        auto = best_device(machine)
        if self._predicts:  # no point is changed or skipped for what this hardware lacks
            return auto, None
        kinds = [config["device"]["type"] for config in grid.configs]
        for config, kind in zip(grid.configs, kinds, strict=True):
            machines.require_device(config, auto if kind == "auto" else kind)
        for kind in machine.start_errors if "auto" in kinds else ():
            unusable = why_unusable(kind, machine)
            self.progress.say(f"warning: {unusable} This sweep uses the {auto.upper()}.")
        return auto, machine


def _early_warnings(points: Sequence[Point], saved: resume.Saved, recorder: Recorder) -> list[str]:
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
    """Whether every point has an answer, and a ratio if its baseline was measured."""
    records = {result.record.id: result.record for result in results}
    statuses = {key: record.status for key, record in records.items()}
    return all(statuses.get(point.id) in ANSWERS for point in points) and all(
        resume.is_finished(point, records)
        for point in points
        if statuses[point.id] == "ok"
        if point.baseline is None or statuses.get(point.baseline.id) == "ok"
    )
