"""The Linux calls that Python's standard library lacks."""

import ctypes
import os
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """A function of the C library. Texts are passed as bytes, and a failure is an OSError."""
    passed = [_as_c(argument) for argument in arguments]
    result = getattr(_LIBC, name)(*passed)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _as_c(argument: Any) -> Any:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str | os.PathLike) else argument
