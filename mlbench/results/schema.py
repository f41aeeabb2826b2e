"""The shape of `result.json` and `sweep.json`.

Every release must open what an earlier one wrote. See docs/contributing.md before changing a field.
"""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import astuple

from mlbench.core.config import Config
from mlbench.core.contract import ColumnStyle
from mlbench.core.protocol import (
    Edit,
    FailedStatus,
    Flops,
    Operator,
    OutOfMemory,
    Parameters,
    Prediction,
    SourceFile,
)

FORMAT_VERSION = 3
ANSWERS = ("ok", "skipped", "oom")  # the statuses that say something about the point itself
EPOCH_END = "epoch_end"  # the periodic phase of what follows a pass over the training loader
POWER_CAP = "power cap"  # the one cause in `GpuState.throttled` that is normal for a busy card

CAUSE_KINDS = ("setting", "time", "memory", "host_reads")

Status = Literal["ok", FailedStatus]
Pairing = Literal["tight", "loose", "none"]
Bytes = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)]


class SweepInfo(Struct, kw_only=True):
    id: str
    started: str  # ISO 8601
    name: str
    command: str | None = None  # None for a call from Python
    mode: str = "sweep"  # the question that it answers: a module under modes/
    predicted: bool = False  # its records are predictions, and nothing in it is measured

    def __post_init__(self) -> None:
        if datetime.fromisoformat(self.started).tzinfo is None:
            raise ValueError("the sweep's start has no time zone")


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    sweep: SweepInfo
    argv: list[str] | None
    cwd: str
    release: str  # of mlbench, which alone may add to the folder
    marks: dict[str, str | list[str] | None] = {}  # by column, the ids for which it is true
    state: dict[str, Any] | None = None  # what its mode has found, in that mode's own shape


class Environment(Struct, kw_only=True):
    machine: str
    platform: str | None = None
    versions: dict[str, str | None]
    packages: dict[str, str] = {}  # the versions of those imported, in a sweep with env.python
    cpu: str | None = None
    cpus: int = 1
    cpu_quota: float | None = None
    cpu_has: dict[str, bool] = {}
    memory_bytes: int | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None
    gpu: str | None = None
    gpu_lacks: list[str] = []
    threads: int | None = None
    tf32: dict[str, bool] | None = None


class Round(Struct, kw_only=True, omit_defaults=True):
    """One worker's slice."""

    at_s: float
    first_step: int  # the number of its first timed step
    steps: Annotated[int, Meta(ge=1)]
    step_ms: float  # without periodic work
    phases_ms: dict[str, float]
    phase_pass_ms: float | None = None  # the step, where phases are timed in a pass of their own
    calls_ms: list[float] | None = None
    steps_ms: list[float] | None = None
    lead_in_ms: list[float] = []
    streams_ms: dict[str, list[list[float]]] = {}  # by item and stream, the wait for each arrival
    waited: float | None = None  # the share of the slice that a thread waited for a core
    load: float  # the cores that other processes used


class GpuState(Struct):
    other_processes: int | None
    throttled: list[str] | None


class TimedSet(Struct, kw_only=True):
    """All that one fresh process timed."""

    pid: int
    warmup_ms: list[float]
    rounds: Annotated[list[Round], Meta(min_length=1)]
    periodic_ms: dict[str, list[float]] = {}
    recompiled: int = 0
    backlog: int = 0  # items that its steps left waiting for their helpers
    gpu: GpuState | None = None
    swapped_bytes: int | None = None  # swap's growth in its rounds, on a GPU in the host's memory
    # Both are sums over its timed steps: what all ranks handled, and a script's calls to torch.
    counts: dict[str, float] = {}
    holds: dict[str, float] = {}


class Timing(Struct, kw_only=True):
    """One point's side of a group's rounds."""

    pairing: Pairing
    sets: list[TimedSet] = []
    every: dict[str, Annotated[int, Meta(ge=1)]] = {}
    stopped_by: str | None = None
    helpers: int = 0  # child processes, or else Python threads, that work beside the step
    draining_budget_s: float | None = None  # what would use up their head start, if this did not
    additions: int = 0  # how often a larger budget has added sets
    epoch_steps: float | None = None  # in a whole pass over a script's training loader
    unseen: str | None = None  # why the end of an epoch was never timed


class Baseline(Struct, kw_only=True):
    id: str
    labels: dict[str, Any]
    commit: str | None = None  # what its env.revision stood for
    files: str | None = None  # or, for the worktree, their digest
    versions: dict[str, str | None] = {}  # these two are as in its own Environment
    packages: dict[str, str] = {}
    reason: str | None = None  # why it has no timing
    counts: dict[str, Count] = {}
    peak_bytes: Bytes | None = None
    untracked_bytes: Bytes = 0
    timing: Timing | None = None  # from the same rounds as the point's own


class Advice(Struct):
    kind: str
    text: str


