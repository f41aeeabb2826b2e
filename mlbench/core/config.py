"""The shape of a composed config, and helpers for its dotted keys. conf/ has the defaults."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict

GROUPS = ("workload", "model", "device", "precision", "optimizer")
# The arguments that mlbench passes to a constructor, if the constructor names them.
INJECTED = ("device", "precision", "model", "optimizer", "compile")
# The values of `parallel`. It is injected too, unless the workload has a key of that name.
PARALLEL = ("ddp", "fsdp")

PRECISION_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class MeasureConfig(TypedDict):
    seconds: float
    interval: float
    timeout: float
    memory_gib: float | None
    sets: int | None
    steps: int | None
    warmup: int | None
    profile: bool


class DeviceConfig(TypedDict):
    type: str
    index: int
    count: NotRequired[int]
    threads: int | None
    card: NotRequired[str | None]


class PrecisionConfig(TypedDict):
    weights: str | None
    autocast: str | None
    tf32: bool


class Rules(TypedDict):
    """What a workload's YAML file tells the planner and the report."""

    question: str | None  # the table's first line
    cpu: list[str]  # overrides that give the default sizes on each
    gpu: list[str]
    reference: list[str]  # overrides that give the default baseline
    allowed: dict[str, dict[str, Any]]  # by key: `min` and `max`, or `one_of`; and `optional`
    same_model: list[str]  # model keys that leave the task the same, so that outputs compare
    columns: list[str]  # of its own, which the table shows
    compare_phases: list[str]  # that get a ratio of their own
    shares: dict[str, list[str]]  # columns that are the share of these phases
    hours: dict[str, float]  # columns that are the time for this many samples
    config_columns: dict[str, str]  # columns that are the value of a key
    own_setup: NotRequired[bool]  # it is a user's command, which picks its device and the rest
    waits: NotRequired[dict[str, str]]  # phases that are waits, each with advice
    streams: NotRequired[dict[str, dict[str, str]]]  # results that `phases.stream` marks


class Config(TypedDict):
    workload: dict[str, Any]
    sweep: dict[str, Any]
    model: dict[str, Any] | None
    optimizer: dict[str, Any] | None
    device: DeviceConfig
    precision: PrecisionConfig
    compile: bool | str | None  # None leaves it to a script
    # A script's two sections. For any other workload they are free names.
    apply: NotRequired[Any]
    config: NotRequired[Any]  # new values for the file that workload.config names
    parallel: NotRequired[str | None]
    seed: int
    env: NotRequired[Any]
    measure: MeasureConfig
    rules: Rules


def arguments(config: Config) -> dict[str, Any]:
    """The keywords of the workload's constructor, apart from the injected ones."""
    own = {key: value for key, value in config["workload"].items() if not key.startswith("_")}
    return own | config["sweep"]


def select(config: Any, key: str, default: Any = None) -> Any:
    """The value at a dotted key, whose parts may be list indices."""
    for part in key.split("."):
        if isinstance(config, list):
            config = {str(index): item for index, item in enumerate(config)}
        if not isinstance(config, Mapping) or part not in config:
            return default
        config = config[part]
    return config


def has_own_setup(config: Config) -> bool:
    """Whether the user's code chooses its device, precision and the rest, as a script does."""
    return config["rules"].get("own_setup", False)


def rank_count(config: Mapping[str, Any]) -> int:
    return select(config, "device.count", 1)


def has_process_group(config: Config) -> bool:
    """Whether a planned point runs as ranks. One rank can be a group, as the baseline of more."""
    return config.get("parallel") in PARALLEL


def variables(config: Config) -> dict[str, str | None]:
    """The environment variables that the config sets. None removes one."""
    given = select(config, "env.vars") or {}
    return {name: None if value is None else show(value) for name, value in given.items()}


def environment_key(config: Config) -> str:
    """Equal for the configs whose workers start in the same environment."""
    return json.dumps([select(config, "env.python"), variables(config)], sort_keys=True)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its value."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def show(value: Any) -> str:
    """A config value as the user would type it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
