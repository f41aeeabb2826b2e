"""Between a feature's own units and the policy's, always in fp32."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mlbench.core.errors import UserError

EPS = 1e-8
STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


class Normalizer:
    """Not an nn.Module, so that converting the policy's weights cannot reach the statistics."""

    def __init__(
        self, mode: str, first: Tensor, second: Tensor, eps: float, old_layout: bool
    ) -> None:
        self._is_range = mode != "MEAN_STD"
        offset, scale = first.float(), second.float()
        if self._is_range:
            scale = scale - offset
        if self._is_range and not old_layout:
            scale = divisor = scale.where(scale != 0, eps)
        else:
            divisor = scale + eps
        self._terms = torch.stack([offset, scale, divisor])

    @property
    def width(self) -> int:
        return self._terms.shape[1]

    def cut(self, width: int) -> None:
        self._terms = self._terms[:, :width]

    def normalize(self, values: Tensor) -> Tensor:
        offset, _, divisor = self._terms_beside(values)
        unit = (values.float() - offset) / divisor
        return 2 * unit - 1 if self._is_range else unit

    def restore(self, values: Tensor) -> Tensor:
        offset, scale, _ = self._terms_beside(values)
        unit = (values.float() + 1) / 2 if self._is_range else values.float()
        return unit * scale + offset

    def _terms_beside(self, values: Tensor) -> Tensor:
        self._terms = self._terms.to(values.device)  # kept there, so that no later call copies
        return self._terms


def find_normalizer(
    feature: str,
    mode: str,
    statistics: Mapping[str, Tensor],
    origin: object,
    eps: float = EPS,
    old_layout: bool = False,
) -> Normalizer | None:
    """From one feature's statistics by name. None if it has none, and so passes unchanged."""
    if mode not in STATISTICS:
        raise UserError(
            f"The checkpoint normalises {feature} by {mode!r}, but only IDENTITY, "
            f"{', '.join(STATISTICS)} are supported."
        )
    never_set = old_layout and all(values.isinf().all() for values in statistics.values())
    if never_set or not statistics:
        return None
    for name in STATISTICS[mode]:
        if name not in statistics or not statistics[name].isfinite().all():
            raise UserError(
                f"{origin} has no finite {name} for {feature}, which {mode} needs. "
                "Save the checkpoint again with its dataset's statistics."
            )
    first, second = (torch.atleast_1d(statistics[name]) for name in STATISTICS[mode])
    if first.shape != second.shape:
        raise UserError(f"{origin} has statistics of unequal shapes for {feature}. Save it again.")
    return Normalizer(mode, first, second, eps, old_layout)
