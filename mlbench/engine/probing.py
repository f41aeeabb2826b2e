"""What is found of a point while it has the machine to itself: its probe, output and drift."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from math import lcm
from pathlib import Path
from typing import Any

from mlbench.core import protocol
from mlbench.core.config import arguments, flatten, has_own_setup, rank_count
from mlbench.core.contract import SHAPE_CHANGED
from mlbench.core.point import Point
from mlbench.core.protocol import Columns, Command, Epoch, Failure, Flops, Probe
from mlbench.engine import capacity
from mlbench.engine.budget import LONG_STEP_S, PROBE_SHARE, Pace
from mlbench.engine.measurement import Findings, Measurement
from mlbench.engine.starting import Kept, Starter
from mlbench.launch import host
from mlbench.launch.command import CommandWorker
from mlbench.launch.launcher import AnyWorker
from mlbench.results.schema import Profile

TRACE = "trace.json"
_COSTLY_START_S = 0.3
_NOISE_SHARE = 0.1  # of a drift; a GPU's own rounding from run to run is far less
_HOST_TIMES = (
    "These are the host's times, since torch's profiler cannot see this GPU: an operator that "
    "waits for the queue gets the time of those before it. The phases do include the GPU's work."
)
_NOT_REPEATABLE = (
    "the baseline's output is not repeatable: it differs between two runs with one seed. "
    "Seed every source of randomness, as in numpy.random.default_rng(0)"
)


class Prober:
    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._repeats: dict[Measurement, Columns] = {}  # each baseline's drift from itself

    def probe(self, measurement: Measurement) -> None:
        """Build and step the point once, for its memory, its pace and its FLOPs."""
        began = host.now()
        self._alone_if_need_be(lambda: self._probe(measurement))
        measurement.time_spent.probe_s += host.now() - began

    def peak_over(self, measurement: Measurement, steps: int, short_epoch: Epoch | None) -> int:
        """The tensors' peak in a fresh run of that many steps, none of which is timed."""
        began, starter = host.now(), self._starter
        with starter.configured(starter.launch(measurement, short_epoch), measurement) as worker:
            probe = worker.ask(protocol.RunProbe(0, least_steps=steps))
            _hold_to_cap(probe, measurement.point, worker)
            findings = measurement.probed
            findings.process_bytes = max(findings.process_bytes, worker.look_at_memory())
            findings.probe.overhead_bytes = max(findings.probe.overhead_bytes, probe.overhead_bytes)
        measurement.time_spent.probe_s += host.now() - began
        return probe.peak_bytes

    def examine_baseline(self, baseline: Measurement, save_output: bool) -> None:
        """Save its output, if there are points to compare with it, and let it examine itself."""
        path = self._output_file(baseline)
        path.parent.mkdir(exist_ok=True)
        drift = protocol.MeasureDrift(str(path), is_baseline=True)
        self._examine(baseline, drift if save_output else None)

    def examine_member(self, measurement: Measurement, baseline: Measurement) -> None:
        """Compare its output with the baseline's, and let it examine itself."""
        if measurement.point.drift_reference:
            self.examine_against(measurement, measurement.point.drift_reference)
            return
        path, drift = self._output_file(baseline), None
        if not measurement.probed.probe.has_output:
            pass
        elif baseline.failure:
            measurement.drift.reasons["drift"] = f"the baseline has no output ({baseline.failure})"
        elif key := differing_task_key(baseline, measurement):
            measurement.drift.reasons["drift"] = f"its {key} differs from the baseline's"
            measurement.other_task = True
        elif not path.exists():
            measurement.drift.reasons["drift"] = "the baseline gave no output"
        else:
            drift = protocol.MeasureDrift(str(path), is_baseline=False)
        self._examine(measurement, drift)
        # A workload that always has drift draws its own noise, and its output is costly.
        if drift and not measurement.probed.probe.always_drift:
            self._drop_drift_if_noise(measurement, baseline, drift)

    def examine_against(self, measurement: Measurement, point: Point) -> None:
        """Like `examine_member`, against a point that is built for its output and never timed."""
        reference, drift = Measurement(point, measurement.folder), None
        key = differing_task_key(reference, measurement)
        if point.id == measurement.point.id and not point.failure:
            measurement.drift.reasons["drift"] = "this trial's output was not compared"
            measurement.other_task = True
        elif not measurement.probed.probe.has_output:
            pass
        elif key:
            measurement.drift.reasons["drift"] = f"its {key} differs from the baseline's"
        else:
            drift = self._save_output(reference, measurement)
        self._examine(measurement, drift)
        if drift and not measurement.probed.probe.always_drift:
            self._drop_drift_if_noise(measurement, reference, drift)

    def _save_output(
        self, reference: Measurement, measurement: Measurement
    ) -> protocol.MeasureDrift | None:
        """Returns the command that compares with it, or gives the measurement the reason."""
        path, began = self._output_file(measurement), host.now()
        path.parent.mkdir(exist_ok=True)
        save = protocol.MeasureDrift(str(path), is_baseline=True)
        try:
            if reference.point.failure:
                raise reference.point.failure
            reference.drift = self._ask_afresh(reference, {"drift": save})["drift"]
        except Failure as failure:
            if failure.status == "interrupted":
                raise
            reference.drift.reasons["drift"] = failure.reason
        measurement.time_spent.outputs_s += host.now() - began
        if reference.drift.values and path.exists():
            return protocol.MeasureDrift(str(path), is_baseline=False)
        why = reference.drift.reasons.get("drift", "it gave none")
        measurement.drift.reasons["drift"] = f"the baseline has no output at this size ({why})"
        return None

    def _drop_drift_if_noise(
        self, measurement: Measurement, baseline: Measurement, drift: protocol.MeasureDrift
    ) -> None:
        """Where there is a drift, build the baseline once more to see if it has one too."""
        found, began = measurement.drift, host.now()
        if not found.values or found == baseline.drift:
            return
        if baseline not in self._repeats:
            try:
                self._repeats[baseline] = self._ask_afresh(baseline, {"drift": drift})["drift"]
            except Failure as failure:
                if failure.status == "interrupted":
                    raise
                self._repeats[baseline] = baseline.drift  # no evidence against the drift
            measurement.time_spent.outputs_s += host.now() - began
        if _is_noise(found, self._repeats[baseline], baseline.drift):
            measurement.drift = Columns(dict.fromkeys(found.values), {"drift": _NOT_REPEATABLE})

    def clear_scratch(self, measurement: Measurement) -> None:
        if not measurement.point.keeps_cache:
            shutil.rmtree(self._starter.scratch(measurement.point), ignore_errors=True)

    def _probe(self, measurement: Measurement) -> None:
        point, starter = measurement.point, self._starter
        self.clear_scratch(measurement)  # so that the compile time is a cold one
        seconds, began = PROBE_SHARE * measurement.budget_s, host.now()
        with ExitStack() as stack:
            worker = stack.enter_context(
                starter.configured(starter.launch(measurement), measurement)
            )
            process_s = host.now() - began
            probe = worker.ask(protocol.RunProbe(seconds))
            if isinstance(worker, CommandWorker):  # which starts only when it is asked for steps
                process_s += max(0, worker.start_s - probe.build_s)
                measurement.first_steps = [worker.ask(protocol.ReadFirstSteps())]
            starter.sources.verify(worker, measurement)
            _hold_to_cap(probe, point, worker)
            process_bytes = worker.look_at_memory()
            pace = Pace.from_probe(probe, process_s, point.device_kind)
            if point.keeps_cache:  # only its first probe compiles from nothing
                probe.compile_s = starter.launcher.compile_s.setdefault(point.id, probe.compile_s)
            facts = worker.ask(protocol.ReadFacts())
            measurement.facts, measurement.warnings = facts.columns, facts.warnings
            modules = worker.ask(protocol.ListModules())
            measurement.modules = {name.partition(".")[0] for name in modules}
            starter.launcher.preload(starter.launcher.launch_of(point.config), modules)
            profile = (
                _profile(worker, pace, measurement, starter.scratch(point))
                if point.measure["profile"]
                else None
            )
            flops = _flops(worker, probe, pace, 2.5 * seconds)
            if not worker.has_failed:
                measurement.precision_warnings = worker.ask(protocol.CheckPrecision())
            on_host = process_bytes + worker.startup_bytes
            footprint = capacity.footprint(point, probe.device_memory, on_host, probe.ranks)
            measurement.findings = Findings(probe, process_bytes, footprint, pace, flops, profile)
            if not worker.has_failed and self._is_worth_keeping(measurement):
                worker.pause()
                starter.kept[measurement] = Kept(worker, stack.pop_all())

    def _is_worth_keeping(self, measurement: Measurement) -> bool:
        """Whether the probe's worker should go on as the first set's, which spares a build."""
        asked = measurement.point.measure
        is_costly = measurement.probed.pace.overhead_s > _COSTLY_START_S
        if not is_costly or asked["warmup"] is not None or asked["profile"]:
            return False
        kept = [*self._starter.kept, measurement]
        return self._starter.capacity.fit_together(kept, alive=kept, share=capacity.KEPT_SHARE)

    def _output_file(self, baseline: Measurement) -> Path:
        return self._starter.scratch(baseline.point) / "output.pt"

    def _examine(self, measurement: Measurement, drift: protocol.MeasureDrift | None) -> None:
        """Ask a new worker, which has never stepped and whose memory is not reported."""
        commands: dict[str, Command[Columns]] = {"drift": drift} if drift else {}
        if measurement.probed.probe.has_examine:
            commands["examine"] = protocol.Examine()
        began = host.now()
        answers = self._ask_afresh(measurement, commands) if commands else {}
        measurement.drift = answers.get("drift", measurement.drift)
        measurement.add_facts(answers.get("examine", Columns()))
        measurement.time_spent.outputs_s += host.now() - began

    def _ask_afresh(
        self, measurement: Measurement, commands: dict[str, Command[Columns]]
    ) -> dict[str, Columns]:
        answers: dict[str, Columns] = {}

        def ask() -> None:
            starter = self._starter
            with starter.configured(starter.launch(measurement), measurement) as worker:
                worker.ask(protocol.Build())
                for subject, command in commands.items():
                    answers[subject] = worker.ask(command)
                starter.sources.verify(worker, measurement)

        try:
            self._alone_if_need_be(ask)
        except Failure as failure:
            if failure.status not in ("oom", "skipped"):
                raise
            for subject in commands.keys() - answers.keys():  # the step fits: its times stand
                answers[subject] = Columns(reasons={subject: failure.reason})
        return answers

    def _alone_if_need_be(self, action: Callable[[], None]) -> None:
        """Do it again without the kept workers if it ran out of memory beside them."""
        try:
            action()
        except Failure as failure:
            if not (failure.oom and not failure.oom.capped and self._starter.kept):
                raise
            self._starter.end_kept()
            action()


