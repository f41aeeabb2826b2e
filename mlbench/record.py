"""`result.json`: all that is known of one point, and its baseline's side of the same rounds.

Every release must open what an earlier one wrote. See docs/results.md before changing a field.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlbench.errors import UserError

if TYPE_CHECKING:
    from mlbench.engine.measurement import Measurement

FORMAT_VERSION = 1
FILE = "result.json"
STATUSES = ("ok", "skipped", "oom", "timeout", "error", "interrupted")
ANSWERS = ("ok", "skipped", "oom")

Record = dict[str, Any]

# What readers rely on, beyond what computing a row's figures already tries.
_SHAPE: dict[str, Any] = {
    "id": str,
    "index": int,
    "labels": dict,
    "notes": [str],
    "warnings": [{"kind": str, "text": str}],
    "sweep": {"id": str, "name": str, "started": str, "command": str | None},
    "environment": {"machine": str, "versions": dict},
    "config": {"rules": {"question": str | None, "columns": [str], "compare_phases": [str]}},
    "timing": dict | None,
    "baseline": dict | None,
}
_BASELINE_SHAPE = {"id": str, "labels": dict, "counts": dict | None}


class NewerFormat(UserError):
    pass


def make(measurement: "Measurement", sweep: dict[str, Any], environment: dict[str, Any]) -> Record:
    point, probe, failure = measurement.point, measurement.probe, measurement.failure
    record = {
        "format_version": FORMAT_VERSION,
        "id": point.id,
        "index": point.index,
        "status": failure.status if failure else "ok",
        "reason": failure and failure.reason,
        "traceback": failure and failure.traceback,
        "oom": failure and failure.oom,
        "sweep": sweep,
        "labels": point.labels,
        "config": point.config,
        "source": point.source,
        "environment": environment | {key: probe.get(key) for key in ("threads", "tf32")},
        "notes": [*point.notes, *probe.get("notes", [])],
        "warnings": [],
        "baseline": _baseline(measurement),
        "timing": measurement.timing and asdict(measurement.timing),
    }
    if not failure:
        record |= _findings(measurement)
    # JSON has no infinity, which a config may hold.
    return json.loads(json.dumps(record), parse_constant=str)


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged: {getattr(error, 'strerror', None) or error}."
        ) from error
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise UserError(f"{path} is not an mlbench record: it has no format_version.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this mlbench reads up to {FORMAT_VERSION}. "
            "Upgrade mlbench."
        )
    return record


def check_shape(record: Record) -> None:
    """Raises ValueError, naming the field."""

    def check(value: Any, shape: Any, where: str) -> None:
        kind: Any = type(shape) if isinstance(shape, dict | list) else shape
        if not isinstance(value, kind):
            raise ValueError(f"{where.lstrip('.')} is missing or of the wrong type")
        if isinstance(shape, dict):
            for key in shape:
                check(value.get(key), shape[key], f"{where}.{key}")
        elif isinstance(shape, list):
            for item in value:
                check(item, shape[0], where)

    check(record, _SHAPE, "")
    if record["baseline"] is not None:
        check(record["baseline"], _BASELINE_SHAPE, "baseline")


def _baseline(measurement: "Measurement") -> dict[str, Any] | None:
    if (point := measurement.point.baseline) is None:
        return None
    entry = {"id": point.id, "labels": point.labels, "reason": None, "timing": None}
    if (baseline := measurement.baseline) is None:
        return entry
    if baseline.failure:
        return entry | {"reason": f"{baseline.failure.status}: {baseline.failure.reason}"}
    return entry | {
        "counts": baseline.probe["counts"],
        "peak_bytes": baseline.probe["peak_bytes"],
        "timing": measurement.baseline_timing and asdict(measurement.baseline_timing),
    }


def _findings(measurement: "Measurement") -> dict[str, Any]:
    probe = measurement.probe
    sizes = ("peak_bytes", "startup_peak_bytes", "growth_bytes")
    return {
        "warnings": [{"kind": "workload", "text": text} for text in measurement.warnings],
        "counts": probe["counts"],
        "facts": measurement.facts,
        "drift": measurement.drift,
        "parameters": probe["parameters"],
        "flops": probe["flops"],
        "profile": probe.get("profile"),
        "memory": {
            **{key: probe[key] for key in sizes},
            "method": probe["memory_method"],
            "process_bytes": probe["process_bytes"],
            "process_method": "resident memory added since the worker started, polled every 10 ms",
            "reserved_bytes": (probe["pool"] or {}).get("reserved"),
            "reserved_method": "the allocator's pool" if probe["pool"] else "a CPU has no pool",
        },
        "startup": {
            **{key: probe[key] for key in ("build_s", "first_step_ms", "compile_s")},
            "compile_cache": None if probe["compile_s"] is None else "cold",
            "probe_steps_ms": probe["steps_ms"],
        },
        "interval": {"level": 0.95, "unit": "a set of fresh processes"},
    }
