"""Starting a point's workers: configured, capped, on unchanged code, with an `oom` explained."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from mlbench.core.point import Point
from mlbench.core.protocol import Configure, Epoch, Failure, ListImports, SourceFile
from mlbench.engine import capacity
from mlbench.engine.measurement import Measurement
from mlbench.launch import host
from mlbench.launch.launcher import AnyWorker, Launcher
from mlbench.results.folder import LOG


class SourceWatch:
    """`known` are the files as the plan, and the rows that are already saved, had them."""

    def __init__(self, known: Iterable[SourceFile]) -> None:
        self._digests = {file.path: file.digest for file in known}

    def verify(self, worker: AnyWorker, measurement: Measurement) -> None:
        """Note what the worker has imported, and fail its point if a file has changed."""
        imports = worker.ask(ListImports(measurement.point.target))
        measurement.loaded |= set(imports.loaded)
        measurement.opened |= set(imports.opened)
        for module, file in imports.files.items():
            if file.path not in self._digests and module in imports.just_written:
                continue  # generated as it ran, or edited too late to tell which version ran
            if self._digests.setdefault(file.path, file.digest) != file.digest:
                raise Failure(
                    "error",
                    f"{file.path} changed during the sweep, so this point would have run other "
                    "code than the rest. Undo the edit and resume, or use a new folder.",
                )
            measurement.imports[module] = file


class Kept(NamedTuple):
    """A probe's worker, stopped until it serves in the first set."""

    worker: AnyWorker
    stack: ExitStack  # ends it


class Starter:
    def __init__(self, launcher: Launcher, memory: capacity.Capacity, sources: SourceWatch) -> None:
        self.launcher, self.capacity, self.sources = launcher, memory, sources
        self.kept: dict[Measurement, Kept] = {}

    def scratch(self, point: Point) -> Path:
        """A temporary folder that the point's workers share."""
        return self.launcher.scratch / point.id

    def launch(self, measurement: Measurement, short_epoch: Epoch | None = None) -> AnyWorker:
        launch = self.launcher.launch_of(measurement.point.config)
        if short_epoch:
            launch = launch.with_short_epoch(short_epoch)
        return self.launcher.start(launch, measurement.folder / LOG)

    @contextmanager
    def configured(self, worker: AnyWorker, measurement: Measurement) -> Iterator[AnyWorker]:
        """The worker, set up for its point and ready to build."""
        point = measurement.point
        host_memory, device_memory = host.memory(), None
        cache = str(self.scratch(point) / "compiled")
        try:
            with worker:
                cap = worker.cap = int(host.CAP_SHARE * host_memory.free)
                configure = Configure(
                    point.config, point.code.pickled, cache, cap, host_memory.free
                )
                configure.watching = measurement.watching
                device_memory = worker.ask(configure)
                device_memory = device_memory or self.capacity.memory_of(point)
                worker.set_startup_aside()
                worker.cap = capacity.host_cap(point, host.memory())
                with self.capacity.occupied(point, device_memory):
                    yield worker
        except Failure as failure:
            if failure.status == "oom":
                oom = capacity.explain_oom(failure, point, host_memory, device_memory)
                raise (oom if failure.rank is None else oom.of_rank(failure.rank)) from None
            raise

    def is_kept(self, measurement: Measurement) -> bool:
        return measurement in self.kept

    def take_kept(self, measurement: Measurement) -> Kept | None:
        return self.kept.pop(measurement, None)

    def end_kept(self, *measurements: Measurement) -> None:
        """End the kept workers of these points, or of all."""
        for measurement in measurements or list(self.kept):
            if kept := self.take_kept(measurement):
                kept.stack.close()
