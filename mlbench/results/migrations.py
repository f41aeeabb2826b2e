"""Bringing the JSON of an older record to the present schema. The file itself is not changed."""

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
_ONE_NOISE = (
    "These errors were measured with one draw of noise for all frames. Each frame now gets its "
    "own, so newer errors differ. Run the sweep in a new folder to get those."
)


def migrated(record: Json) -> Json:
    """A part of the wrong type is passed on as it is, for the schema to name."""
    return _from_format_1(record) if record["format_version"] == 1 else record


def _from_format_1(record: Json) -> Json:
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
    """A resumed folder keeps such a row beside new ones, so the row itself must say it."""
    frames, steps = drift.get("per_frame"), drift.get("compared_steps")
    if not (isinstance(frames, list) and isinstance(steps, int)):
        return
    for frame in frames:
        if isinstance(frame, dict):
            frame["compared_steps"] = steps // len(frames)
    if record.get("baseline") and isinstance(record.get("warnings"), list):
        record["warnings"].append({"kind": "one_noise", "text": _ONE_NOISE})
