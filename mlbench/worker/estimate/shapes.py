"""What an operator would return, from torch's own shape functions."""

import logging
from typing import Any, NamedTuple

import torch

from mlbench.worker import torch_private as private


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_meta)

    @property
    def bytes(self) -> int:
        if 0 in self.size:
            return 0
        last = sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize


class Shapes:
    """Remembers each answer, since a model's layers and a run's steps ask the same again."""

    def __init__(self) -> None:
        self._mode = private.FakeTensorMode(allow_fallback_kernels=False)
        self._answers: dict[Any, Any] = {}
        # It logs a traceback for every error that it also raises.
        logging.getLogger(private.FakeTensorMode.__module__).setLevel(logging.CRITICAL)

    def returned_by(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, with a `Shape` for each tensor."""
        if operator.overloadpacket.__name__ == private.GROUPED_MM:
            return _grouped_product(*args[:3])
        if operator is torch.ops.aten.histc.default:  # CUDA counts integers too, unlike the CPU
            return Shape((args[1] if args[1:] else 100,), (1,), args[0].dtype, False)
        key = shapes_key(operator, args, kwargs)
        if key not in self._answers:
            with self._mode:
                args, kwargs = private.tree_map_only(torch.Tensor, _stand_in, (args, kwargs))
                result = operator(*args, **kwargs)
            self._answers[key] = private.tree_map_only(torch.Tensor, Shape.of, result)
        return self._answers[key]


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: Any = None) -> Shape:
    """The experts of a mixture. torch's shape function takes only bf16, unlike its kernels."""
    size: tuple[int, ...] = left.size(-2), right.size(-1)
    if left.ndim == right.ndim:
        size = len(left if left.ndim == 3 else offsets), *size
    return Shape.of(left.new_empty(size, device="meta"))._replace(is_meta=left.is_meta)


def shapes_key(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Equal for calls that differ only in their tensors' values."""
    return operator, _key(args), _key(tuple(kwargs.items()))


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    size, stride, dtype, is_meta = Shape.of(tensor)
    return torch.empty_strided(size, stride, dtype=dtype, device="meta" if is_meta else "cpu")


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Shape.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, torch.Generator):
        return None
    return type(value), value  # 1, 1.0 and True promote differently
