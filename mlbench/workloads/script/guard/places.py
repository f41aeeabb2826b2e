"""Where the overlay lives, and the few places that a script may really write to."""

import functools
import os
import posix
import tempfile
from dataclasses import dataclass

from mlbench.core.protocol import GROUP_VARIABLE
from mlbench.workloads.script.guard import disk
from mlbench.workloads.script.guard.links import follow_links, is_system

# The hub's cache is often set to a general data folder, so only its own entries count.
HUB_ENTRIES = ("models--", "datasets--", "spaces--", "kernels--", ".locks", "blobs")


@dataclass(frozen=True)
class Places:
    root: str  # this worker's own folder, which its ranks share
    temp: str  # for temporary files that have no folder named
    scratch: tuple[str, ...]
    system_temp: str
    project: str
    started_ns: int  # by the file system's clock

    @classmethod
    def for_this_worker(cls) -> "Places":
        compiled = os.path.realpath(
            os.environ.get("TORCHINDUCTOR_CACHE_DIR") or tempfile.mkdtemp(prefix="mlbench-")
        )
        os.makedirs(compiled, exist_ok=True)
        # A worker's compile cache is SERVER/POINT/compiled, and the fork server deletes SERVER.
        point = os.path.dirname(compiled)
        server = os.path.dirname(point)
        if compiled.endswith("/compiled") and os.path.basename(server).startswith("mlbench-"):
            if group := os.environ.get(GROUP_VARIABLE):  # a rank may read what another has saved
                root = f"{point}/files-of-{group}"
                os.makedirs(root, exist_ok=True)
            else:
                root = tempfile.mkdtemp(prefix="files-", dir=point)
            temp = server  # multiprocessing puts sockets here, whose paths must be short
        else:
            root = temp = tempfile.mkdtemp(prefix="files-", dir=compiled)
        system_temp = os.path.realpath(tempfile.gettempdir())
        started_ns = os.stat(root).st_ctime_ns
        return cls(root, temp, (temp, compiled), system_temp, os.getcwd(), started_ns)

    def is_writable(self, path: str) -> bool:
        """Whether a write may really go to this absolute path, whose links are resolved."""
        if is_system(path) or any(disk.is_within(path, folder) for folder in self.scratch):
            return True
        # Inductor keeps its precompiled headers here, wherever its cache is.
        if path.startswith(f"{self.system_temp}/torchinductor_"):
            return True
        folder, name = os.path.split(path)
        if name == "__pycache__" or (folder.endswith("/__pycache__") and ".pyc" in name):
            return disk.is_folder(folder)
        return self._is_download(path)

    def _is_download(self, path: str) -> bool:
        """A cache may gain files, or each worker would download again. It may not lose any."""
        found = disk.status(path)
        for cache, entries in _caches():
            if disk.is_within(self.project, cache):
                continue
            if disk.is_within(cache, path) and found is None:
                return True  # the cache's folder has yet to be made
            if path.startswith(tuple(f"{cache}/{entry}" for entry in entries)):
                is_new = found is None or found.st_ctime_ns > self.started_ns
                return is_new or path.endswith((".lock", ".incomplete"))
        return False


def _caches() -> list[tuple[str, tuple[str, ...]]]:
    """Each cache, and how its entries' names start. Scripts often set these variables late."""
    setting = os.environ.get
    base = setting("XDG_CACHE_HOME") or "~/.cache"
    hf = setting("HF_HOME") or f"{base}/huggingface"
    torch = setting("TORCH_HOME") or f"{base}/torch"
    whole = [
        setting("HF_DATASETS_CACHE") or f"{hf}/datasets",
        setting("HF_MODULES_CACHE") or f"{hf}/modules",
        setting("HF_XET_CACHE") or f"{hf}/xet",
        setting("TORCH_EXTENSIONS_DIR") or f"{base}/torch_extensions",
        f"{torch}/hub",
    ]
    hub = setting("HF_HUB_CACHE") or f"{hf}/hub"
    return [(_real(hub), HUB_ENTRIES), *((_real(folder), ("",)) for folder in whole)]


@functools.cache
def _real(folder: str) -> str:
    return follow_links(os.path.join(posix.getcwd(), os.path.expanduser(folder)))
