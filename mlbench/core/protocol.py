"""The messages between the parent and its workers. They cross the wire as JSON.

The parent sends a `Command`. The worker sends any number of heartbeats, each of which restarts
the timeout, and then the command's reply or a `Failure`. A rank may also send a vote, and then
waits for the `Decision`.
"""

import dataclasses
import json
import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, get_args

from mlbench.core.config import Config
from mlbench.core.contract import ColumnStyle

FailedStatus = Literal["skipped", "oom", "timeout", "error", "interrupted"]
ReplyT = TypeVar("ReplyT")

HEARTBEAT, VOTE, DONE, FAILED = "heartbeat", "vote", "done", "failed"
LEAST_GROWTH_BYTES = 4096  # in a step, for memory to count as growing
STACK_SIGNAL = signal.SIGURG  # has a rank write its stack. It is harmless to any other process


@dataclass
class OutOfMemory:
    """The memory that ran out, as it was when the worker started."""

    free_bytes: int | None  # all three are None if the device was too full to be asked
    total_bytes: int | None
    others_bytes: int | None
    retry: bool  # other processes held enough to have caused it
    capped: bool  # measure.memory_gib caused it


@dataclass(eq=False)
class Failure(Exception):
    """Why a point has no figures: its row's status and reason."""

    status: FailedStatus
    reason: str
    traceback: str | None = None
    bad_input: bool = False
    on_host: bool = False  # for an `oom`: the host's memory ran out, and not the device's
    oom: OutOfMemory | None = None  # added by the parent
    rank: int | None = None  # the one that caused it, of several; added by the parent

    def __str__(self) -> str:
        return self.reason

    def of_rank(self, rank: int) -> "Failure":
        return dataclasses.replace(self, reason=f"rank {rank}: {self.reason}", rank=rank)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster job is pickled with its point, which may hold a failure."""
        return Failure, tuple(vars(self).values())


@dataclass
class Card:
    name: str
    uuid: str
    memory_bytes: int
    # Of bf16 and tf32, for which it has no hardware, and of kernels, if this torch has none for it.
    lacks: list[str] = field(default_factory=list)


@dataclass
class Machine:
    """The software and the devices, as a worker sees them."""

    versions: dict[str, str | None]  # of python, mlbench, torch, transformers and cuda
    device_counts: dict[str, int]  # by kind
    cards: dict[str, list[Card]]  # by kind, for the kinds that have their own memory
    cpu_has: dict[str, bool]  # hardware for bf16 and fp16
    start_errors: dict[str, str] = field(default_factory=dict)  # why a kind that is there counts 0

    def card(self, kind: str, index: int) -> Card | None:
        cards = self.cards.get(kind, [])
        return cards[index] if index < len(cards) else None


@dataclass
class SourceFile:
    path: str  # relative to the working directory, if it lies inside; or COMMIT:PATH
    digest: str  # SHA-256


@dataclass
class Imports:
    """The user's own files that a worker has imported, by module."""

    files: dict[str, SourceFile]
    just_written: list[str]  # modules whose file was written after the worker started
    # On a side of a repository, by their paths in it: the code that it loaded, and what it opened.
    loaded: list[str] = field(default_factory=list)
    opened: list[str] = field(default_factory=list)


@dataclass
class Side:
    """The revision of the user's repository that a worker sees. Its paths hold no links."""

    root: str  # of the user's checkout
    folder: str  # what stands for the root: a commit's copy, or the root itself
    checkouts: list[str]  # the root, and the repository's other worktrees
    commit: str | None = None  # of a copy, or the digest of the worktree's files in a copy of those
    borrowed: list[str] = field(default_factory=list)  # Python files that are not the commit's
    notes: list[str] = field(default_factory=list)
    head: str | None = None  # the commit that git names in a copy
    built: list[str] = field(default_factory=list)  # the files that env.build wrote in a copy


@dataclass
class Rank:
    """A worker's place in its group."""

    index: int
    count: int
    folder: str  # the group's own, in which its ranks meet
    port: int  # reserved for the group on loopback

    @property
    def stack_file(self) -> str:
        return f"{self.folder}/stack{self.index}.txt"

    def variables(self) -> dict[str, str]:
        """Those that torchrun would give it."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(self.index)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(self.count)),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.port),
            "TORCHELASTIC_RUN_ID": os.path.basename(self.folder),
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "TORCH_NCCL_ENABLE_MONITORING": "0",  # it takes a stopped process for a hung one
        }


@dataclass
class ClassInfo:
    named: list[str]  # the constructor's arguments
    required: list[str]
    takes_any: bool


@dataclass
class Columns:
    """Named values, and a reason for each that is unknown."""

    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, named: Mapping[str, Any]) -> Self:
        """From a workload's dict, in which an unknown `name` has a `name_reason` beside it."""
        unknown = [name for name, value in named.items() if value is None]
        reasons = {name: str(why) for name in unknown if (why := named.get(f"{name}_reason"))}
        explanations = {f"{name}_reason" for name in reasons}
        return cls({k: v for k, v in named.items() if k not in explanations}, reasons)


