"""Python's file functions, rewritten to go through the view. The rest are built on these."""

import builtins
import errno
import io
import os
from collections.abc import Callable, Iterable
from typing import Any, Self

from mlbench.agent.patching import Patcher, Wrapper
from mlbench.agent.redirect import disk
from mlbench.agent.redirect.view import View

Call = Callable[..., Any]

READERS = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr")
LINK_READERS = ("lstat", "readlink")
CREATORS = ("mkdir", "mkfifo", "mknod")
ATTRIBUTE_SETTERS = ("chmod", "chown", "utime", "setxattr", "removexattr", "chflags")
LINK_ATTRIBUTE_SETTERS = ("lchmod", "lchown", "lchflags")
CAPABILITIES = (
    os.supports_dir_fd,
    os.supports_fd,
    os.supports_follow_symlinks,
    os.supports_effective_ids,
)


class FileCalls:
    """Each method takes the original function, and then the script's arguments."""

    def __init__(self, view: View) -> None:
        self._view = view

    def patch(self, patcher: Patcher) -> None:
        wrappers: dict[str, Wrapper] = {
            **dict.fromkeys(READERS + LINK_READERS, self._read),
            **dict.fromkeys(CREATORS, self._create),
            **dict.fromkeys(ATTRIBUTE_SETTERS + LINK_ATTRIBUTE_SETTERS, self._set_attribute),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("getcwd", "getcwdb"), self._getcwd),
            **dict.fromkeys(("chdir", "fchdir"), self._chdir),
            "open": self._os_open,
            "truncate": self._truncate,
            "link": self._link,
            "symlink": self._symlink,
            "listdir": self._listdir,
            "scandir": self._scandir,
        }
        for name, wrapper in wrappers.items():
            if hasattr(os, name):
                original = getattr(os, name)
                patcher.wrap(os, name, wrapper)
                for functions in CAPABILITIES:
                    if original in functions:
                        functions.add(getattr(os, name))
        patcher.wrap(io, "open", self._open)
        builtins.open = io.open

    def _open(
        self,
        original: Call,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Call | None = None,
    ) -> Any:
        arguments = (file, mode, buffering, encoding, errors, newline, closefd)
        if not _is_path(file) or (mode in ("r", "rb") and not self._view.may_differ(file)):
            return original(*arguments, opener)
        # With an opener, the file object keeps the name that the script gave.
        return original(*arguments, opener or _opener)

    def _os_open(
        self, original: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        view = self._view
        writes = flags & disk.WRITE_FLAGS
        if not writes and dir_fd is None and not view.may_differ(path):
            return original(path, flags, mode)
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        resolved = view.resolve(path, dir_fd, not (exclusive or flags & os.O_NOFOLLOW))
        if not writes or view.is_direct(resolved):
            target = view.locate(resolved)
        elif exclusive:
            target = view.for_creating(resolved)
        elif _is_unnamed(flags):
            target = view.root
        elif not flags & os.O_CREAT and view.kind(resolved) is None:
            raise disk.failure(errno.ENOENT, path)
        else:
            target = view.for_writing(resolved, "open", keep=not flags & os.O_TRUNC)
        return original(target, flags, mode)

    def _read(self, original: Call, path: Any, *args: Any, **options: Any) -> Any:
        view = self._view
        if not _is_path(path) or not (options.get("dir_fd") or view.may_differ(path)):
            return original(path, *args, **options)
        follow = options.get("follow_symlinks", original.__name__ not in LINK_READERS)
        try:
            located = view.locate(view.resolve(path, options.pop("dir_fd", None), follow))
        except OSError:
            if original.__name__ == "access":
                return False
            raise
        return original(_like(path, located), *args, **options)

    def _create(
        self, original: Call, path: Any, *args: Any, dir_fd: int | None = None, **options: Any
    ) -> None:
        resolved = self._view.resolve(path, dir_fd, follow=False)
        original(self._view.for_creating(resolved), *args, **options)

    def _set_attribute(
        self, original: Call, path: Any, *args: Any, dir_fd: int | None = None, **options: Any
    ) -> None:
        view = self._view
        if isinstance(path, int):
            if not view.is_original(disk.path_of(path)):
                original(path, *args, **options)
            return
        follow = options.get("follow_symlinks", original.__name__ not in LINK_ATTRIBUTE_SETTERS)
        resolved = view.resolve(path, dir_fd, follow)
        # The user's own entry is left as it is: a new mode or time is not worth a copy.
        if not view.is_original(resolved):
            if view.kind(resolved) is None:
                raise disk.failure(errno.ENOENT, path)
            original(view.locate(resolved), *args, **options)

    def _truncate(self, original: Call, path: Any, length: int) -> None:
        if not isinstance(path, int):
            path = self._view.for_writing(self._view.resolve(path), "os.truncate", length > 0)
        original(path, length)

    def _remove(self, original: Call, path: Any, *, dir_fd: int | None = None) -> None:
        resolved = self._view.resolve(path, dir_fd, follow=False)
        self._view.remove(resolved, folder=original.__name__ == "rmdir")

    def _rename(
        self,
        original: Call,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        resolve = self._view.resolve
        self._view.rename(resolve(src, src_dir_fd, False), resolve(dst, dst_dir_fd, False))

    def _link(
        self,
        original: Call,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        source = self._view.resolve(src, src_dir_fd, follow_symlinks)
        self._view.link(source, self._view.resolve(dst, dst_dir_fd, follow=False))

    def _symlink(
        self,
        original: Call,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        original(src, self._view.for_creating(self._view.resolve(dst, dir_fd, follow=False)))

    def _getcwd(self, original: Call) -> Any:
        real = original()
        return _like(real, self._view.as_seen(os.fsdecode(real)))

    def _chdir(self, original: Call, path: Any) -> None:
        if not isinstance(path, int):
            path = self._view.locate(self._view.resolve(path))
        original(path)
        self._view.note_working_folder()

    def _listdir(self, original: Call, path: Any = None) -> Any:
        folder = self._folder(path)
        if self._view.is_untouched(folder):
            return original(path if isinstance(path, int) else _like(path, folder))
        return [_like(path, name) for name in self._view.entries(folder)]

    def _scandir(self, original: Call, path: Any = None) -> Any:
        view, folder = self._view, self._folder(path)
        given = "." if path is None else path
        if view.is_untouched(folder) and not (_is_path(given) and view.may_differ(given)):
            return original(path)
        prefix = "" if isinstance(given, int) else os.fsdecode(given)
        return Listing(
            Entry(_like(path, name), _like(path, os.path.join(prefix, name)), f"{folder}/{name}")
            for name in view.entries(folder)
        )

    def _folder(self, path: Any) -> str:
        if isinstance(path, int):
            return self._view.resolve(".", path)
        return self._view.resolve("." if path is None else path)


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _is_unnamed(flags: int) -> bool:
    return hasattr(os, "O_TMPFILE") and flags & os.O_TMPFILE == os.O_TMPFILE


def _like(given: Any, path: str) -> Any:
    """A call that is given bytes answers in bytes."""
    return os.fsencode(path) if isinstance(given, bytes) else path


class Entry:
    """An `os.DirEntry` that asks through the view."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())


class Listing:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
