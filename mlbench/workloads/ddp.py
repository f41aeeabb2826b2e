"""`parallel=ddp`: every rank holds the whole model, and the ranks average their gradients."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlbench.core.errors import Skip
from mlbench.workloads.parallel import Caller, Ranks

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