@dataclass
class DeviceMemory:
    """Bytes on a device that has an allocator's pool."""

    reserved: int  # by this process
    free: int
    total: int


@dataclass
class Parameters:
    params: int | None = None
    trainable_params: int | None = None
    parameter_dtypes: list[str] | None = None
    params_reason: str | None = None


@dataclass
class Flops:
    flops: float | None
    flops_reason: str | None = None
    attention: list[str] = field(default_factory=list)  # the kernels that torch chose for it


@dataclass
class Epoch:
    """A pass over the loader that a script trains from."""

    batches: int
    loader: int  # its place among the script's loaders, in the order of their first use


@dataclass
class Prediction:
    """The memory of a steady step, from a run on tensors with no storage."""

    peak_bytes: int
    parts: dict[str, int]  # at the peak: weights, gradients, optimizer_state, activations, other
    startup_peak_bytes: int  # of the build and the first steps
    parameters: Parameters
    flops: Flops
    notes: list[str] = field(default_factory=list)
    is_growing: bool = False  # when its run was stopped, so that the true peak is higher
    short_epoch: Epoch | None = None  # at whose end a further run would meet a script's validation


@dataclass
class Operator:
    name: str
    calls_per_step: float
    self_ms: float
    share: float


@dataclass
class Probe:
    """What a point's first run finds, alone and with its memory watched."""

    build_s: float
    first_step_ms: float
    compile_s: float | None
    steps_ms: list[float]
    every: dict[str, int]  # the periodic phases
    startup_peak_bytes: int
    peak_bytes: int
    growth_bytes: int
    memory_method: str
    device_memory: DeviceMemory | None
    parameters: Parameters
    threads: int
    tf32: dict[str, bool]
    counts: dict[str, int | float]
    notes: list[str]
    task_keys: list[str]
    column_styles: dict[str, ColumnStyle]
    has_output: bool
    has_examine: bool
    always_drift: bool
    helpers: int  # child processes, or else Python threads, that work beside the step
    overhead_bytes: int = 0  # the most host memory that imports, compiling and watching explain
    versions: dict[str, str | None] = field(default_factory=dict)  # of a command's own Python
    ranks: int = 1
    is_latency: bool = False
    peak_varies: bool = False  # from step to step, so that later steps may hold more


@dataclass
class Warmup:
    steps_ms: list[float]
    graphs: int  # compiled so far
    cpu_s: float  # used by the process so far
    steps_run: int = 0  # by the process so far
    high_water: int = 0  # as in a Slice, of the last step


Frame = tuple[str, int, str]  # a file of the project, a line and a function
Watching = Literal["time", "tensors"]
LOADER_WAIT = "the wait for its loader's workers"  # as a charge's `inside`


@dataclass
class Charge:
    """What one path through the user's code cost."""

    stack: list[Frame]  # the innermost last
    inside: str  # the library's function below it, if any
    amount: float


@dataclass
class Lines:
    """A slice by the user's lines. Its lists and dicts are filled by one kind of watch."""

    steps: int
    sources: dict[str, str] = field(default_factory=dict)  # the text of each file that is named
    time_ms: list[Charge] = field(default_factory=list)
    loader_ms: list[Charge] = field(default_factory=list)  # in a loader's workers
    peak_bytes: list[Charge] = field(default_factory=list)
    live_bytes: list[Charge] = field(default_factory=list)  # at its end
    parts: dict[str, int] = field(default_factory=dict)  # of the peak, as in a Prediction
    host_reads: list[Charge] = field(default_factory=list)
    settings: dict[str, list[str]] = field(default_factory=dict)  # each value that one took


@dataclass
class Slice:
    """One turn's timed steps. Periodic work is left out of `step_ms` and listed by itself."""

    steps: int
    step_ms: float
    phases_ms: dict[str, float]
    periodic_ms: dict[str, list[float]]
    phase_pass_ms: float | None = None  # the step, where phases are timed in a pass of their own
    calls_ms: list[float] | None = None  # for a latency workload
    steps_ms: list[float] | None = None  # for any other, unless they are very many
    lead_in_ms: list[float] = field(default_factory=list)
    first_step: int = 0  # the number of the first timed step in its process, from 0
    waited: float | None = None  # the share of the slice that a thread waited for a core
    cpu_s: float = 0
    # By item: for each `phases.stream`, the wait for each of its arrivals.
    streams_ms: dict[str, list[list[float]]] = field(default_factory=dict)
    # Both are sums over the timed steps: what they handled, and a script's calls to torch.
    counts: dict[str, float] = field(default_factory=dict)
    holds: dict[str, float] = field(default_factory=dict)
    high_water: int = 0  # the most bytes in a GPU's tensors, or on a CPU in the whole process
    epoch_starts: list[int] = field(default_factory=list)  # the numbers of the steps that began one
    lines: Lines | None = None


@dataclass
class Periodic:
    every: dict[str, int]
    periodic_ms: dict[str, list[float]]


@dataclass
class Edit:
    """From this line on, the `old` lines of a user's file give way to the `new` ones."""

    file: str
    line: int
    old: list[str]
    new: list[str]


