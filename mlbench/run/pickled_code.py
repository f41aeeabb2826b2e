"""Packing a class that `compare` was given, with digests that change when its code does."""

import base64
import copyreg
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle

from mlbench.core.errors import UserError
from mlbench.core.point import Code
from mlbench.run.format1_digest import format1_digest

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
# Members that say where a class was typed, or that Python keeps for itself.
_BOOKKEEPING = {"__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def pack(cls: type) -> Code:
    try:
        pickled = cloudpickle.dumps(cls)
    except Exception as error:  # whatever the class refers to may refuse in its own way
        raise UserError(
            f"{cls.__name__} cannot be sent to a worker: {error}. It refers to such an object "
            "outside itself; make that inside the constructor."
        ) from error
    digest, data_digest, sent_files = (None, None, ()) if _is_importable(cls) else _digests(cls)
    return Code(
        pickled=base64.b64encode(pickled).decode(),
        digest=digest,
        data_digest=data_digest,
        sent_files=sent_files,
        format1_digest=format1_digest(cls),
    )


def _digests(cls: type) -> tuple[str, str, tuple[str, ...]]:
    """One digest of all that is sent by value, and one of the numbers in its tensors and arrays.

    The pickle itself will not do: it holds addresses, line numbers and a cell's file name.
    The last value lists the files in which the code was written.
    """
    code, data = hashlib.sha256(), hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}  # holds each item, so that its id is not used again
    waiting: list[Any] = [cls]
    files: set[str] = set()
    while waiting:
        item = waiting.pop()
        if type(item) in _ATOMS:
            code.update(f"{item!r};".encode())
        elif id(item) in seen:
            code.update(f"#{seen[id(item)][0]};".encode())
        else:
            if not isinstance(item, tuple | frozenset | CodeType):  # equal ones may be shared
                seen[id(item)] = len(seen), item
            if isinstance(item, CodeType):
                files.add(item.co_filename)
            if (numbers := _numbers_in(item)) is not None:
                data.update(numbers)
                parts = [str(item.dtype), tuple(item.shape)]
            else:
                parts = _parts_of(item)
            code.update(f"{type(item).__name__}({len(parts)});".encode())
            waiting += parts
    return code.hexdigest(), data.hexdigest(), tuple(sorted(files))


def _numbers_in(item: Any) -> bytes | None:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if numpy and isinstance(item, numpy.ndarray) and not item.dtype.hasobject:
        return item.tobytes()
    if not (torch and isinstance(item, torch.Tensor)):
        return None
    if item.is_meta:
        return b""
    dense = item.dequantize() if item.is_quantized else item.detach().to_dense()
    return dense.cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _parts_of(item: Any) -> list[Any]:
    """What the item is made of. Of one that a worker imports, only the name counts."""
    if isinstance(item, ModuleType):
        return [item.__name__]
    if isinstance(item, type | FunctionType) and _is_importable(item):
        return [item.__module__, item.__qualname__]
    if isinstance(item, type):
        return _parts_of_class(item)
    if isinstance(item, FunctionType):
        return _parts_of_function(item)
    if isinstance(item, CodeType):
        return [
            item.co_code,
            item.co_exceptiontable,
            item.co_names,
            item.co_varnames,
            item.co_consts,
        ]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, cached_property):
        return [item.func]
    if type(item) in (dict, MappingProxyType):
        return list(item.items())
    if type(item) in (list, tuple):
        return list(item)
    if type(item) in (set, frozenset):
        return sorted(item, key=repr)
    return _parts_of_object(item)


def _parts_of_class(cls: type) -> list[Any]:
    if "_built_from" in vars(cls):  # from mlbench.training or inference: the rest is ours
        return [cls.__bases__, vars(cls)["_built_from"]]
    members = [(name, value) for name, value in vars(cls).items() if name not in _BOOKKEEPING]
    return [cls.__bases__, *sorted(members, key=lambda member: member[0])]


def _parts_of_function(function: FunctionType) -> list[Any]:
    names = _names_in(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    used.pop("__file__", None)
    closed_over = []
    for cell in function.__closure__ or ():
        try:
            closed_over.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            closed_over.append(None)
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, used, closed_over, vars(function)]


def _parts_of_object(item: Any) -> list[Any]:
    """As pickle would take it apart."""
    reduce = copyreg.dispatch_table.get(type(item))
    try:
        reduced = reduce(item) if reduce else item.__reduce_ex__(4)
    except TypeError:  # only cloudpickle knows how
        return [cloudpickle.dumps(item)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names_in(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if inspect.iscode(part) for name in _names_in(part)]
    return [*code.co_names, *inner]


def _is_importable(item: type | FunctionType) -> bool:
    """Whether cloudpickle sends it by name."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    if item.__module__ in by_value or str(item.__module__).partition(".")[0] in by_value:
        return False
    found: Any = sys.modules.get(item.__module__)
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is item or item.__module__ == "builtins"
