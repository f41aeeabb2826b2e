"""The account of every storage: where it is, what it is for, and when it came and went.

An allocator says how many bytes a request takes, on the host or in torch's cache for CUDA.
"""

import math
import weakref
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mlbench.worker.devices import live_objects
from mlbench.worker.torch_private import tree_leaves

# From c10/core/AllocatorConfig.h.
_MIN_BLOCK = 512
_SMALL_SIZE = 2**20
_SMALL_BUFFER = 2 * 2**20
_MIN_LARGE_ALLOC = 10 * 2**20
_LARGE_BUFFER = 20 * 2**20
_ROUND_LARGE = 2 * 2**20

PARTS = ("weights", "gradients", "optimizer_state", "activations", "other")


@dataclass(order=True)
class Block:
    size: int
    address: int = 0
    small: bool = field(default=False, compare=False)


class Allocator:
    """The host's, which is counted as giving just what is asked."""

    def take(self, size: int) -> Block:
        return Block(size)

    def give_back(self, block: Block) -> None:
        pass


class CachingAllocator(Allocator):
    """Best fit within segments, as in c10/cuda/CUDACachingAllocator.cpp.

    A large block is not split to leave 1 MiB or less, and torch counts all of it as allocated.
    """

    def __init__(self) -> None:
        self._free: dict[bool, list[Block]] = {True: [], False: []}
        self._starting_at: dict[int, Block] = {}
        self._ending_at: dict[int, Block] = {}
        self._next_segment = 0

    def take(self, size: int) -> Block:
        size = round_up(size, _MIN_BLOCK)
        small = size <= _SMALL_SIZE
        free = self._free[small]
        if (index := bisect_left(free, Block(size))) < len(free):
            block = self._remove(free[index])
        else:
            block = Block(_segment_size(size), self._next_segment, small)
            self._next_segment += block.size + 1  # the gap keeps segments from merging
        rest = block.size - size
        if rest >= _MIN_BLOCK if small else rest > _SMALL_SIZE:
            self._add(Block(rest, block.address + size, small))
            return Block(size, block.address, small)
        return block

    def give_back(self, block: Block) -> None:
        start, end = block.address, block.address + block.size
        if before := self._ending_at.get(start):
            start = self._remove(before).address
        if after := self._starting_at.get(end):
            end += self._remove(after).size
        self._add(Block(end - start, start, block.small))

    def _add(self, block: Block) -> None:
        insort(self._free[block.small], block)
        self._starting_at[block.address] = self._ending_at[block.address + block.size] = block

    def _remove(self, block: Block) -> Block:
        free = self._free[block.small]
        del free[bisect_left(free, block)]
        del self._starting_at[block.address], self._ending_at[block.address + block.size]
        return block


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _segment_size(size: int) -> int:
    if size <= _SMALL_SIZE:
        return _SMALL_BUFFER
    return _LARGE_BUFFER if size < _MIN_LARGE_ALLOC else round_up(size, _ROUND_LARGE)


@dataclass(eq=False)
class Entry:
    size: int
    on_device: bool  # on the device whose memory is predicted
    known: bool  # it has memory, with the values that a real run would have
    part: str
    block: Block | None = None
    born: int = 0
    died: float = math.inf
    origin: Hashable = None  # the code that allocated it


class Ledger:
    def __init__(self, allocator: Allocator) -> None:
        self.part = "other"  # of what is allocated now, until it gets a label
        self.live = self.peak = 0
        self._allocator = allocator
        self._entries: dict[int, tuple[Entry, weakref.ref[torch.UntypedStorage]]] = {}
        self._booked: list[Entry] = []
        self._dropped: list[Entry] = []
        self._clock = self._peak_at = 0

    def find(self, tensor: torch.Tensor) -> Entry | None:
        found = self._entries.get(id(tensor.untyped_storage()))
        return found and found[0]

    def follow(self, tensor: torch.Tensor, on_device: bool, known: bool) -> Entry:
        """Open an entry for the tensor's storage. It takes no memory until it is booked."""
        storage = tensor.untyped_storage()
        entry, key = Entry(storage.nbytes(), on_device, known, self.part), id(storage)

        def drop(_: object) -> None:
            # Only noted: the garbage collector may call this in the middle of a booking.
            del self._entries[key]
            self._dropped.append(entry)

        self._entries[key] = entry, weakref.ref(storage, drop)
        return entry

    def book(self, entry: Entry) -> None:
        self.settle()
        if not entry.on_device or not entry.size or entry.died < math.inf:
            return
        self._clock += 1
        entry.block, entry.born = self._allocator.take(entry.size), self._clock
        self._booked.append(entry)
        self.live += entry.block.size
        if self.live > self.peak:
            self.peak, self._peak_at = self.live, self._clock

    def hold(self, size: int, part: str | None = None) -> Entry:
        """Book memory that no tensor stands for."""
        entry = Entry(size, True, False, part or self.part)
        self.book(entry)
        return entry

    def release(self, entry: Entry) -> None:
        if entry.block and entry.died == math.inf:
            self.live -= entry.block.size
            self._allocator.give_back(entry.block)
        entry.died = min(entry.died, self._clock)

    def settle(self) -> None:
        while self._dropped:
            self.release(self._dropped.pop(0))

    def is_dropped(self, entry: Entry) -> bool:
        return entry in self._dropped

    def label(self, tensors: Iterable[torch.Tensor], part: str) -> None:
        for entry in filter(None, map(self.find, tensors)):
            entry.part = part

    def restart_peak(self) -> None:
        self.settle()
        self._booked = [entry for entry in self._booked if entry.died == math.inf]
        self._clock += 1
        self.peak, self._peak_at = self.live, self._clock

    def at_peak(self) -> list[Entry]:
        return [entry for entry in self._booked if entry.born <= self._peak_at <= entry.died]

    def parts_at_peak(self) -> dict[str, int]:
        parts = dict.fromkeys(PARTS, 0)
        for entry in self.at_peak():
            if entry.block:
                parts[entry.part] += entry.block.size
        return parts


@contextmanager
def telling_updates_apart(ledger: Ledger) -> Iterator[None]:
    """What a step allocates is an activation, unless an optimizer does so."""
    outer: list[str] = []

    def enter(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outer.append(ledger.part)
        if not any(map(callable, (*args[1:], *kwargs.values()))):  # a closure runs the model
            ledger.part = "other"

    def leave(*_: object) -> None:
        ledger.part = outer.pop()

    ledger.part = "activations"
    with register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(leave):
        yield


def label_gradients(ledger: Ledger) -> None:
    """Those that there are, and those to come."""

    def label(leaf: torch.Tensor) -> None:
        if leaf.grad is not None:
            ledger.label([leaf.grad], "gradients")

    for tensor in live_objects(torch.Tensor):
        if not nn.parameter.is_lazy(tensor) and tensor.is_leaf and tensor.requires_grad:
            label(tensor)
            tensor.register_post_accumulate_grad_hook(label)


def label_lasting(ledger: Ledger) -> None:
    optimizers = live_objects(torch.optim.Optimizer)
    states = tree_leaves([list(getattr(each, "state", {}).values()) for each in optimizers])
    ledger.label((t for t in states if isinstance(t, torch.Tensor)), "optimizer_state")
    weights = [t for t in live_objects(nn.Parameter) if not nn.parameter.is_lazy(t)]
    ledger.label(weights, "weights")
