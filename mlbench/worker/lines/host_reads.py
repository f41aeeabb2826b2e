"""Which calls would make the host wait for a GPU.

Without a GPU, a tensor counts as on one if it is a parameter, if the user's code gave it a device,
or if it was computed from such a tensor. So an optimizer's step counter and a dataset do not count.
"""

import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mlbench.core.device_kinds import HOST

_VALUES = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"}
_VALUES |= {f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")}
_VALUES |= {"__repr__", "__format__"}
# The host must learn the size of their result.
_SIZES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_TO_HOST = re.compile(r"""\((device=)?(torch\.device\()?["']cpu["']|device=["']cpu["']""")


class HostReads:
    def __init__(self, device_kind: str) -> None:
        self._kind = device_kind
        self._on_device = WeakIdKeyDictionary()

    def after_call(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        caller: FrameType | None,
    ) -> tuple[bool, Any]:
        """Whether the call reads, and its result. `caller` is given only if it is the user's."""
        is_from_device = any(map(self._is_on_device, tensors_in([*args, *kwargs.values()])))
        if self._kind != HOST.name:
            is_fetch = name == "to" and result.is_cpu
            return is_from_device and (is_fetch or self._reads(name, args)), result
        names_device = kwargs.get("device") is not None
        names_device |= name == "to" and any(isinstance(a, str | torch.device) for a in args)
        names_host = names_device and caller is not None and _names_host(caller)
        if name == "cpu" or (name == "to" and names_host):
            # On a CPU they return the tensor itself, which must still count as on the device.
            is_plain = is_from_device and result.layout == torch.strided and not result.is_nested
            return is_from_device, result[...] if is_plain else result
        if is_from_device or (names_device and caller is not None and not names_host):
            for tensor in tensors_in([result]):
                self._on_device[tensor] = True
        return is_from_device and self._reads(name, args), result

    def _is_on_device(self, tensor: Tensor) -> bool:
        if self._kind != HOST.name:
            return tensor.device.type == self._kind
        return isinstance(tensor, nn.Parameter) or tensor in self._on_device

    def _reads(self, name: str, args: Sequence[Any]) -> bool:
        if name == "__getitem__":
            masks = (index for index in tensors_in(args[1:]) if index.dtype == torch.bool)
            return any(map(self._is_on_device, masks))
        return name in _VALUES or name in _SIZES or (name == "where" and len(args) == 1)


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def _names_host(frame: FrameType) -> bool:
    """On a CPU, only the text tells `to("cpu")` from `to(device)`."""
    return bool(_TO_HOST.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)))
