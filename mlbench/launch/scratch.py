"""A sweep's temporary folder, which goes however the sweep ends."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK, _SHARED = "mlbench-", "scratch.lock", "s"  # the last is in sockets' paths
# An overlay leaves folders that even their owner may not enter.
_REMOVE = 'chmod -R u+rwX "$0"; rm -rf "$0"'


class Scratch:
    """A shell deletes it once every process that holds `lifeline` has ended."""

    def __init__(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._lock = FileLock(self._root / _LOCK)
        self._lock.acquire()
        self.shared = self._root / _SHARED  # the one place where a guarded command really writes
        self.shared.mkdir()  # only once it is locked, or another sweep would clear it
        waiting, self.lifeline = os.pipe()
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; sleep 1; {_REMOVE}", self._root],
            stdin=waiting,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(waiting)

    def new_folder(self) -> Path:
        """One that no guarded command can write to."""
        return Path(tempfile.mkdtemp(dir=self._root))

    def close(self) -> None:
        remove(self._root)
        self._shell.kill()
        self._shell.wait()
        os.close(self.lifeline)
        self._lock.release()


def remove(folder: Path) -> None:
    subprocess.run(["/bin/sh", "-c", _REMOVE, folder], capture_output=True, start_new_session=True)


def has_elsewhere(name: str) -> bool:
    """Whether a sweep of this user's has a file of that name in its shared folder."""
    return any((root / _SHARED / name).exists() for root in _own_roots())


def clear_abandoned() -> None:
    """Delete the folders that no living process holds, as after a cluster job's end."""
    for root in _own_roots():
        with contextlib.suppress(OSError), FileLock(root / _LOCK, timeout=0):  # it is held
            remove(root)


def _own_roots() -> Iterator[Path]:
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}????????"):
        with contextlib.suppress(OSError):
            is_own = root.lstat().st_uid == os.getuid() and not root.is_symlink()
            if is_own and (root / _LOCK).exists() and (root / _SHARED).is_dir():
                yield root
