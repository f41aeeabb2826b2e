"""A copy-on-write view of the disk. Its state is in files, so that child processes share it.

What the script writes to /a/b is kept at ROOT/new/a/b. When it deletes one of the user's files, a
marker in ROOT/gone hides that path. Methods take paths from `resolve`, unless they say otherwise.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import posix
import stat
import zlib
from typing import Any

from mlbench.agent.redirect import disk
from mlbench.agent.redirect.disk import follow_links, is_system

NAME_SLOTS = 2**20
ANY_ORIGINAL = "/"  # no file has this name. Its flag says that one of the user's has changed
LARGEST_COPY = 4 * 2**30


class View:
    """`scratch` is the one folder that may really be written to. `root` is inside it."""

    def __init__(self, root: str, scratch: str) -> None:
        self.root, self._scratch = root, scratch
        self._new, self._gone = f"{root}/new", f"{root}/gone"
        disk.make_folders(self._new)
        disk.make_folders(self._gone)
        # A flag for the hash of each changed name, so that most reads need no extra system call.
        with open(f"{root}/names", "a+b") as flags:
            flags.truncate(NAME_SLOTS)
            self._changed_names = mmap.mmap(flags.fileno(), NAME_SLOTS)
        self.note_working_folder()

    def as_seen(self, real: str) -> str:
        """The name that the script knows a path on the disk by."""
        if disk.is_within(real, self._new):
            return real.removeprefix(self._new) or "/"
        return real

    def resolve(self, given: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """The absolute path, free of links, for one as the script gives it."""
        path = os.fsdecode(given)
        if not path:
            raise disk.failure(errno.ENOENT, path)
        if not path.startswith("/"):
            path = os.path.join(posix.getcwd() if dir_fd is None else disk.path_of(dir_fd), path)
        return follow_links(self.as_seen(path), follow or path.endswith("/"), self.locate)

    def may_differ(self, given: Any) -> bool:
        """False if reading this path, as the script gives it, needs no redirection."""
        path = os.fsdecode(given)
        if self._working_in_new_folder and not path.startswith("/"):
            return True
        if any(map(self._is_changed, path.split("/"))):
            return True
        # The user's own link may lead to a changed file of another name.
        return self._is_changed(ANY_ORIGINAL) and disk.is_link(path)

    def note_change(self, path: str) -> None:
        self._changed_names[_slot(os.path.basename(path))] = 1
        if disk.kind(path) is not None:
            self._changed_names[_slot(ANY_ORIGINAL)] = 1

    def note_working_folder(self) -> None:
        self._working_in_new_folder = disk.is_within(posix.getcwd(), self._new)

    def locate(self, path: str) -> str:
        """Where to read the path from. If it does not exist, neither does the result."""
        copy = self._new + path
        if self._is_hidden(path):
            return copy
        kind = disk.kind(copy)
        if kind is None or (kind == stat.S_IFDIR and disk.is_folder(path)):
            return path
        return copy

    def kind(self, path: str) -> int | None:
        return disk.kind(self.locate(path))

    def entries(self, folder: str) -> list[str]:
        located, copy = self.locate(folder), self._new + folder
        names = posix.listdir(located)
        if located == copy or not disk.is_folder(copy):
            return names
        kept = [name for name in names if not self._has_marker(os.path.join(folder, name), name)]
        return list(dict.fromkeys(kept + posix.listdir(copy)))

    def is_untouched(self, folder: str) -> bool:
        """Whether the folder's entries on the disk are the ones that the script should see."""
        return self.locate(folder) == folder and disk.kind(self._new + folder) is None

    def is_direct(self, path: str) -> bool:
        """Whether changes to this path go to the disk itself."""
        if self.locate(path) != path or not self._is_writable(path):
            return False
        folder = os.path.dirname(path)
        return self.locate(folder) == folder

    def for_creating(self, path: str) -> str:
        """Where to make a file, link or folder that must not exist yet."""
        if self.kind(path) is not None:
            raise disk.failure(errno.EEXIST, path)
        return self._place_for(path)

    def for_writing(self, path: str, call: str, keep: bool) -> str:
        """Where to write the file. With `keep`, it is there with its present contents."""
        located = self.locate(path)
        kind = disk.kind(located)
        if kind == stat.S_IFDIR:
            raise disk.failure(errno.EISDIR, path)
        if kind not in (None, stat.S_IFREG):
            return located  # a pipe or a device has no contents to lose
        target = self._place_for(path)
        if kind is not None and target != located:
            if keep:
                self._check_size(path, call)
                self._copy(path, target)
            else:
                posix.close(posix.open(target, os.O_WRONLY | os.O_CREAT, 0o666))
        return target

    def folder_for_writing(self, folder: str) -> str:
        """Where to make files in this folder. Call `note_change` for each of them."""
        return os.path.dirname(self._place_for(f"{folder}/any file"))

    def is_original(self, path: str) -> bool:
        """Whether the script sees one of the user's own entries here."""
        is_real = self.locate(path) == path and disk.kind(path) is not None
        return is_real and not self._is_writable(path)

    def remove(self, path: str, folder: bool) -> None:
        kind = self.kind(path)
        if kind is None:
            raise disk.failure(errno.ENOENT, path)
        if folder != (kind == stat.S_IFDIR):
            raise disk.failure(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.entries(path):
            raise disk.failure(errno.ENOTEMPTY, path)
        delete = posix.rmdir if folder else posix.unlink
        if self.is_direct(path) and not (folder and posix.listdir(path)):
            delete(path)
        else:
            self._hide(path)
        with contextlib.suppress(FileNotFoundError):
            delete(self._new + path)

    def rename(self, source: str, destination: str) -> None:
        kind, replaced = self.kind(source), self.kind(destination)
        if kind is None:
            raise disk.failure(errno.ENOENT, source)
        if source == destination:
            return
        if disk.is_within(destination, source):
            raise disk.failure(errno.EINVAL, destination)
        is_folder = kind == stat.S_IFDIR
        if replaced is not None and (is_folder or replaced == stat.S_IFDIR):
            self.remove(destination, is_folder)  # fails where the rename would
        target = self._place_for(destination)
        if self.is_original(source):
            self._check_size(source, "a rename")
        else:
            located = self.locate(source)
            try:
                posix.rename(located, target)
            except OSError as error:
                if error.errno != errno.EXDEV:  # the scratch folder may be on another disk
                    raise
            else:
                self._hide(source)
                return
        self._copy(source, target)
        self._remove_tree(source)

    def link(self, source: str, destination: str) -> None:
        target = self.for_creating(destination)
        located = self.locate(source)
        in_view = located != source and target != destination
        if in_view or (self.is_direct(source) and target == destination):
            posix.link(located, target, follow_symlinks=False)
        else:  # a write through a real link would reach the user's file
            self._check_size(source, "os.link")
            self._copy(source, target)

    def _is_writable(self, path: str) -> bool:
        return is_system(path) or disk.is_within(path, self._scratch)

    def _place_for(self, path: str) -> str:
        if self.is_direct(path):
            return path
        folder = os.path.dirname(path)
        kind = self.kind(folder)
        if kind != stat.S_IFDIR:
            raise disk.failure(errno.ENOENT if kind is None else errno.ENOTDIR, path)
        disk.make_folders(self._new + folder)
        self.note_change(path)
        return self._new + path

    def _copy(self, path: str, target: str) -> None:
        located = self.locate(path)
        kind = disk.kind(located)
        self.note_change(self.as_seen(target))
        if kind == stat.S_IFDIR:
            posix.mkdir(target)
            for name in self.entries(path):
                self._copy(f"{path}/{name}", f"{target}/{name}")
            return
        partial = f"{self.root}/copy-{os.urandom(8).hex()}"  # no reader sees half a file
        if kind == stat.S_IFLNK:
            posix.symlink(posix.readlink(located), partial)
        elif kind == stat.S_IFREG:
            disk.copy_file(located, partial)
        else:
            raise disk.failure(errno.EPERM, path)  # a pipe, socket or device cannot be copied
        posix.rename(partial, target)

    def _remove_tree(self, path: str) -> None:
        is_folder = self.kind(path) == stat.S_IFDIR
        if is_folder:
            for name in self.entries(path):
                self._remove_tree(f"{path}/{name}")
        self.remove(path, is_folder)

    def _size(self, path: str) -> int:
        if self.kind(path) == stat.S_IFDIR:
            return sum(self._size(f"{path}/{name}") for name in self.entries(path))
        return posix.lstat(self.locate(path)).st_size

    def _check_size(self, path: str, call: str) -> None:
        space = posix.statvfs(self._new)
        limit = min(LARGEST_COPY, space.f_bavail * space.f_frsize // 2)
        size = self._size(path)
        if size > limit:
            why = f"that would take {size / 2**30:.1f} GiB, and {limit / 2**30:.1f} is the limit"
            raise OSError(errno.EFBIG, f"{call} needs a copy of the file, and {why}", path)

    def _is_changed(self, name: str) -> bool:
        return self._changed_names[_slot(name)] == 1

    def _marker(self, path: str) -> str:
        return f"{self._gone}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _has_marker(self, path: str, name: str) -> bool:
        return self._is_changed(name) and disk.kind(self._marker(path)) is not None

    def _hide(self, path: str) -> None:
        if disk.kind(path) is not None:
            disk.make_folders(self._new + os.path.dirname(path))  # for `is_untouched`
            self.note_change(path)
            posix.close(posix.open(self._marker(path), os.O_WRONLY | os.O_CREAT, 0o600))

    def _is_hidden(self, path: str) -> bool:
        while path:
            folder, _, name = path.rpartition("/")
            if self._has_marker(path, name):
                return True
            path = folder
        return False


def _slot(name: str) -> int:
    """Not `hash`, which differs from one Python process to the next."""
    return zlib.crc32(name.encode(errors="surrogatepass")) % NAME_SLOTS
