"""The `overlay` guard: a private view of the disk in which every write lands in a scratch folder.

All mounts become read-only, and an overlay then covers each place where a script may write. An
overlay cannot cover a folder that has mounts below it, so such a folder is covered child by child.
"""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import stat
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlbench.launch.linux import call

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_WORKING_FOLDER, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
# Beyond these, as in a /home of thousands, only the way to the user's own folders is covered.
_MOST_CHILDREN, _DEEPEST = 64, 4
_LARGEST_COPY = 16 * 2**20


def enter(layers: Path, shared: Path, network: bool) -> None:
    """Put this process in the view. Its writes go to `layers`, but those in `shared` are real."""
    is_root = _unshare(_NEW_MOUNTS | (0 if network else _NEW_NETWORK))
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    view, real_shared = _View(layers, is_root), _held(shared)
    view.cover(Path("/"))
    view.cover_shared_memory()
    if not network:
        _keep_loopback(view.new_folder())
    view.bind(real_shared, shared)
    _set_mount("/", _AT_RECURSIVE, add=_READ_ONLY)
    for place in [Path("/proc"), *view.writable]:  # CUDA names its threads through /proc
        _set_mount(place, 0, remove=_READ_ONLY)
    if view.failure and not any(map(Path.cwd().is_relative_to, view.writable)):
        raise view.failure


def _unshare(namespaces: int) -> bool:
    """Returns whether it needed no user namespace, in which other owners' files lose their ids."""
    user, group = os.geteuid(), os.getegid()
    with contextlib.suppress(PermissionError):
        call("unshare", namespaces)
        return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    call("unshare", namespaces | _NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


class _View:
    def __init__(self, layers: Path, is_root: bool) -> None:
        self.writable: list[Path] = []
        self.failure: OSError | None = None
        self._layers = _held(layers)
        self._options = "redirect_dir=on" if is_root else "userxattr"
        self._mounts = _mount_points()
        own = (Path.cwd(), os.path.expanduser("~"), tempfile.gettempdir())
        self._own = [Path(os.path.realpath(folder)) for folder in own]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._layers))

    def bind(self, source: Path, target: Path) -> None:
        call("mount", source, target, None, _BIND, None)
        self.writable.append(target)

    def cover(self, folder: Path) -> None:
        """What cannot be covered stays read-only."""
        try:
            if not any(folder in mount.parents for mount in self._mounts):
                self._overlay(folder, self.new_folder())
                return
            entries = list(os.scandir(folder))
            if folder in self._own and folder != folder.parent:
                self._rebuild(folder, entries)
        except OSError as error:
            self.failure = error
            return
        is_near = len(entries) <= _MOST_CHILDREN and len(folder.parts) <= _DEEPEST
        is_own = any(folder.is_relative_to(own) for own in self._own if own != own.parent)
        for entry in entries:
            child = Path(entry.path)
            is_wanted = is_near or is_own or self._own_below(child)
            if entry.is_dir(follow_symlinks=False):
                if is_wanted and child not in _KERNELS_OWN:
                    self.cover(child)
            elif child.is_socket() and not child.is_symlink():  # such as Docker's, a way out
                call("mount", os.devnull, child, None, _BIND, None)

    def cover_shared_memory(self) -> None:
        """In memory, and as large as the real one, since loaders pass their batches through it."""
        if _SHARED_MEMORY.is_dir():
            layer, size = self.new_folder(), shutil.disk_usage(_SHARED_MEMORY).total
            call("mount", "tmpfs", layer, "tmpfs", 0, f"size={size}")
            self._overlay(_SHARED_MEMORY.resolve(), layer)

    def _own_below(self, folder: Path) -> list[Path]:
        return [own for own in self._own if own.is_relative_to(folder)]

    def _overlay(self, folder: Path, layer: Path) -> None:
        upper, work = layer / "upper", layer / "work"
        work.mkdir()
        # Made now, since without root the overlay cannot copy a folder that another user owns.
        ways = {way for own in self._own_below(folder) for way in (own, *own.parents)}
        for way in sorted({folder, *(way for way in ways if way.is_relative_to(folder))}):
            if way.is_dir():
                (upper / way.relative_to(folder)).mkdir()
                (upper / way.relative_to(folder)).chmod(way.stat().st_mode | stat.S_IRWXU)
        options = f"lowerdir={_held(folder)},upperdir={upper},workdir={work},{self._options}"
        call("mount", "overlay", folder, "overlay", 0, options)
        self.writable.append(folder)

    def _rebuild(self, folder: Path, entries: Sequence[os.DirEntry[str]]) -> None:
        """Put a copy of the folder's top level in its place, with the folders below as they are."""
        real, copy, mounted = _held(folder), self.new_folder(), []
        for entry in entries:
            is_small = entry.is_file() and entry.stat().st_size <= _LARGEST_COPY
            if entry.is_symlink() or (is_small and os.access(entry, os.R_OK)):
                shutil.copy2(entry, copy, follow_symlinks=False)
            else:
                place = copy / entry.name
                place.mkdir() if entry.is_dir() else place.touch()
                mounted.append(entry.name)
        self.bind(copy, folder)
        for name in mounted:
            call("mount", real / name, folder / name, None, _BIND | _RECURSIVE, None)


def _held(folder: Path) -> Path:
    """A name for the folder that still leads there once it is covered, and needs no escaping."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _mount_points() -> list[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = [line.split(b" ")[4] for line in lines]
    plain = [re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), e) for e in escaped]
    return [Path(os.fsdecode(path)) for path in plain]


def _set_mount(place: str | Path, flags: int, add: int = 0, remove: int = 0) -> None:
    change = struct.pack("4Q", add, remove, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_WORKING_FOLDER, place, flags, change, len(change))


def _keep_loopback(folder: Path) -> None:
    """Ranks talk over it, and torchrun finds them by this machine's name."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    hosts, own = Path("/etc/hosts"), folder / "hosts"
    if hosts.exists():
        own.write_bytes(f"127.0.0.1 {socket.gethostname()}\n".encode() + hosts.read_bytes())
        call("mount", own, hosts, None, _BIND, None)
