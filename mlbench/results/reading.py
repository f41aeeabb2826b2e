"""Finding and reading records and manifests. Only the schema decides that a file is damaged."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlbench.core.config import select
from mlbench.core.errors import UserError
from mlbench.core.point import ID_PATTERN
from mlbench.results.migrations import migrated, migrated_manifest
from mlbench.results.schema import FORMAT_VERSION, Manifest, MeasuredRecord, PredictedRecord, Record

RECORD = "result.json"
MANIFEST = "sweep.json"
_RECORD_KEYS = (b'"format_version"', b'"sweep"')  # near the start of every record
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
State = TypeVar("State")


class NewerFormat(UserError):
    """A later release wrote the file."""


class ForeignFile(UserError):
    """The file has the name of one of ours, and another tool's content."""


def read_record(path: Path) -> Record:
    if is_foreign_record(path):
        raise ForeignFile(f"{path} is not an mlbench record. Give a {RECORD} that a sweep wrote.")
    content = migrated(_read_json(path))
    try:
        record = msgspec.convert(content, _schema(content))
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    # The schema has checked the keys that it knows, and dropped those that the user added.
    record.config = content["config"]
    return record


def _schema(content: dict[str, Any]) -> type[Record]:
    if content.get("status") != "ok":
        return Record
    return PredictedRecord if select(content, "sweep.predicted") is True else MeasuredRecord


def is_foreign_record(path: Path) -> bool:
    """Whether the file is outside any point's folder, and does not look like a record either."""
    if ID_PATTERN.fullmatch(path.absolute().parent.name):
        return False
    try:
        content = path.read_bytes()
    except IsADirectoryError:
        return True
    except OSError:
        return False  # it may be ours, so reading it must report the error
    # The text is searched, not parsed: ours may be cut short, and another tool's need not be JSON.
    return not all(key in content for key in _RECORD_KEYS)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} has no {MANIFEST}. Give the folder that the sweep printed.")
    try:
        return msgspec.convert(migrated_manifest(_read_json(path)), Manifest)
    except NewerFormat:
        raise
    except (UserError, msgspec.ValidationError) as error:
        raise UserError(
            f"{path} is another tool's, or is damaged. Use another folder. If a sweep did write "
            "it, delete it with summary.csv and report.html, and run that sweep's command again."
        ) from error


def manifest_in(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except UserError:  # a record can be read alone
        return None


def state_in(manifest: Manifest | None, mode: str, shape: type[State]) -> State | None:
    """What that mode has saved. If it cannot be read, the points still open as a plain sweep."""
    if manifest is None or manifest.sweep.mode != mode:
        return None
    try:
        return msgspec.convert(manifest.state, shape)
    except msgspec.ValidationError:
        return None


def is_sweep_folder(folder: Path) -> bool:
    """Whether it holds our manifest, which makes the summaries in it ours too."""
    return manifest_in(folder) is not None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} is damaged: {cause}.") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise UserError(f"{path} is damaged: it has no format_version.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this mlbench reads up to {FORMAT_VERSION}. "
            "Upgrade mlbench."
        )
    return content


def record_files(paths: Iterable[Paths]) -> Iterator[Path]:
    """Each file that is given, and the records at any depth in each folder."""
    for item in paths:
        if not isinstance(item, str | os.PathLike):
            yield from record_files(item)
        elif (path := Path(item).expanduser()).is_file():
            yield path
        elif not path.is_dir():
            raise UserError(f"{path} does not exist. Give a sweep's folder, or a {RECORD}.")
        elif files := _ours(path.rglob(RECORD)):
            yield from files
        elif not empty_sweeps(path):
            raise UserError(
                f"{path} holds no {RECORD} of mlbench's. Give a folder that a sweep wrote."
            )


def own_record_files(folder: Path) -> list[Path]:
    """The records of one sweep's folder, without those of any sweep inside it."""
    return _ours(folder.glob(f"*/{RECORD}"))


def empty_sweeps(path: Path) -> list[Path]:
    """The folders, at any depth, of sweeps that stopped before they saved a point."""
    folders = sorted(manifest.parent for manifest in path.rglob(MANIFEST))
    return [one for one in folders if is_sweep_folder(one) and not own_record_files(one)]


def _ours(files: Iterable[Path]) -> list[Path]:
    return sorted(file for file in files if not is_foreign_record(file))
