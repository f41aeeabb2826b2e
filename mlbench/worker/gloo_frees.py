"""Making the calling thread free a collective's tensors, since the profiler sees no other.

A thread of gloo's holds them a moment longer than `wait` takes. If it is the last to let go, the
profiler misses the free, and the peak grows with every step.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mlbench.worker.torch_private import BROADCAST_COALESCED

_PAUSE_S = 0.0002
_MOST_PAUSES = 250


@contextlib.contextmanager
def frees_on_this_thread() -> Iterator[None]:
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    work_class: Any = dist.Work
    wait, broadcast = work_class.wait, vars(dist)[BROADCAST_COALESCED]

    def wait_for_gloo_too(work: Any, *args: Any, **kwargs: Any) -> Any:
        result = wait(work, *args, **kwargs)
        for _ in range(_MOST_PAUSES):
            time.sleep(_PAUSE_S)
            if not _gloo_is_running():
                break
        return result

    work_class.wait, vars(dist)[BROADCAST_COALESCED] = wait_for_gloo_too, _broadcast_each
    try:
        yield
    finally:
        work_class.wait, vars(dist)[BROADCAST_COALESCED] = wait, broadcast


def _broadcast_each(group: Any, tensors: list[Tensor], buffer_size: int, src: int = 0) -> None:
    """torch's own joins them in a buffer, and waits in C++, where no pause can be added."""
    for tensor in tensors:
        sent = tensor.data.contiguous()
        dist.broadcast(sent, group=group, group_src=src)
        tensor.data.copy_(sent)


def _gloo_is_running() -> bool:
    """Only Linux says. Elsewhere one pause must do."""
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            if b"(pt_gloo_runloop) R" in path.read_bytes():
                return True
    return False
