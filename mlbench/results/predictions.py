"""A prediction's columns, and whether it fits. No predicted size has a measured one's name."""

from typing import Any, Literal

from mlbench.core.device_kinds import MIB, DeviceKind, kind_named
from mlbench.core.protocol import Prediction
from mlbench.results.columns import PART_COLUMNS
from mlbench.results.schema import PredictedRecord

_NO_LIMIT = "there is no limit to hold it against. Give one, as in device.card=L4"
_GROWING = "its memory was still growing when the run was stopped, so the true peak is higher"
_UNBOUNDED = {"fits": None, "fits_reason": _GROWING}
# How far a prediction may lie below the truth. The worst in docs/estimate.md is 1.2%, but
# those are all decoders.
WORST_SHORTFALL = 0.05
POOL_SHARE = 0.1  # an allowance for the gaps between an allocator's blocks. It is not measured
CONTEXT_BYTES = 1024 * MIB  # 863 MiB on an A100: https://erees.dev/transformer-memory/
LIBRARY_BYTES = 128 * MIB  # on the host, the limit is on the process and not only its tensors

Fit = Literal["yes", "close", "no"]


def predicted_columns(record: PredictedRecord) -> dict[str, Any]:
    prediction, kind = record.prediction, kind_named(record.config["device"]["type"])
    row: dict[str, Any] = {
        "predicted_peak_mib": prediction.peak_bytes / MIB,
        "predicted_startup_peak_mib": prediction.startup_peak_bytes / MIB,
        "predicted_safe_mib": safe_bytes(prediction, kind) / MIB,
        "flops": prediction.flops.flops,
        "flops_reason": prediction.flops.flops_reason,
    }
    row |= {
        column: prediction.parts[part] / MIB
        for part, column in PART_COLUMNS.items()
        if part in prediction.parts
    }
    row |= {name: value for name, value in vars(prediction.parameters).items() if value is not None}
    if (limit := _limit_bytes(record)) is None:
        return row | {"fits_reason": _GROWING if prediction.is_growing else _NO_LIMIT}
    row |= {"fits": fits(prediction, kind, limit), "limit_mib": limit / MIB}
    return row if row["fits"] == "no" or not prediction.is_growing else row | _UNBOUNDED


def _limit_bytes(record: PredictedRecord) -> int | None:
    gib = record.config["measure"]["memory_gib"]
    return record.card_bytes if gib is None else int(gib * 1024 * MIB)


def fits(prediction: Prediction, kind: DeviceKind, limit_bytes: int) -> Fit:
    if safe_bytes(prediction, kind) <= limit_bytes:
        return "yes"
    return "close" if _tensor_bytes(prediction) + context_bytes(kind) <= limit_bytes else "no"


def safe_bytes(prediction: Prediction, kind: DeviceKind) -> float:
    """The least memory in which it fits even if the prediction is low by WORST_SHORTFALL."""
    tensors = _tensor_bytes(prediction) / (1 - WORST_SHORTFALL)
    return tensors * (1 + POOL_SHARE) + (context_bytes(kind) or LIBRARY_BYTES)


def context_bytes(kind: DeviceKind) -> int:
    return CONTEXT_BYTES if kind.own_memory else 0


def _tensor_bytes(prediction: Prediction) -> int:
    """A run must get through its build and first steps too."""
    return max(prediction.peak_bytes, prediction.startup_peak_bytes)
