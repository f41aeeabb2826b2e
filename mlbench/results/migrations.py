"""Bringing the JSON of an older record to the present schema. The file itself is not changed."""

import contextlib
from typing import Any

from mlbench.core.config import select
from mlbench.core.protocol import Columns

Json = dict[str, Any]

# Format 1 left these to the report. A workload now declares them.
_FORMAT_1_STYLES: dict[str, Json] = {
    "loss_step": {"shown": False},
    "skipped_steps": {"shown": False},
    "compared_steps": {"shown": False},
    "gripper_mismatch": {"out_of": "compared_steps"},
    "grad_cosine": {"ideal": 1, "ideal_means": "1 is the baseline's gradient"},
}
_FEW_STEPS = (
    "saved in format 1, which kept no single step's time, so work that a step does only now and "
    "then may be missed"
)
_ONE_NOISE = (
    "These errors were measured with one draw of noise for all frames. Each frame now gets its "
    "own, so newer errors differ. Run the sweep in a new folder to get those."
)


def migrated(record: Json) -> Json:
    """A part of the wrong type is passed on as it is, for the schema to name."""
    if record["format_version"] < 2:
        record = _from_format_1(record)
    if record["format_version"] < 3:
        _from_format_2(record)
    return record


def migrated_manifest(manifest: Json) -> Json:
    if manifest["format_version"] < 3 and isinstance(manifest.get("sweep"), dict):
        manifest["release"] = "0.1.0"
        _name_the_mode(manifest["sweep"])
        if isinstance(tuning := manifest.get("tuning"), dict):
            manifest["sweep"]["mode"], manifest["state"] = "tune", tuning
            manifest["marks"] = {
                "best": select(tuning, "ranking.0"),
                "largest": tuning.get("largest"),
            }
    return manifest


def _name_the_mode(sweep: Any) -> None:
    if isinstance(sweep, dict) and sweep.get("predicted") is True:
        sweep["mode"] = "estimate"


def _from_format_2(record: Json) -> None:
    """Format 2 stored the counts and the FLOPs of one rank."""
    _name_the_mode(record.get("sweep"))
    ranks = select(record, "config.device.count", 1)
    _multiply(record.get("counts"), ranks)
    _multiply(record.get("flops"), ranks)
    if isinstance(labels := select(record, "baseline.labels"), dict):
        _multiply(select(record, "baseline.counts"), labels.get("device.count", ranks))
    if record.get("imports") is None:
        record["imports"] = {}


def _multiply(numbers: Any, factor: Any) -> None:
    if isinstance(numbers, dict) and type(factor) is int:
        numbers |= {k: v * factor for k, v in numbers.items() if type(v) in (int, float)}


def _number_the_steps(timing: Any) -> None:
    """Format 1 did not say which steps ran between rounds, so they are counted without those."""
    with contextlib.suppress(TypeError, KeyError):
        for one in timing["sets"]:
            step = len(one["warmup_ms"])
            for timed in one["rounds"]:
                timed["first_step"] = step
                step += timed["steps"]


def _from_format_1(record: Json) -> Json:
    _number_the_steps(record.get("timing"))
    _number_the_steps(select(record, "baseline.timing"))
    if record.get("status") == "ok" and isinstance(record.get("notes"), list):
        record["notes"].append(_FEW_STEPS)
    config, facts, drift = (record.get(part) for part in ("config", "facts", "drift"))
    if isinstance(config, dict) and isinstance(config.get("rules"), dict):
        config["rules"]["config_columns"] = {"category": "optimizer.category"}
    if not (isinstance(facts, dict) and isinstance(drift, dict)):
        return record
    if select(config, "workload._target_") == "mlbench.workloads.vla_infer.VLAInfer":
        _mark_one_noise(record, drift)
    whole = {"examine": facts.pop("examine_reason", None), "drift": drift.pop("drift_reason", None)}
    facts, drift = Columns.from_dict(facts), Columns.from_dict(drift)
    why_no_drift = str(whole["drift"])
    names = facts.values.keys() | drift.values.keys()
    return record | {
        "facts": facts.values,
        "drift": drift.values,
        "reasons": facts.reasons | drift.reasons | {k: v for k, v in whole.items() if v},
        "other_task": why_no_drift.startswith("its ") and why_no_drift.endswith("the baseline's"),
        "column_styles": {name: _FORMAT_1_STYLES[name] for name in names & _FORMAT_1_STYLES.keys()},
    }


def _mark_one_noise(record: Json, drift: Json) -> None:
    """Such a row may be loaded beside new ones, so the row itself must say it."""
    frames, steps = drift.get("per_frame"), drift.get("compared_steps")
    if not (isinstance(frames, list) and isinstance(steps, int)):
        return
    for frame in frames:
        if isinstance(frame, dict):
            frame["compared_steps"] = steps // len(frames)
    if record.get("baseline") and isinstance(record.get("warnings"), list):
        record["warnings"].append({"kind": "one_noise", "text": _ONE_NOISE})
