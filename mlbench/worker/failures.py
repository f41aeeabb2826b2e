"""Turning an exception into a row's status and reason."""

import traceback
from pathlib import Path

import torch

from mlbench.core.errors import Skip, Unpredictable, UserError
from mlbench.core.protocol import Failure
from mlbench.worker.hooks import text

# CPU and MPS raise a plain RuntimeError, and so do some CUDA libraries.
_HOST_IS_FULL = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "HOST_ALLOCATION_FAILED",  # cuDNN 9
)
_DEVICE_IS_FULL = (
    "out of memory",  # CUDA's runtime and driver, Triton and MPS
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE and cuDNN 8
    "DEVICE_ALLOCATION_FAILED",  # cuDNN 9
    "CUFFT_ALLOC_FAILED",
    "Invalid buffer size",  # one tensor is over Metal's limit
)
_NO_CARD = "No CUDA GPUs are available"
_NOT_THE_USERS = ("site-packages", "<frozen")


def failure_from(error: BaseException) -> Failure:
    message = " ".join(text(error).split())
    if isinstance(error, Skip | Unpredictable):
        return Failure("skipped", message or "the workload skipped it")
    if isinstance(error, UserError):
        return Failure("error", message, bad_input=True)
    whole = text("".join(traceback.format_exception(error)))
    causes = _with_causes(error)
    if any(isinstance(one, MemoryError) or _says(one, _HOST_IS_FULL) for one in causes):
        return Failure("oom", message, whole, on_host=True)
    if any(
        isinstance(one, torch.OutOfMemoryError) or _says(one, _DEVICE_IS_FULL) for one in causes
    ):
        return Failure("oom", message, whole)
    if isinstance(error, SystemExit):
        reason = f"the worker exited with code {error.code or 0}"
    elif _says(error, (_NO_CARD,)):
        reason = f"{_NO_CARD} to this point. Put tensors on the `device` that the class is given"
    else:
        reason = f"{type(error).__name__}: {message[:400]}"
    return Failure("error", text(reason + _where(error)), whole)


def _with_causes(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps. The compiler keeps its own in `inner_exception`."""
    chain: list[BaseException] = []
    link: object = error
    while isinstance(link, BaseException) and link not in chain:
        chain.append(link)
        link = getattr(link, "inner_exception", link.__cause__)
    return chain


def _says(error: BaseException, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _where(error: BaseException) -> str:
    """The innermost frame outside the installed packages, which the user can change."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return ""
    own = [f for f in frames[1:] if not any(part in f.filename for part in _NOT_THE_USERS)]
    frame = (own or frames)[-1]
    return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
