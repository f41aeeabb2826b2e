"""A sweep's folder. It has one writer, which changes only the files that mlbench wrote."""

import contextlib
import json
import os
import shlex
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from mlbench import __version__
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.results.reading import (
    MANIFEST,
    RECORD,
    NewerFormat,
    is_sweep_folder,
    read_manifest,
    read_record,
)
from mlbench.results.schema import FORMAT_VERSION, Manifest, Record, SweepInfo

LOG = "log.txt"
_LOCK = ".mlbench.lock"
SUMMARY = "summary.csv"
REPORT = "report.html"
SUBDIR = ".hydra"
CONFIG, OVERRIDES = "config.yaml", "overrides.yaml"


@dataclass
class Folder:
    path: Path
    manifest: Manifest  # of the present command
    earlier: Manifest | None  # of the last one
    existed: bool

    def of(self, point_id: str) -> Path:
        return self.path / point_id

    def save(self, record: Record, durable: bool = True) -> None:
        write_json(self.of(record.id) / RECORD, record, durable)

    def save_manifest(self) -> None:
        write_json(self.path / MANIFEST, self.manifest)

    def record(self, point_id: str) -> Record | None:
        """The point's saved record, or None if it has none that can be read."""
        try:
            record = read_record(self.of(point_id) / RECORD)
        except NewerFormat:
            raise
        except UserError:
            return None
        if record.format_version != FORMAT_VERSION:
            raise _of_other_release(self.path, "an earlier mlbench")
        _refuse_mixing(self.path, record.sweep, self.manifest.sweep.predicted)
        return record if record.id == point_id else None

    def records(self) -> dict[str, Record]:
        """Every record that can be read, by id."""
        found = (self.record(path.parent.name) for path in sorted(self.path.glob(f"*/{RECORD}")))
        return {record.id: record for record in found if record}

    def set_aside(self, point_id: str, why: str) -> None:
        """Keep a copy of the point's record, if it has one, under a name that is not loaded."""
        path = self.of(point_id) / RECORD
        with explaining_write_errors(path):
            if path.exists():
                path.with_suffix(f".{why}-{uuid.uuid4().hex[:6]}").write_bytes(path.read_bytes())

    def delete(self, point_id: str) -> None:
        """Delete the point's record, log and config, and its folder if that leaves it empty."""
        with contextlib.suppress(OSError):
            for name in (CONFIG, OVERRIDES):
                (self.of(point_id) / SUBDIR / name).unlink(missing_ok=True)
            (self.of(point_id) / SUBDIR).rmdir()
        with contextlib.suppress(OSError):
            for name in (RECORD, LOG):
                (self.of(point_id) / name).unlink(missing_ok=True)
            self.of(point_id).rmdir()

    def withdraw(self) -> None:
        """Undo the opening, for a command that was refused before it saved any point."""
        if self.earlier:
            return
        with contextlib.suppress(OSError):
            for name in (MANIFEST, _LOCK):
                (self.path / name).unlink(missing_ok=True)
            if not self.existed:
                self.path.rmdir()


@contextlib.contextmanager
def open_folder(
    path: Path | None, argv: list[str] | None, mode: str, predicted: bool = False
) -> Iterator[Folder]:
    """Lock the folder, by default a new one under outputs/. `argv` repeats the command."""
    with explaining_write_errors(path or Path("outputs")):
        existed = path is not None and path.exists()
        path = (path or _new_folder()).absolute()
        path.mkdir(parents=True, exist_ok=True)
        earlier = read_manifest(path) if os.path.lexists(path / MANIFEST) else None
        if earlier is None:
            _refuse_foreign_summaries(path)
        else:
            refuse_other_release(path, earlier)
            _refuse_mixing(path, earlier.sweep, predicted)
        lock = FileLock(path / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another sweep is writing to {path}. Wait for it, or give another hydra.sweep.dir."
            ) from None
    try:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        sweep = SweepInfo(
            id=earlier.sweep.id if earlier else uuid.uuid4().hex,
            started=earlier.sweep.started if earlier else now,
            name=path.name,
            command=None if argv is None else shlex.join(["python", "-m", "mlbench", *argv]),
            mode=mode,
            predicted=predicted,
        )
        manifest = Manifest(sweep=sweep, argv=argv, cwd=os.getcwd(), release=__version__)
        folder = Folder(path, manifest, earlier, existed)
        if earlier is None:  # a used folder keeps its command until the new one is accepted
            folder.save_manifest()
        yield folder
    finally:
        lock.release()


def shown_path(path: Path) -> str:
    """From the working folder, if it lies inside."""
    whole = path.absolute()
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def latest_folder() -> Path:
    """The last one that was written, under outputs/ or directly in the working folder."""
    manifests = [*Path("outputs").glob(f"*/{MANIFEST}"), *Path().glob(f"*/{MANIFEST}")]
    if not (ours := [path for path in manifests if is_sweep_folder(path.parent)]):
        raise UserError("There is no sweep here or under outputs/. Name its folder.")
    return max(ours, key=lambda path: path.stat().st_mtime_ns).parent


def _new_folder() -> Path:
    stem = Path("outputs") / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    stem.parent.mkdir(exist_ok=True)
    path, number = stem, 1
    while True:
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")


def refuse_other_release(path: Path, manifest: Manifest) -> None:
    if manifest.release != __version__:
        raise _of_other_release(path, f"mlbench {manifest.release}", manifest.sweep.command)


def _of_other_release(path: Path, writer: str, command: str | None = None) -> UserError:
    """Another release may measure or name a point otherwise."""
    again = f"run its command in a new folder: {command}" if command else "use a new folder."
    return UserError(
        f"{path} was written by {writer}, so mlbench {__version__} cannot add to it. It still "
        f"opens with mlbench.load and `mlbench report`. To measure it again, {again}"
    )


def _refuse_mixing(path: Path, found: SweepInfo, predicted: bool) -> None:
    """A point's prediction has the id of its measurement, so one would replace the other."""
    if found.predicted != predicted:
        held = "predictions" if found.predicted else "measured points"
        raise UserError(
            f"{path} holds {held}, and predictions and measurements never share a folder. "
            "Give another hydra.sweep.dir: mlbench.load and report read both together."
        )


def _refuse_foreign_summaries(path: Path) -> None:
    clashes = [name for name in (SUMMARY, REPORT) if os.path.lexists(path / name)]
    if clashes:
        raise UserError(
            f"{path} holds a {clashes[0]} that is not a sweep's, and it would be overwritten. "
            "Give another hydra.sweep.dir."
        )


def write_json(path: Path, content: msgspec.Struct, durable: bool = True) -> None:
    # JSON has no infinity, which a config may hold, so that becomes text.
    plain = json.loads(json.dumps(msgspec.to_builtins(content)), parse_constant=str)
    write_text(path, json.dumps(plain, indent=1), durable)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with explaining_write_errors(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {path}: {error.strerror or error}. Make room or allow writing there "
            "and run the command again, or give another hydra.sweep.dir. Saved points are kept."
        ) from error


def write_hydra_files(folder: Path, point: Point) -> None:
    """With `--config-path folder`, the config runs that point again, alone and as it was."""
    config: Any = _escaped(point.config)
    config["rules"] |= {"cpu": [], "gpu": [], "reference": [], "choices": dict(point.choices)}
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / CONFIG, OmegaConf.to_yaml(config), durable=False)
    write_text(folder / OVERRIDES, OmegaConf.to_yaml(list(point.overrides)), durable=False)


def _escaped(value: Any) -> Any:
    """The config is resolved, so a ${ that is left in it is text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
