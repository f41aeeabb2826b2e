"""The copies that kernels make of their inputs, which no dispatch mode sees."""

from typing import Any

import torch

from mlbench.worker import torch_private as private
from mlbench.worker.estimate.operators import tensors_among

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_WANT_CONTIGUOUS = (
    *private.SOFTMAXES,
    *private.SOFTMAX_BACKWARDS,
    *("native_layer_norm", "native_layer_norm_backward", "embedding_dense_backward"),
)


def input_copies(name: str, args: Any) -> list[int]:
    """On either device, the sizes of the inputs that the kernel cannot read as they lie."""
    if name in PRODUCTS:
        return [t.nbytes for t in list(tensors_among(args))[-2:] if not _suits_blas(t)]
    if name in _WANT_CONTIGUOUS:
        return [t.nbytes for t in tensors_among(args) if not t.is_contiguous()]
    return []


def _suits_blas(matrices: torch.Tensor) -> bool:
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.stride()[-2:]
    by_rows = across == 1 and (rows == 1 or down >= columns)
    return by_rows or (down == 1 and (columns == 1 or across >= rows))
