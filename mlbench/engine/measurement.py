"""All that the engine learns about one point."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from mlbench.core.device_kinds import MIB, DeviceKind
from mlbench.core.point import Point
from mlbench.core.protocol import (
    Columns,
    Epoch,
    Facts,
    Failure,
    FirstSteps,
    Flops,
    Probe,
    SourceFile,
    Watching,
)
from mlbench.engine.budget import Pace
from mlbench.results.causes import Watched
from mlbench.results.schema import MeasuredRecord, Profile, TimeSpent, Timing

_PER_TENSOR_BYTE = 1.5  # the C library keeps blocks that were freed, and kernels have buffers
_LIBRARIES = 48 * MIB  # what torch's kernels set up on first use


@dataclass
class Findings:
    """What probing a point found."""

    probe: Probe
    process_bytes: int
    footprint: dict[str, int]  # one worker's bytes, by the name of each memory
    pace: Pace
    flops: Flops
    profile: Profile | None


@dataclass(eq=False)
class Measurement:
    point: Point
    folder: Path  # for its log and its trace
    failure: Failure | None = None
    findings: Findings | None = None
    facts: Columns = field(default_factory=Columns)
    drift: Columns = field(default_factory=Columns)
    first_steps: list[FirstSteps] = field(default_factory=list)  # from each run of a script
    other_task: bool = False  # than its baseline's, so that it has no drift
    warnings: list[str] = field(default_factory=list)
    precision_warnings: list[str] = field(default_factory=list)
    imports: dict[str, SourceFile] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # the top-level ones that its probe imported
    # By their paths in a revision's side: the code that it loaded, and the files that it opened.
    loaded: set[str] = field(default_factory=set)
    opened: set[str] = field(default_factory=set)
    epoch: Epoch | None = None
    later_peak_bytes: int = 0  # in the steps that the probe did not reach
    timing: Timing | None = None
    baseline: "Measurement | None" = None
    baseline_timing: Timing | None = None  # from the same rounds as `timing`
    earlier: MeasuredRecord | None = None  # whose sets the new ones are added to
    time_spent: TimeSpent = field(default_factory=TimeSpent)
    watched: Watched | None = None  # by line, in the same rounds as its baseline
    watching: Watching | None = None  # in a copy, whose workers do that

    @property
    def budget_s(self) -> float:
        """The seconds that this run may spend on it."""
        asked = self.point.measure["seconds"]
        return asked - self.earlier.used_budget_s if self.earlier else asked

    @property
    def probing_s(self) -> float:
        return self.time_spent.probe_s + self.time_spent.outputs_s

    def with_earlier(self, timing: Timing) -> Timing:
        """Its new timing, after the sets that were saved before."""
        return _joined(self.earlier.timing if self.earlier else None, timing)

    def baseline_with_earlier(self, timing: Timing) -> Timing:
        return _joined(self.earlier.paired_timing if self.earlier else None, timing)

    @property
    def probed(self) -> Findings:
        assert self.findings is not None, "a point is probed before it is timed"
        return self.findings

    @property
    def peak_bytes(self) -> int:
        return max(self.probed.probe.peak_bytes, self.later_peak_bytes)

    @property
    def flops(self) -> Flops:
        """Of all its ranks."""
        one = self.probed.flops
        total = None if one.flops is None else self.probed.probe.ranks * one.flops
        return Flops(total, one.flops_reason, one.attention)

    @property
    def untracked_bytes(self) -> int:
        probe = dataclasses.replace(self.probed.probe, peak_bytes=self.peak_bytes)
        return untracked_bytes(probe, self.probed.process_bytes, self.point.device_kind)

    def add_facts(self, columns: Columns) -> None:
        """Lay these over the earlier facts. An unknown value never replaces a known one."""
        known = {name: value for name, value in self.facts.values.items() if value is not None}
        unknown = {name for name, value in columns.values.items() if value is None}
        values = self.facts.values | columns.values | {n: known[n] for n in unknown & known.keys()}
        reasons = self.facts.reasons | columns.reasons
        self.facts = Columns(
            values, {n: why for n, why in reasons.items() if values.get(n) is None}
        )

    def take_timed_facts(self, facts: Facts, is_first_set: bool) -> None:
        """Keep the first timed worker's facts, unless only another has something to warn of."""
        if self.warnings:
            wanted = is_first_set and bool(facts.warnings)
        else:
            wanted = is_first_set or bool(facts.warnings)
        if wanted:
            self.add_facts(facts.columns)
            self.warnings = facts.warnings


def _joined(earlier: Timing | None, later: Timing) -> Timing:
    if earlier is None:
        return later
    return replace(
        later,
        pairing="loose" if earlier.pairing == "loose" else later.pairing,
        sets=[*earlier.sets, *later.sets],
        every=earlier.every | later.every,
        additions=earlier.additions + 1,
        unseen=earlier.unseen and later.unseen,
    )


def untracked_bytes(probe: Probe, process_bytes: int, kind: DeviceKind) -> int:
    """The bytes beyond the tensors', or 0 if the usual overheads explain them."""
    tensors = max(probe.peak_bytes, probe.startup_peak_bytes)
    usual = _PER_TENSOR_BYTE * tensors + _LIBRARIES + probe.overhead_bytes
    return process_bytes - tensors if kind.is_host and process_bytes > usual else 0
