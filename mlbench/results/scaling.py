"""Scaling efficiency: what several ranks do together, against as many lone ranks."""

from collections.abc import Mapping
from typing import Any

from mlbench.core.config import has_process_group, rank_count
from mlbench.results.schema import MeasuredRecord, Record

EFFICIENCY = "scaling_efficiency"
EFFICIENCY_COLUMNS = (EFFICIENCY, f"{EFFICIENCY}_low", f"{EFFICIENCY}_high")
_COUNT = "device.count"
_NOT_THE_POINT = (_COUNT, "parallel", "repeat")


def baseline_ranks(record: Record) -> int:
    """A key that is no label has one value in the whole sweep."""
    labels = record.baseline.labels if record.baseline else {}
    return labels.get(_COUNT, rank_count(record.config))


def is_against_one_rank(record: Record) -> bool:
    """Whether it has several ranks, and its baseline is the same point on one."""
    if record.baseline is None or rank_count(record.config) == 1 or baseline_ranks(record) != 1:
        return False
    own, theirs = record.labels, record.baseline.labels
    keys = {*own, *theirs}.difference(_NOT_THE_POINT)
    return all(own.get(key) == theirs.get(key) for key in keys)


def efficiency_columns(record: MeasuredRecord, compared: Mapping[str, Any]) -> dict[str, Any]:
    """The throughput over `count` times that of one rank. `compared` has the ratios' columns."""
    ranks = rank_count(record.config)
    if ranks == 1:
        return dict.fromkeys(EFFICIENCY_COLUMNS, 1.0) if has_process_group(record.config) else {}
    if not is_against_one_rank(record):
        reason = "it is not compared with the same point on one rank"
    elif compared.get("ratio") is None:
        reason = compared["ratio_reason"]
    elif "throughput_ratio" not in compared:
        reason = "the work in a step is not counted, so there is no throughput"
    else:
        ends = (compared[f"throughput_ratio{end}"] for end in ("", "_low", "_high"))
        return dict(zip(EFFICIENCY_COLUMNS, (end and end / ranks for end in ends), strict=True))
    return dict.fromkeys(EFFICIENCY_COLUMNS) | {f"{EFFICIENCY}_reason": reason}
