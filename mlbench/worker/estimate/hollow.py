"""Running operators without their arithmetic.

A hollow tensor is an ordinary CPU tensor whose storage has a size and no memory. Unlike torch's
fake tensors, a library cannot tell it from a real one, and so takes the path of a real run.
Small tensors that depend on no weight or random float, such as masks, positions and step counts,
are really computed, so that code may branch on them.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.kernels import Kernels
from mlbench.worker.estimate.operators import Shape, Shapes, Traits, tensors_among, traits_of
from mlbench.worker.estimate.refusal import needs_values, refuse
from mlbench.worker.ledger import Entry, Ledger

_NOWHERE = 2**60  # no process has memory at this address
_MOST_KNOWN_BYTES = {True: 2**20, False: 2**25}  # in one tensor, by whether it holds floats
_READS_NO_VALUE = ("empty", "zeros", "ones", "full")  # as in zeros_like and new_zeros


class _Place(threading.local):
    asked: bool | None = None  # whether the running call named the device or the host
    usual = True  # for a tensor that is made from no other


class HollowMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, kernels: Kernels) -> None:
        super().__init__()
        self.ledger, self._kernels = ledger, kernels
        self.device_operators = 0
        self._shapes = Shapes()
        self._address = _NOWHERE
        self._place = _Place()
        self._lock = threading.RLock()
        self._open_sum: tuple[Entry, Entry] | None = None

    def entry_of(self, tensor: Tensor) -> Entry:
        """A tensor that no operator made, such as one from NumPy, is entered when first seen."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            refuse("uses a sparse, nested or quantised tensor, which an estimate cannot follow.")
        if (entry := self.ledger.find(tensor)) is None:
            on_device = (self._kernels.is_host or bool(self._place.asked)) and not tensor.is_meta
            entry = self.ledger.follow(tensor, on_device, known=True)
            self.ledger.book(entry)
        return entry

    @contextmanager
    def placing(self, asked: bool | None, usual: bool) -> Iterator[None]:
        place, before = self._place, (self._place.asked, self._place.usual)
        place.asked, place.usual = asked, usual
        try:
            yield
        finally:
            place.asked, place.usual = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, private.HigherOrderOperator):
            refuse(f"calls {func.name()}, which is compiled. Measure the point.")
        for kind in filter(private.has_own_operators, types):
            refuse(f"uses a {kind.__name__}, a kind of tensor that an estimate cannot follow.")
        traits = traits_of(func)
        with private.without_function_modes():
            if traits.composite:  # under inference_mode, operators such as linear arrive whole
                with self:
                    if func in self._kernels.replaced:
                        return self._kernels.replaced[func](*args, **kwargs)
                    return private.run_composite(func, *args, **kwargs)
            with self._lock:
                self.close_sum()
                return self._run(func, traits, args, kwargs)

    def close_sum(self) -> None:
        """Autograd adds a gradient into another that nothing else holds, except under a mode."""
        if self._open_sum:
            (first, total), self._open_sum = self._open_sum, None
            if self.ledger.is_dropped(first):
                self.ledger.release(first)
            self.ledger.book(total)

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_among([args, list(kwargs.values())]))
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        entries = [self.entry_of(tensor) for tensor in inputs]
        if traits.name in ("resize_", "resize_as_"):
            return self._resize(args[0], getattr(args[1], "shape", args[1]))
        if traits.only_describes or traits.name == "is_same_size":
            return func(*args, **kwargs)
        known = all(entry.known for entry in entries) and not any(t.requires_grad for t in inputs)
        if traits.name == private.READ_SCALAR and not known and private.in_adafactor():
            return 1.0
        on_device = self._is_on_device(traits, inputs, entries)
        self.device_operators += on_device
        if traits.returns_written:
            result = self._write(func, traits, args, kwargs, known)
        else:
            result = self._compute(func, traits, args, kwargs, known, on_device)
        if on_device and not any(tensor.is_meta for tensor in inputs):
            sizes = self._kernels.scratch(func, args, kwargs, result)
            for held in [self.ledger.hold(size) for size in sizes]:
                self.ledger.release(held)
        return result

    def _is_on_device(self, traits: Traits, inputs: list[Tensor], entries: list[Entry]) -> bool:
        if self._kernels.is_host:
            return True
        if self._place.asked is not None:
            return self._place.asked
        if not any(entry.on_device for entry in entries):
            return self._place.usual and not entries
        for tensor, entry in zip(inputs, entries, strict=True):
            stray = not entry.on_device and tensor.is_floating_point() and tensor.numel() > 1
            if stray and traits.name != "copy_":
                refuse("mixes tensors on the CPU and on the GPU. Put them all on the device.")
        return True

    def _write(self, func: Any, traits: Traits, args: Any, kwargs: Any, known: bool) -> Any:
        """An operator that works in place."""
        written = traits.written_in(args, kwargs)
        targets = list(tensors_among(written))
        if traits.has_out and traits.returns:
            shapes = self._shapes_of(func, args, kwargs, known)
            for target, shape in zip(targets, _shapes_among(shapes), strict=False):
                if target.shape != shape.size:
                    self._resize(target, shape.size)
            known = known and all(self.entry_of(target).known for target in targets)
        if known and not (traits.random and any(map(_is_noise, map(Shape.of, targets)))):
            return func(*args, **kwargs)
        if traits.name == private.UNSCALE:  # a steady step has no overflow: its flag stays 0
            targets = list(args[0])
        for target in targets:
            self.entry_of(target).known = False
        if traits.returns == 0:
            return None
        return written[0] if traits.returns == 1 else tuple(written)

    def _compute(
        self, func: Any, traits: Traits, args: Any, kwargs: Any, known: bool, on_device: bool
    ) -> Any:
        shapes = self._shapes_of(func, args, kwargs, known)
        known = known or traits.name.removeprefix("new_").removesuffix("_like") in _READS_NO_VALUE
        for shape in _shapes_among(shapes):
            too_large = shape.bytes > _MOST_KNOWN_BYTES[shape.dtype.is_floating_point]
            known = known and not too_large and not (traits.random and _is_noise(shape))
        if known:
            result = func(*args, **kwargs)
        else:
            result = self._make(shapes)
            for target in tensors_among(traits.written_in(args, kwargs)):
                self.entry_of(target).known = False
        for tensor in tensors_among(result):
            if tensor.layout != torch.strided or self.ledger.find(tensor):
                self.entry_of(tensor)
                continue
            entry = self.ledger.follow(tensor, on_device and not tensor.is_meta, known)
            if func is torch.ops.aten.add.Tensor and _sums_gradients(args, tensor):
                self._open_sum = self.entry_of(args[0]), entry
            else:
                self.ledger.book(entry)
        return result

    def _shapes_of(self, func: Any, args: Any, kwargs: Any, known: bool) -> Any:
        """None if only running the operator tells, and it can be run."""
        name = traits_of(func).name
        try:
            if name not in (private.READ_SCALAR, "equal", "allclose"):
                return self._shapes.returned_by(func, args, kwargs)
        except private.NEEDS_VALUES:
            if name == "index" and not known and self._all_known(args[1]):
                return self._shapes.returned_by(func, (args[0], _as_positions(args[1])), kwargs)
        except private.NO_SHAPE_FUNCTION:
            if not known:
                refuse(f"calls {func}, whose result torch cannot size without running it.")
        return None if known else needs_values()

    def _all_known(self, values: Any) -> bool:
        return all(self.entry_of(tensor).known for tensor in tensors_among(values))

    def _make(self, shapes: Any) -> Any:
        if not isinstance(shapes, Shape):
            is_several = isinstance(shapes, list | tuple)
            return type(shapes)(map(self._make, shapes)) if is_several else shapes
        size, stride, dtype, is_meta = shapes
        if is_meta:
            return torch.empty_strided(size, stride, dtype=dtype, device="meta")
        return torch.empty(0, dtype=dtype).set_(self._storage(shapes.bytes), 0, size, stride)

    def _storage(self, size: int) -> torch.UntypedStorage:
        address = self._address
        self._address += size - size % 512 + 512  # libraries tell tensors apart by address
        return private.storage_at(address, size)

    def _resize(self, tensor: Tensor, size: Any) -> Tensor:
        old, shape = self.entry_of(tensor), Shape.of(tensor.new_empty(size, device="meta"))
        if shape.bytes <= old.size or tensor.is_meta:
            return tensor.resize_(size)
        known = old.known and shape.bytes <= _MOST_KNOWN_BYTES[tensor.is_floating_point()]
        storage = tensor.clone().resize_(size).untyped_storage() if known else None
        tensor.set_(storage or self._storage(shape.bytes), 0, shape.size, shape.stride)
        self.ledger.book(self.ledger.follow(tensor, old.on_device, known))
        return tensor


def _shapes_among(shapes: Any) -> Iterator[Shape]:
    if isinstance(shapes, Shape):
        yield shapes
    elif isinstance(shapes, list | tuple):
        for shape in shapes:
            yield from _shapes_among(shape)


def _is_noise(shape: Shape) -> bool:
    """Random floats stand for weights and data. A single one is a choice, as in layer drop."""
    return shape.dtype.is_floating_point and shape.bytes > shape.dtype.itemsize


def _sums_gradients(args: Any, total: Tensor) -> bool:
    if not private.in_backward() or torch.is_grad_enabled() or not isinstance(args[0], Tensor):
        return False
    if private.is_view(args[0]):  # its base holds the storage too: input_buffer.cpp
        return False
    return args[0].nbytes == total.nbytes == args[0].untyped_storage().nbytes()


def _as_positions(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The same indices, with each mask as the positions that it selects."""
    positions: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype is torch.bool
        positions += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return positions
