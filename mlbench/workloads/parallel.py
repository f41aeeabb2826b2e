"""How the ranks of a point share one training step.

`Alone` is one rank, and changes nothing. `Replicated` is `parallel=ddp`: every rank holds the whole
model, and the ranks average their gradients. `parallel=fsdp` is in `fsdp.py`.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlbench.core.errors import Skip, UserError

T = TypeVar("T")

_SEARCHES = (
    "Some trainable parameters get no gradient, so DDP ran with find_unused_parameters=True, "
    "which adds to each step. Freeze those that the loss never uses."
)
_REFUSALS = {
    "mark a variable ready only once": (
        "DDP met a weight's gradient twice, as under reentrant checkpointing. "
        "Pass use_reentrant=False to checkpoint."
    ),
    "Expected to have finished reduction": (
        "A parameter that had a gradient in the first step had none in a later one, which DDP "
        "did not expect. Make every step use the same parameters."
    ),
}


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


class Replicated(Ranks):
    """DDP's search for unused parameters takes time, so it stays on only if step 1 had some."""

    def share(self, model: nn.Module) -> None:
        super().share(model)
        self._caller = Caller(model)
        self._wrap(find_unused=True)
        self._used: set[int] = set()
        self._has_unused = False
        trained = [param for param in model.parameters() if param.requires_grad]
        self._watches = [p.register_post_accumulate_grad_hook(self._note_use) for p in trained]

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        try:
            with nullcontext() if is_last else self._wrapped.no_sync():
                yield
        except RuntimeError as error:
            for sign, reason in _REFUSALS.items():
                if sign in str(error):
                    raise Skip(reason) from error
            raise
        self._has_unused |= len(self._used) < len(self._watches)
        self._used.clear()

    def run(self, function: Callable[[Any], T], batch: Any) -> T:
        return self._wrapped(partial(function, batch))

    def end_step(self) -> None:
        if not self._watches:
            return
        while self._watches:
            self._watches.pop().remove()
        if self.total(self._has_unused):
            self.warnings = (_SEARCHES,)
            return
        self._caller.zero_grad()  # they are views of the old wrapper's buckets
        del self._wrapped
        gc.collect()  # its hooks on the parameters last as long as it does
        self._wrap(find_unused=False)

    def _wrap(self, find_unused: bool) -> None:
        self._wrapped = DistributedDataParallel(
            self._caller,
            device_ids=None if self.device.type == "cpu" else [self.device],
            init_sync=False,
            find_unused_parameters=find_unused,
            gradient_as_bucket_view=True,
        )

    def _note_use(self, param: Tensor) -> None:
        self._used.add(id(param))
