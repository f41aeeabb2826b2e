"""Saved sweeps whose every number is known: the baseline takes 10 ms and holds 8 MiB.

`point` makes a record's JSON, which a test may edit, and `save` writes points as a sweep.
"""

import json
from pathlib import Path

from mlbench.modes import table_of
from mlbench.report import terminal
from mlbench.results.rows import read_folder

MIB = 2**20


def config(keys):
    measure = {"seconds": 20, "interval": 0.01, "timeout": 600, "memory_gib": None}
    measure |= {"sets": None, "steps": None, "warmup": None, "profile": False}
    rules = {"question": "What does it cost?", "cpu": [], "gpu": [], "reference": [], "allowed": {}}
    rules |= {"same_model": [], "columns": [], "compare_phases": [], "shares": {}, "hours": {}}
    return {
        "workload": {"_target_": "steps.Step"},
        "sweep": keys,
        "model": None,
        "optimizer": None,
        "device": {"type": "cpu", "index": 0, "threads": 1},
        "precision": {"weights": "fp32", "autocast": None, "tf32": False},
        "compile": False,
        "seed": 0,
        "measure": measure,
        "rules": rules | {"config_columns": {"category": "optimizer.category"}},
    }


def timing(sets_ms, busy=(), phases=("forward", "backward"), rounds=2):
    """The first phase takes a quarter of the step, and the second a half. `busy` counts from 1."""
    sets = [
        {
            "pid": 100 + i,
            "warmup_ms": [],
            "periodic_ms": {},
            "rounds": [
                {
                    "at_s": rounds * i + j,
                    "first_step": 4 * j,
                    "steps": 4,
                    "step_ms": ms,
                    "phases_ms": dict(zip(phases, (ms / 4, ms / 2), strict=False)),
                    "load": 2.0 if rounds * i + j + 1 in busy else 0.0,
                }
                for j in range(rounds)
            ],
        }
        for i, ms in enumerate(sets_ms)
    ]
    return {"pairing": "tight", "sets": sets, "every": {}, "stopped_by": "budget"}


def point(keys, ratios=(1, 1, 1), memory=1.0, status="ok", reason=None, drift=None, **how):
    """A record without its place in a sweep. `ratios` has one value for each set."""
    labels = {"workload": "custom", "model": None, "device": "cpu", "precision": "fp32"}
    labels |= {"optimizer": None, "compile": False} | {f"sweep.{k}": v for k, v in keys.items()}
    record = {
        **{"format_version": 2, "status": status, "reason": reason, "traceback": None},
        **{"labels": labels, "config": config(keys), "imports": {}},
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
        **{"counts": {}, "facts": {}, "drift": drift or {}, "reasons": {}, "profile": None},
        "parameters": {"params": 10, "trainable_params": 10},
        "flops": {"flops": None, "flops_reason": "not counted"},
        "memory": sizes | {"process_bytes": None, "reserved_bytes": None},
        "startup": {"build_s": 0.1, "compile_s": None, "probe_steps_ms": [10.0 * ratios[0]] * 4},
    }


def point_id(index):
    return f"p{index}-0123456789"


def record_file(folder: Path, index: int) -> Path:
    return folder / point_id(index) / "result.json"


def save(folder: Path, *points) -> Path:
    """Write the points as a sweep, with the first as the others' baseline."""
    sweep = {"id": f"id-{folder}", "name": folder.name, "started": "2026-01-02T03:04:05+00:00"}
    sweep["command"] = "python -m mlbench workload=custom -m"
    for index, own in enumerate(points):
        record = {"id": point_id(index), "index": index, "sweep": sweep} | own
        if index:
            record["baseline"] = _baseline(points[0], own)
        record_file(folder, index).parent.mkdir(parents=True, exist_ok=True)
        record_file(folder, index).write_text(json.dumps(record))
    manifest = {"format_version": 2, "sweep": sweep, "argv": [], "cwd": "."}
    (folder / "sweep.json").write_text(json.dumps(manifest))
    return folder


def saved_results(folder: Path, *points):
    """Save the points, and read them back."""
    results, problems = read_folder(save(folder, *points))
    assert not problems
    return results


def _baseline(first, own):
    baseline = {"id": point_id(0), "labels": first["labels"], "reason": None, "timing": None}
    if first["status"] != "ok":
        return baseline | {"reason": f"{first['status']}: {first['reason']}"}
    if own["timing"] is None:
        return baseline
    sets = own["timing"]["sets"]
    return baseline | {
        "counts": first["counts"],
        "peak_bytes": first["memory"]["peak_bytes"],
        "timing": timing([10.0] * len(sets), rounds=len(sets[0]["rounds"])),
    }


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


def print_table(results):
    terminal.print_table(results, table_of)
