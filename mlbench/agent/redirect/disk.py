"""The disk as it really is. Functions in `os` are replaced, and those in `posix` are not."""

import errno
import fcntl
import os
import posix
import stat
import sys
from collections.abc import Callable

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def status(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def kind(path: str) -> int | None:
    """`stat.S_IFDIR` or the like, without following a link. None if nothing is there."""
    found = status(path)
    return None if found is None else stat.S_IFMT(found.st_mode)


def is_folder(path: str) -> bool:
    return kind(path) == stat.S_IFDIR


def is_link(path: str) -> bool:
    try:
        return kind(path) == stat.S_IFLNK
    except (OSError, ValueError):  # the script's own call is left to report a bad path
        return False


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def make_folders(path: str) -> None:
    if is_folder(path):
        return
    make_folders(os.path.dirname(path))
    try:
        posix.mkdir(path)
    except FileExistsError:
        if not is_folder(path):  # otherwise another process has just made it
            raise


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    posix.fstat(descriptor)  # for the usual error when it is closed
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def copy_file(source: str, target: str) -> None:
    """Copy the bytes and times. The owner may always write to the copy."""
    found = posix.stat(source)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with (
        open(posix.open(source, os.O_RDONLY), "rb") as reader,
        open(posix.open(target, flags, stat.S_IMODE(found.st_mode) | 0o600), "wb") as writer,
    ):
        while chunk := reader.read(2**20):
            writer.write(chunk)
    posix.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


def failure(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


MOST_LINKS = 40  # as on Linux


def is_system(path: str) -> bool:
    """Files in /dev/shm are ordinary ones, and may be checkpoints."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not is_within(path, "/dev/shm")


def follow_links(absolute: str, last: bool = True, locate: Callable[[str], str] = str) -> str:
    """Like `realpath`. `last` follows the final name too, and `locate` finds a path on the"""
    reached, links = "/", 0
    names = _names(absolute)
    while names:
        name = names.pop(0)
        if name == "..":
            reached = os.path.dirname(reached)
            continue
        path = os.path.join(reached, name)
        if is_system(path):
            return os.path.normpath(os.path.join(path, *names))
        located = locate(path)
        if (names or last) and kind(located) == stat.S_IFLNK:
            links += 1
            if links > MOST_LINKS:
                raise failure(errno.ELOOP, absolute)
            target = posix.readlink(located)
            names = _names(target) + names
            if target.startswith("/"):
                reached = "/"
        else:
            reached = path
    return reached


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]
