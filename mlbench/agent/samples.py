"""How many samples a script trains on: those that its loaders drew, whatever shape they came in."""

import math
from collections import deque
from collections.abc import Sized
from typing import Any
from weakref import ref

from torch.utils.data import DataLoader, IterableDataset, default_collate

from mlbench.workloads.batches import tensors_in

_MOST_UNFED_STEPS = 2  # in a row. A loader that reads ahead leaves one at the end of its pass


class Pass:
    """One pass over a DataLoader. `drawn` has the size of each index that its sampler gave."""

    def __init__(self, iterator: Any, loader: DataLoader[Any], drawn: deque[int | None]) -> None:
        self.batches = 0
        self.is_exhausted = False
        self._iterator, self._drawn = ref(iterator), drawn
        self._has_sampler = not isinstance(loader.dataset, IterableDataset)
        self._stacks = loader.collate_fn is default_collate
        self._batch_size, self.loader = loader.batch_size, loader

    @property
    def goes_on(self) -> bool:
        return not self.is_exhausted and self._iterator() is not None

    def samples_in(self, batch: Any) -> int | None:
        drawn = self._drawn.popleft() if self._drawn else None
        if drawn and self._has_sampler:
            return drawn
        # A stream has no indices to count, and a dataset may make whole batches itself.
        lengths = {t.shape[0] for t in tensors_in(batch) if t.ndim and not t.is_nested}
        if len(lengths) == 1 and (self._stacks or (self._batch_size is None and lengths != {1})):
            return lengths.pop()
        return self._batch_size


def _length(loader: DataLoader[Any]) -> int | None:
    """Asked only between steps, since a sampler may walk its whole dataset to answer."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def size_of_index(index: Any) -> int | None:
    return len(index) if isinstance(index, Sized) and not isinstance(index, str | tuple) else None


class SampleCount:
    """In a script that trains, a batch counts once a backward pass follows it within its pass."""

    def __init__(self) -> None:
        self.has_loader = False
        self.samples = self.batches = 0
        self.trains = False
        self._reason: str | None = None
        self._waiting: dict[Pass, list[int | None]] = {}
        self._at_last_step = self._unfed_steps = 0
        self.training: Pass | None = None  # the pass that feeds the training
        self._ended: Pass | None = None  # the one before it

    def note_batch(self, of: Pass, batch: Any, has_grad: bool) -> None:
        self.has_loader = True
        samples = of.samples_in(batch)
        if not self.trains:
            self._add([samples])
        if has_grad:
            self._waiting.setdefault(of, []).append(samples)

    def note_backward(self) -> bool:
        """Whether it is the first of an epoch that follows another."""
        if not self.trains:
            self.trains, self._reason = True, None
        # Beside a pass that goes on, one that was dropped was a look at the data or a validation.
        feeding = [one for one in self._waiting if one.goes_on]
        feeding = feeding or [one for one in self._waiting if not one.is_exhausted]
        if len(feeding) > 1:
            self._reason = "batches of several DataLoaders come before one backward pass"
        for one in feeding:
            self._add(self._waiting[one])
        self._waiting.clear()
        if not feeding or self.training in feeding:
            return False
        ended, self.training = self.training, feeding[0]
        self._ended = ended or self._ended
        return ended is not None

    def epoch_batches(self) -> int | None:
        """A loader's length, unless the script has been seen to leave it early."""
        if self._ended and self._ended.batches < (_length(self._ended.loader) or math.inf):
            return self._ended.batches
        return _length(self.training.loader) if self.training else None

    def end_step(self) -> None:
        self._unfed_steps = 0 if self.batches > self._at_last_step else self._unfed_steps + 1
        self._at_last_step = self.batches
        if self._unfed_steps > _MOST_UNFED_STEPS:
            self._reason = "the steps do not all take a training batch from a DataLoader"
        if not self.trains:
            self._waiting.clear()

    def why_unknown(self) -> str | None:
        return self._reason if self.batches else "the steps take no batch from a DataLoader"

    def _add(self, batches: list[int | None]) -> None:
        self.batches += len(batches)
        self.samples += sum(filter(None, batches))
        if None in batches:
            self._reason = "the loader does not show how many samples a batch holds"
