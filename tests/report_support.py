"""Saved sweeps whose every figure is known: the baseline takes 10 ms and holds 8 MiB."""

import json
from pathlib import Path

MIB = 2**20
RULES = {"question": "What does it cost?", "columns": [], "compare_phases": []}
RULES |= {"shares": {}, "hours": {}}


def timing(sets_ms, busy=(), phases=("forward", "backward")):
    """Two rounds a set. The first phase takes a quarter of the step, and the second a half."""
    sets = [
        {
            "pid": 100 + i,
            "warmup_ms": [],
            "periodic_ms": {},
            "rounds": [
                {
                    "at_s": 2 * i + j,
                    "steps": 4,
                    "step_ms": ms,
                    "phases_ms": dict(zip(phases, (ms / 4, ms / 2), strict=False)),
                    "load": 2.0 if 2 * i + j + 1 in busy else 0.0,
                }
                for j in range(2)
            ],
        }
        for i, ms in enumerate(sets_ms)
    ]
    return {"pairing": "tight", "sets": sets, "every": {}, "stopped_by": "budget"}


def point(keys, ratios=(1, 1, 1), memory=1.0, status="ok", reason=None, drift=None, **how):
    """A record without its place in a sweep. `ratios` has one value for each set."""
    labels = {"workload": "custom", "model": None, "device": "cpu", "precision": "fp32"}
    labels |= {"optimizer": None, "compile": False} | {f"sweep.{k}": v for k, v in keys.items()}
    precision = {"weights": "fp32", "autocast": None, "tf32": False}
    config = {"sweep": keys, "device": {"type": "cpu"}, "precision": precision, "optimizer": None}
    record = {
        **{"format_version": 1, "status": status, "reason": reason, "traceback": None},
        **{"labels": labels, "config": config | {"rules": dict(RULES)}},
        **{"notes": [], "warnings": [], "baseline": None, "timing": None},
        "environment": {
            **{"machine": "bench-7", "cpu": "Some CPU", "cpus": 2, "threads": 1, "gpu": None},
            "versions": {"torch": "2.11.0"},
        },
    }
    if status != "ok":
        return record
    sizes = dict.fromkeys(["peak_bytes", "startup_peak_bytes"], round(8 * MIB * memory))
    return record | {
        "timing": timing([10.0 * ratio for ratio in ratios], **how),
        **{"counts": {}, "facts": {}, "drift": drift or {}, "profile": None},
        "parameters": {"params": 10, "trainable_params": 10},
        "flops": {"flops": None, "flops_reason": "not counted"},
        "memory": sizes | {"process_bytes": None, "reserved_bytes": None},
        "startup": {"build_s": 0.1, "compile_s": None},
    }


def save(folder: Path, *points) -> Path:
    """The first point is the others' baseline. Their folders are p0, p1 and so on."""
    sweep = {"id": f"id-{folder}", "name": folder.name, "started": "2026-01-02T03:04:05+00:00"}
    sweep["command"] = "python -m mlbench workload=custom -m"
    first = points[0]
    for index, record in enumerate(points):
        record = {"id": f"p{index}", "index": index, "sweep": sweep} | record
        if index:
            baseline = {"id": "p0", "labels": first["labels"], "reason": None, "timing": None}
            if first["status"] != "ok":
                baseline["reason"] = f"{first['status']}: {first['reason']}"
            elif record["timing"]:
                baseline |= {"counts": {}, "peak_bytes": first["memory"]["peak_bytes"]}
                baseline["timing"] = timing([10.0] * len(record["timing"]["sets"]))
            record["baseline"] = baseline
        (folder / record["id"]).mkdir(parents=True, exist_ok=True)
        (folder / record["id"] / "result.json").write_text(json.dumps(record))
    manifest = {"format_version": 1, "sweep": sweep, "argv": [], "cwd": "."}
    (folder / "sweep.json").write_text(json.dumps(manifest))
    return folder


def grid(folder: Path) -> Path:
    """200 points, 20 sizes by 10 depths, of which the 10 largest ran out of memory."""
    points = []
    for size in range(1, 21):
        for depth in range(1, 11):
            keys, ratio = {"size": size, "depth": depth}, size**0.7 / depth**0.5
            if size == 20:
                points.append(point(keys, status="oom", reason="it needs 9 GiB"))
                continue
            sets = [ratio * (1 + 0.03 * (i % 3) + 0.5 * (size == 7 and i == 2)) for i in range(8)]
            drift = {"drift_max": (depth - 1) * size / 1000}
            points.append(
                point(keys, sets, size + depth - 1, drift=drift, busy=(5, 6) * (size == 7))
            )
    return save(folder, *points)