def _hold_to_cap(probe: Probe, point: Point, worker: AnyWorker) -> None:
    """A peak may be too brief to be seen from outside."""
    cap = capacity.tensor_cap(point, worker.cap)
    if cap and max(probe.startup_peak_bytes, probe.peak_bytes) > cap:
        raise Failure("oom", "")


def _is_noise(found: Columns, repeat: Columns, none: Columns) -> bool:
    """Whether the baseline's drift from itself rivals the one found. `none` is a drift of zero."""
    if repeat.reasons.get("drift", "").startswith(SHAPE_CHANGED):
        return True
    for name, ideal in none.values.items():
        own, again = found.values.get(name), repeat.values.get(name)
        are_numbers = all(isinstance(value, int | float) for value in (own, again, ideal))
        if are_numbers and again != ideal and abs(again - ideal) >= _NOISE_SHARE * abs(own - ideal):
            return True
    return False


def differing_task_key(baseline: Measurement, other: Measurement) -> str | None:
    """The first key by which the two compute different things. One of them has been probed."""
    keys = [key for m in (baseline, other) if m.findings for key in m.findings.probe.task_keys]

    def task(measurement: Measurement) -> dict[str, Any]:
        config = measurement.point.config
        model = dict(flatten(config["model"] or {}))
        alike = [key.removeprefix("model.") for key in config["rules"]["same_model"]]
        return {
            "workload": measurement.point.choices["workload"],
            "seed": config["seed"],
            # A script's output is its losses, which depend on how its ranks divide the data.
            "device.count": rank_count(config) if has_own_setup(config) else None,
            "config": config.get("config") if has_own_setup(config) else None,
            "model": {key: value for key, value in model.items() if key not in alike},
            **{key: arguments(config).get(key) for key in keys},
        }

    ours, theirs = task(other), task(baseline)
    return next((key for key in ours if ours[key] != theirs[key]), None)


def _profile(worker: AnyWorker, pace: Pace, measurement: Measurement, scratch: Path) -> Profile:
    """The trace is written in `scratch`, since a command's guard allows no other place."""
    scratch.mkdir(exist_ok=True)
    steps = 3 if pace.step_s < LONG_STEP_S else 1
    try:
        operators = worker.ask(protocol.Trace(steps, str(scratch / TRACE)))
    except Failure as failure:
        return Profile(trace=None, reason=failure.reason or "out of memory")
    shutil.move(scratch / TRACE, measurement.folder / TRACE)
    note = None if measurement.point.device_kind.is_profiled else _HOST_TIMES
    return Profile(trace=TRACE, operators=operators, note=note)


def _flops(worker: AnyWorker, probe: Probe, pace: Pace, seconds: float) -> Flops:
    steps = lcm(*probe.every.values())
    if steps > 1 and steps * pace.step_s > seconds:
        return Flops(None, f"counting {steps} steps would outlast the budget")
    try:
        return worker.ask(protocol.CountFlops(steps))
    except Failure as failure:
        return Flops(None, f"counting failed: {failure.reason or 'no memory'}")
