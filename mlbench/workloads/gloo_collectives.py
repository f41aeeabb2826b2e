"""FSDP's two collectives on a CPU, written so that gradients and peak memory come out right.

gloo's own reduce-scatter has summed where it was asked to average (pytorch#162338). And gloo's
threads may be the last to hold a buffer, whose release the CPU's memory watch then misses.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlbench.worker.torch_private import storage_holders

_PATIENCE_S = 0.1


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        for rank, part in enumerate(parts):
            _run_on(part, partial(dist.broadcast, group=group, group_src=rank))


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **_: Any
    ) -> None:
        _run_on(input_tensor, partial(dist.all_reduce, group=group))
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


def _run_on(tensor: Tensor, collective: Callable[[Tensor], object]) -> None:
    """Return once gloo's thread has let go of the tensor, which is just after it has finished."""
    holders = storage_holders(tensor)
    collective(tensor.detach())
    deadline = time.monotonic() + _PATIENCE_S
    while storage_holders(tensor) > holders and time.monotonic() < deadline:
        time.sleep(0)
