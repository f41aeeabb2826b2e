"""How the ranks of a point share one training step. `Alone` is one rank, and changes nothing.

The other two ways are in `ddp.py` and `fsdp.py`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlbench.core.errors import Skip, UserError
from mlbench.core.releases import require

T = TypeVar("T")


def is_in_group() -> bool:
    """True also of one rank, if it is the baseline of several."""
    return dist.is_available() and dist.is_initialized()


def rank_count() -> int:
    return dist.get_world_size() if is_in_group() else 1


def seed_this_rank() -> None:
    """Give each rank its own draws, and so its own batch. The first keeps those of one rank."""
    if rank_count() > 1 and dist.get_rank():
        torch.manual_seed(torch.initial_seed() + dist.get_rank())


class Alone:
    count = 1
    warnings: tuple[str, ...] = ()

    def place(self, model: nn.Module, device: torch.device) -> None:
        """Put the model on the device, unless `share` will move only this rank's part there."""
        model.to(device)

    def share(self, model: nn.Module) -> None:
        """Call this once, before an optimizer is made: the parameters may be replaced."""

    def check(self, optimizer: Any) -> None:
        """Skip the point if this optimizer's update would not be that of one process."""

    def micro_batch(self, is_last: bool) -> AbstractContextManager[object]:
        """The context for one forward and backward pass."""
        return nullcontext()

    def run(self, function: Callable[[Any], T], batch: Any) -> T:
        """Call a function that uses the model, for a backward pass to follow."""
        return function(batch)

    def evaluate(self, function: Callable[[], Tensor]) -> Tensor:
        """The first rank's result of a function that uses the model without gradients."""
        return function()

    def updating(self) -> AbstractContextManager[object]:
        """The context for the optimizer's work."""
        return nullcontext()

    def end_step(self) -> None:
        pass

    def verify(self) -> None:
        """Skip the point if the steps so far were not sound. It waits for the device."""

    def total(self, value: float) -> float:
        """The sum over the ranks. It waits for the device."""
        return value

    def mean(self, value: Tensor) -> Tensor:
        return value

    def own_part(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a parameter, a gradient or an optimizer's state."""
        return tensor


class Caller(nn.Module):
    """DDP and FSDP act only on calls of the module that they wrap, and a loss may call any part."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()


class Ranks(Alone):
    """What DDP and FSDP have in common. Every rank must make the same calls, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.count, self.device = rank_count(), device

    def share(self, model: nn.Module) -> None:
        if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
            raise UserError("mlbench wraps the module for several ranks. Return the bare module.")
        if any(getattr(part, "sparse", False) is True for part in model.modules()):
            raise Skip(
                "Ranks cannot share sparse gradients. Build the embedding with sparse=False."
            )
        tensors = [*model.parameters(), *model.buffers()]
        if not self.agree(tuple(tuple(tensor.shape) for tensor in tensors)):
            raise UserError("The ranks built models of different shapes. Draw no size at random.")
        for tensor in tensors:
            sent = tensor.detach().to(self.device).contiguous()
            dist.broadcast(sent, 0)
            if dist.get_rank():
                tensor.detach().copy_(sent)

    def evaluate(self, function: Callable[[], Tensor]) -> Tensor:
        result = [function()]
        dist.broadcast_object_list(result, 0, device=self.device)
        return result[0]

    def total(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return float(tensor)

    def mean(self, value: Tensor) -> Tensor:
        share = value / self.count
        dist.all_reduce(share)
        return share

    def agree(self, numbers: tuple[Any, ...]) -> bool:
        """Whether every rank has these whole numbers, whose hash is the same in any process."""
        mark = hash(numbers) // 2
        extremes = torch.tensor([mark, -mark], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return int(extremes[0]) == -int(extremes[1])


def ranks_for(parallel: str, device: torch.device) -> Alone:
    if rank_count() == 1:
        return Alone()
    require(f"parallel={parallel}", "torch", (2, 11))
    # Imported late: FSDP takes a second to import, and some builds of torch lack it.
    if parallel == "fsdp":
        from mlbench.workloads.fsdp import Sharded

        return Sharded(device)
    from mlbench.workloads.ddp import Replicated

    return Replicated(device)
