"""The exceptions that are shown as a sentence, without a traceback."""

# CPU and MPS raise a plain RuntimeError, and so do some CUDA libraries.
HOST_IS_FULL: tuple[str, ...] = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "HOST_ALLOCATION_FAILED",  # cuDNN 9
)
# Where a DataLoader's workers put their batches. A container often has only 64 MiB of it.
SHARED_MEMORY_IS_FULL = (
    "unable to allocate shared memory",
    "out of shared memory",
    "unable to write to file </torch_",
)
HOST_IS_FULL += SHARED_MEMORY_IS_FULL
DEVICE_IS_FULL = (
    "out of memory",  # CUDA's runtime and driver, Triton and MPS
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE and cuDNN 8
    "DEVICE_ALLOCATION_FAILED",  # cuDNN 9
    "CUFFT_ALLOC_FAILED",
    "Invalid buffer size",  # one tensor is over Metal's limit
)
THE_LOG = "the point's log.txt"  # which gives way to its path in the record
COMPILED = "A compiled step fuses its temporaries, so its memory can only be measured."


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


class Skip(Exception):
    """Raised by a workload whose point makes no sense here. The message is the row's reason."""


class Unpredictable(BaseException):
    """Why `estimate` has no figure. No `except Exception` in a workload can hide it."""
