"""What an operator's schema says of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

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
