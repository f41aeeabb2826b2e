"""What tells one state of the user's uncommitted files from another."""

import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from mlbench.launch.git import listed
from mlbench.results.folder import MANIFEST

_LARGEST_READ = 2**20  # bytes. A larger file is known by its size and time
_HALF = 32  # hexadecimal digits


def digest(root: Path) -> str:
    """Its first half is of the tracked files, and its second of the new ones."""
    return _tracked_digest(root) + _digest(root, new_files(root))


def has_same_tracked_files(root: Path, earlier_digest: str) -> bool:
    """A new file may be only the log of the sweep that is being asked about."""
    return earlier_digest.startswith(_tracked_digest(root))


def changed_files(root: Path, commit: str | None, other: str | None) -> set[str]:
    """Those that differ between two commits. None stands for the worktree."""
    commits = list(filter(None, (commit, other)))
    if not commits:
        return set()
    names = listed(root, "diff", "--name-only", "--no-renames", "--no-ext-diff", *commits, "--")
    return {*names, *(new_files(root) if len(commits) == 1 else ())}


def ignored(root: Path, names: Iterable[str]) -> list[str]:
    paths = [f":(literal){name}" for name in names]
    options = ("--others", "--ignored", "--exclude-standard", "--")
    return listed(root, "ls-files", *options, *paths) if paths else []


def new_files(root: Path) -> list[str]:
    """Those that git neither tracks nor ignores, apart from results, caches and environments."""
    names = listed(root, "ls-files", "--others", "--exclude-standard")
    marks = (MANIFEST, "pyvenv.cfg")
    folders = {os.path.dirname(name) for name in names if os.path.basename(name) in marks}
    left_out = tuple(f"{folder}/" for folder in folders if folder)
    return [name for name in names if not name.startswith(left_out) and "__pycache__" not in name]


def _tracked_digest(root: Path) -> str:
    return _digest(root, listed(root, "ls-files", "--recurse-submodules"))


def _digest(root: Path, names: Iterable[str]) -> str:
    whole = hashlib.sha256()
    for name in sorted(names):
        try:
            whole.update(os.fsencode(name) + b"\0" + _content(root / name) + b"\0")
        except OSError:  # it has been deleted
            continue
    return whole.hexdigest()[:_HALF]


def _content(path: Path) -> bytes:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(path.readlink())
    if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_READ:
        return path.read_bytes()
    return f"{status.st_size} {status.st_mtime_ns}".encode()
