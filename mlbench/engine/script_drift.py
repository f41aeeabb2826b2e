"""A script's drift. Each run reports its first steps, so this seldom takes a further one."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from mlbench.core.changes import asked_changes, without_changes
from mlbench.core.config import Config
from mlbench.core.point import Point
from mlbench.core.protocol import Columns, Failure, FirstSteps, ReadFirstSteps
from mlbench.engine.measurement import Measurement
from mlbench.engine.probing import differing_task_key
from mlbench.engine.starting import Starter
from mlbench.launch import host

OTHER_BATCHES = "the change alters the batches, so its losses cannot be compared"
_UNSEEDED = (
    "the script's batches differ between two runs with one seed. Seed every source of "
    "randomness, as in numpy.random.default_rng(0)"
)
_COLUMNS = ("drift_max", "drift_rel")
OWN = "drift_own"  # the reference's drift_rel from itself


class ScriptDrift:
    """A change is held against the unchanged script, and all else against the baseline."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter

    def find(self, measurement: Measurement, is_compared: bool) -> None:
        """`is_compared` says that others have it as their baseline."""
        point, baseline = measurement.point, measurement.baseline
        own, changes = measurement.first_steps[0], asked_changes(point.config)
        is_change = bool(changes) and (
            not baseline or changes != asked_changes(baseline.point.config)
        )
        if not own.outputs or measurement.other_task:
            return
        if point.drift_reference:
            reference = point.drift_reference
        elif is_change:
            reference = replace(point, config=without_changes(point.config))
        elif (
            baseline and not baseline.failure and (key := differing_task_key(baseline, measurement))
        ):
            measurement.drift.reasons["drift"] = f"its {key} differs from the baseline's"
            measurement.other_task = True
            return
        elif baseline and baseline.failure:
            measurement.drift.reasons["drift"] = f"the baseline has no output ({baseline.failure})"
            return
        elif baseline or is_compared:
            reference = point.baseline or point
        else:
            return
        began = host.now()
        try:
            runs = self._runs(reference, measurement, fewest=2 if is_change and own.changed else 1)
            measurement.drift = drift(own, runs, is_change)
        except Failure as failure:
            if failure.status == "interrupted":
                raise
            measurement.drift.reasons["drift"] = f"the run to compare it with failed ({failure})"
        measurement.time_spent.outputs_s += host.now() - began

    def _runs(self, reference: Point, beside: Measurement, fewest: int) -> list[FirstSteps]:
        key = _identity(reference.config)
        runs = self._starter.launcher.first_steps.setdefault(key, [])
        for one in filter(None, (beside.baseline, beside)):
            same = [one.point.config]
            if one.first_steps and not one.first_steps[0].changed:
                same.append(without_changes(one.point.config))
            if key in map(_identity, same):
                runs += [run for run in one.first_steps if not any(run is old for old in runs)]
        while len(runs) < fewest:
            if reference.failure:
                raise reference.failure
            fresh = Measurement(reference, beside.folder)
            with self._starter.configured(self._starter.launch(fresh), fresh) as worker:
                runs.append(worker.ask(ReadFirstSteps()))
        return runs


def drift(own: FirstSteps, references: Sequence[FirstSteps], is_change: bool) -> Columns:
    """Other code may draw other batches on purpose. A change that does has no drift to show."""
    reference, *repeats = references
    if is_change and _has_other_batches(own, reference):
        is_unseeded = any(_has_other_batches(one, reference) for one in repeats)
        return _unknown(_UNSEEDED if is_unseeded else OTHER_BATCHES)
    found = _distance(own, reference)
    from_itself = [_distance(one, reference).values["drift_rel"] for one in repeats]
    if not from_itself or None in from_itself:
        found.values[OWN], found.reasons[OWN] = None, "no second run could be compared"
    else:
        found.values[OWN] = max(from_itself)
    return found


def _distance(own: FirstSteps, reference: FirstSteps) -> Columns:
    if len(own.outputs) != len(reference.outputs):
        return _unknown("its first steps have another number of losses or outputs")
    pairs = list(zip(own.outputs, reference.outputs, strict=True))
    if any((ours is None) != (theirs is None) for ours, theirs in pairs):
        return _unknown("its output or the one to compare it with is not finite")
    gaps = [abs((ours or 0) - (theirs or 0)) for ours, theirs in pairs]
    size = math.hypot(*filter(None, reference.outputs))
    if any(gaps) and not size:
        return _unknown("the output to compare it with is all zero")
    return Columns({"drift_max": max(gaps), "drift_rel": math.hypot(*gaps) / (size or 1)})


def _has_other_batches(own: FirstSteps, reference: FirstSteps) -> bool:
    """A framework may read ahead, so one may have drawn more."""
    pairs = zip(own.batches, reference.batches, strict=False)
    return not all(math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in pairs)


def _unknown(reason: str) -> Columns:
    return Columns(dict.fromkeys(_COLUMNS), {"drift": reason})


def _identity(config: Config) -> str:
    return json.dumps({k: v for k, v in config.items() if k != "measure"}, sort_keys=True)
