"""What is known of an operator without running it: its schema, and its result's shapes."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from mlbench.worker import torch_private as private

_VIEWS_IN_SECRET = (private.UNSAFE_VIEW, "unsafe_split", "unsafe_split_with_sizes")


@dataclass(frozen=True)
class Traits:
    name: str
    composite: bool
    only_describes: bool  # it makes a view, or changes one, and reads no value
    random: bool
    written: tuple[tuple[int, str], ...]  # the arguments that it writes to, by place and name
    returns_written: bool  # it returns those arguments, or nothing
    returns: int
    has_out: bool

    def written_in(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]


@cache
def traits_of(operator: Any) -> Traits:
    schema, name = private.schema_of(operator), operator.overloadpacket.__name__
    written = tuple(
        (index, argument.name)
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    changes_view = torch.Tag.inplace_view in operator.tags
    return Traits(
        name,
        composite=private.is_composite(operator),
        only_describes=operator.is_view or changes_view or name in _VIEWS_IN_SECRET,
        random=torch.Tag.nondeterministic_seeded in operator.tags,
        written=written,
        returns_written=bool(written) and all(value.alias_info for value in schema.returns),
        returns=len(schema.returns),
        has_out=any(argument.is_out for argument in schema.arguments),
    )


def tensors_among(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_among(value)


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