@dataclass
class FirstSteps:
    """What one run of a script began with."""

    outputs: list[float | None]  # its losses, or with none a sample of its model's outputs
    batches: list[float]  # a checksum of each
    ran_with: dict[str, Any]  # by the key of each change that can apply to it
    changed: list[str]  # the keys that made a difference
    edits: list[Edit]  # that make the same changes by hand


@dataclass
class Facts:
    columns: Columns
    warnings: list[str]
    graphs: int
    backlog: int = 0  # items that the timed steps left waiting for their helpers
    epoch: Epoch | None = None


class Command(Generic[ReplyT]):
    """The base of all commands. Their fields are plain JSON values, and `ReplyT` is the reply."""

    by_name: ClassVar[dict[str, type["Command[Any]"]]] = {}
    reply_type: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        Command.by_name[cls.__name__] = cls
        [cls.reply_type] = get_args(vars(cls)["__orig_bases__"][0])


# Commands for the fork server.


@dataclass
class Preload(Command[None]):
    """Import these libraries ahead of need. A worker takes it too. It gets no reply."""

    modules: list[str]


@dataclass
class StartWorker(Command[int]):
    """Followed by the handle of the worker's socket. The reply is the worker's pid."""

    log: str
    cwd: str
    side: dict[str, Any] | None = None  # the fields of a Side


@dataclass
class EndWorker(Command[int]):
    """Kill a worker and its descendants. The reply is its exit code."""

    pid: int


# Commands that any worker answers.


@dataclass
class DescribeMachine(Command[Machine]):
    pass


@dataclass
class ListPackages(Command[dict[str, dict[str, str]]]):
    """The reply has, for each top-level module, the installed packages in it and their versions."""


@dataclass
class DescribeClass(Command[ClassInfo]):
    config: Config
    pickled: str | None  # in base 64, where the class cannot be imported by name


@dataclass
class Preflight(Command[dict[str, Any]]):
    """Refuse or skip what can be seen without a build.

    The reply is the resolved sweep values and, for a model from the hub, `model.commit`.
    """

    config: Config
    pickled: str | None


@dataclass
class FindDevice(Command[str]):
    """For a command, after `Configure`: its kind of device, and a card's UUID after a colon."""


@dataclass
class Predict(Command[Prediction]):
    """Build and step as the config's device would, without that device. It uses the worker up.

    A step that cannot be predicted fails as `skipped`.
    """

    config: Config
    pickled: str | None
    cache: str


@dataclass
class ListModules(Command[list[str]]):
    pass


@dataclass
class ListImports(Command[Imports]):
    target: str  # workload._target_, whose package is the user's even when it is installed


@dataclass
class Configure(Command[DeviceMemory | None]):
    """Give the worker its point: threads, TF32, the device and its cap."""

    config: Config
    pickled: str | None
    cache: str  # the compiler's folder
    host_cap: int | None = None  # the bytes of the host's memory that the worker may take
    host_free: int | None = None
    rank: dict[str, Any] | None = None  # the fields of a Rank
    board: str | None = None  # the folder of the Board that counts its pauses within a slice
    watching: Watching | None = None  # its slices then have `lines`, and their times are inflated


@dataclass
class Decision(Command[None]):
    """Answers the ranks' votes on whether to take another step. It gets no reply."""

    goes_on: bool


# Commands that follow Configure. Each builds the workload.


@dataclass
class Build(Command[None]):
    pass


@dataclass
class RunProbe(Command[Probe]):
    seconds: float  # for the warm-up
    most_warmup: int | None = None  # steps, for a script that has few
    least_steps: int = 0  # whose memory is watched


# Commands that follow a build.


@dataclass
class WarmUp(Command[Warmup]):
    steps: int
    watch_backlog: bool = False


@dataclass
class TimeSlice(Command[Slice]):
    steps: int
    lead_in: int  # untimed steps before them


@dataclass
class TimePeriodic(Command[Periodic]):
    """Step on until each periodic phase that is not in `seen` has run."""

    every: dict[str, int]
    seen: list[str]


@dataclass
class ReadFacts(Command[Facts]):
    pass


@dataclass
class ReadFirstSteps(Command[FirstSteps]):
    """For a command. It fails as `skipped` if a change that was asked for has not taken effect."""


@dataclass
class CountFlops(Command[Flops]):
    steps: int


@dataclass
class CheckPrecision(Command[list[str]]):
    """The reply warns if the steps of `CountFlops` ran in other dtypes than the point names."""


@dataclass
class Trace(Command[list[Operator]]):
    steps: int
    path: str


@dataclass
class Examine(Command[Columns]):
    pass


@dataclass
class MeasureDrift(Command[Columns]):
    """A baseline saves its output at `path`. Any other point compares its own with that."""

    path: str
    is_baseline: bool


def encode(kind: str, content: Any = None) -> bytes:
    """One message: a command's name or a reply's kind, and its content."""
    return json.dumps([kind, content], default=dataclasses.asdict).encode()


def encode_command(command: Command[Any]) -> bytes:
    return encode(type(command).__name__, command)


def decode_command(message: bytes) -> Command[Any]:
    name, fields = json.loads(message)
    return Command.by_name[name](**fields)