class Memory(Struct, kw_only=True):
    peak_bytes: Bytes
    startup_peak_bytes: Bytes
    early_peak_bytes: Bytes | None = None  # of the first few steps
    growth_bytes: int = 0
    method: str | None = None
    process_bytes: Bytes | None = None
    process_method: str | None = None
    untracked_bytes: Bytes = 0  # held beyond its tensors, if that is more than is usual
    reserved_bytes: Bytes | None = None
    reserved_method: str | None = None


class Startup(Struct, kw_only=True):
    build_s: float
    first_step_ms: float | None = None
    compile_s: float | None = None
    compile_cache: str | None = None
    probe_steps_ms: list[float] = []


class Profile(Struct, kw_only=True):
    trace: str | None  # the file's name
    operators: list[Operator] = []
    reason: str | None = None  # why there is no trace
    note: str | None = None  # how to read the operators' times


class Cause(Struct, kw_only=True, omit_defaults=True):
    """A line or a setting. Its figures are in ms a step, MiB, or reads a step."""

    kind: Literal["setting", "time", "memory", "host_reads"]
    file: str | None = None
    line: int | None = None
    function: str  # or a setting's name
    source: str | None = None  # the line's text
    baseline: float | None = None
    value: float | None = None
    change: float | None = None
    change_low: float | None = None
    change_high: float | None = None
    caller: str | None = None  # FILE:LINE, if that changed and this line did not
    inside: str | None = None  # the library's function below it that has most of the change
    note: str | None = None


class Explanation(Struct, kw_only=True):
    """Why a point differs from its baseline. With no baseline, where its costs lie."""

    causes: list[Cause] = []  # within a kind, the largest first
    totals: dict[str, float] = {}  # by kind: the measured difference, or with no baseline the whole
    parts: dict[str, float] = {}  # MiB of the peak, as in a Prediction
    reasons: dict[str, str] = {}  # why a kind is unknown

    def of(self, kind: str) -> list[Cause]:
        return [cause for cause in self.causes if cause.kind == kind]


class TimeSpent(Struct, kw_only=True):
    """Where the seconds of a point's own workers went."""

    probe_s: float = 0  # its first run, for memory and FLOPs
    outputs_s: float = 0  # a further build, for drift and for what `examine` finds
    starting_s: float = 0  # building and warming up the workers of its sets
    timed_s: float = 0
    switching_s: float = 0  # lead-ins, handing over turns and reading facts


class Interval(Struct):
    level: float
    unit: str


class Record(Struct, kw_only=True):
    """What is known of any point, measured or not."""

    format_version: int = FORMAT_VERSION  # that of the file: an older one is migrated on reading
    id: str
    index: int
    status: Status
    reason: str | None = None
    traceback: str | None = None
    oom: OutOfMemory | None = None
    sweep: SweepInfo
    labels: dict[str, Any]
    config: Config
    source: str | None = None  # Code.digest
    imports: dict[str, SourceFile] = {}  # its baseline's too
    environment: Environment
    notes: list[str] = []
    warnings: list[Advice] = []
    baseline: Baseline | None = None
    timing: Timing | None = None

    @property
    def baseline_counts(self) -> dict[str, float]:
        return self.baseline.counts if self.baseline else {}


class PredictedRecord(Record, kw_only=True):
    """The record of an estimate's point whose status is `ok`."""

    prediction: Prediction
    card_bytes: Bytes | None = None  # the memory of the point's card, if the machine had that


class MeasuredRecord(Record, kw_only=True):
    """The record of a measured point whose status is `ok`."""

    timing: Timing
    counts: dict[str, Count] = {}  # of all its ranks together, as are the FLOPs
    facts: dict[str, Any] = {}
    drift: dict[str, Any] = {}
    reasons: dict[str, str] = {}  # for each unknown fact or drift, and for "drift" and "examine"
    other_task: bool = False  # it computes something else than its baseline, so has no drift
    column_styles: dict[str, ColumnStyle] = {}
    parameters: Parameters = field(default_factory=Parameters)
    flops: Flops
    profile: Profile | None = None
    explanation: Explanation | None = None
    ran_with: dict[str, Any] = {}  # these two are a script's, as in FirstSteps
    edits: list[Edit] = []
    memory: Memory
    startup: Startup
    interval: Interval | None = None
    time_spent: TimeSpent | None = None

    def __post_init__(self) -> None:
        shape = [len(one.rounds) for one in self.timing.sets]
        if not shape:
            raise ValueError("it is ok, but has no timings")
        if self.paired_timing and shape != [len(one.rounds) for one in self.paired_timing.sets]:
            raise ValueError("its rounds and its baseline's differ in number")

    @property
    def spent_s(self) -> float | None:
        return sum(astuple(self.time_spent)) if self.time_spent else None

    @property
    def used_budget_s(self) -> float:
        """The seconds of its budget that it spent."""
        return min(self.config["measure"]["seconds"], self.spent_s or 0)

    @property
    def paired_timing(self) -> Timing | None:
        """The baseline's side of the same rounds."""
        return self.baseline.timing if self.baseline else None
