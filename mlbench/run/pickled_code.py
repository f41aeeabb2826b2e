"""Packing a class that `compare` was given, for the workers."""

import base64
import hashlib
import io
import sys
from types import FunctionType
from typing import Any

import cloudpickle

from mlbench.core.errors import UserError
from mlbench.core.point import Code


class _Pickler(cloudpickle.Pickler):
    """Notes where the functions that it sends by value were written."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: set[str] = set()

    def reducer_override(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        if isinstance(item, FunctionType) and reduced is not NotImplemented:
            self.files.add(item.__code__.co_filename)
        return reduced


def pack(cls: type) -> Code:
    """A class that is sent by value has another digest in each process, and is measured again."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(cls)
    except Exception as error:  # whatever the class refers to may refuse in its own way
        raise UserError(
            f"{cls.__name__} cannot be sent to a worker: {error}. It refers to such an object "
            "outside itself; make that inside the constructor."
        ) from error
    pickled = stream.getvalue()
    return Code(
        pickled=base64.b64encode(pickled).decode(),
        digest=None if _is_importable(cls) else hashlib.sha256(pickled).hexdigest(),
        sent_files=tuple(sorted(pickler.files)),
    )


def _is_importable(item: type) -> bool:
    """Whether cloudpickle sends it by name."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    if item.__module__ in by_value or str(item.__module__).partition(".")[0] in by_value:
        return False
    found: Any = sys.modules.get(item.__module__)
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is item
