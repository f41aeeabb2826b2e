"""A point: one composed config, as the planner hands it to the engine, and how it is named."""

import copy
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlbench.core.config import GROUPS, Config, MeasureConfig, select, show
from mlbench.core.device_kinds import DeviceKind, Placement
from mlbench.core.protocol import Failure, SourceFile

ID_PATTERN = re.compile(r"[\w=.-]+-[0-9a-f]{10}")
_NOT_IN_ID = ("measure", "rules", "baseline")

_EARLY_PEAK = "on a CPU, the peak may be only that of the first steps"
_HUB_MODEL = "mlbench.models.hf.causal_lm"


@dataclass(frozen=True)
class Code:
    """The workload's code, as it was when the sweep was planned."""

    imports: dict[str, SourceFile] = field(default_factory=dict)
    pickled: str | None = None  # the class in base 64, where `compare` was given one
    digest: str | None = None  # of that pickle, where the class is sent by value
    sent_files: tuple[str, ...] = ()  # where the functions that are sent by value were written


@dataclass(frozen=True, eq=False)
class Point:
    config: Config
    choices: dict[str, str | None]  # the option chosen in each config group
    keys: Sequence[str]  # the dotted keys that become columns
    notes: Sequence[str] = ()
    overrides: Sequence[str] = ()  # that compose it, as one would type them
    repeat: int = 0  # tells twins apart
    index: int = 0
    title: str = ""  # what tells it from the rest of its sweep
    baseline: "Point | None" = None  # None for a baseline itself
    # Whose output it is compared with, in place of the baseline's. With itself, it is not compared.
    drift_reference: "Point | None" = None
    code: Code = field(default_factory=Code)
    seeks_late_peak: bool = True  # both of these take a further run
    seeks_epoch_end: bool = True
    keeps_cache: bool = False  # of the compiler, as it may be measured again
    is_explained: bool = False  # by the lines of the user's code
    failure: Failure | None = None  # known before any measuring
    id: str = field(init=False)  # its folder's name

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", _point_id(self))

    def brief(self, seconds: float, seeks_late_peak: bool, seeks_epoch_end: bool) -> "Point":
        """For a search: with this budget, and without the further runs that it can do without."""
        config = copy.deepcopy(self.config)
        config["measure"]["seconds"] = seconds
        is_early = self.device_kind.is_host and not seeks_late_peak
        notes = [*self.notes, _EARLY_PEAK] if is_early else self.notes
        return replace(
            self,
            config=config,
            notes=notes,
            seeks_late_peak=seeks_late_peak,
            seeks_epoch_end=seeks_epoch_end,
        )

    @property
    def labels(self) -> dict[str, Any]:
        """What ran, by group or dotted key."""
        labels = {**self.choices, "compile": self.config["compile"]}
        labels |= {key: select(self.config, key) for key in self.keys}
        return labels | ({"repeat": self.repeat} if self.repeat else {})

    @property
    def target(self) -> str:
        return self.config["workload"]["_target_"]

    @property
    def measure(self) -> MeasureConfig:
        return self.config["measure"]

    @property
    def placement(self) -> Placement:
        return Placement.of(self.config)

    @property
    def device_kind(self) -> DeviceKind:
        return self.placement.kind


def hub_commit(config: Mapping[str, Any]) -> str | None:
    """The commit that preflight chose for a model from the Hugging Face hub."""
    is_ours = select(config, "model._target_") == _HUB_MODEL
    return select(config, "model.commit") if is_ours else None


def _point_id(point: Point) -> str:
    """A name and a hash of the config. It ignores the time budget, and the rest of the grid."""
    config: Any = copy.deepcopy(point.config)
    choices = point.choices
    # A commit is found, not asked for, so a branch that has moved keeps its folder.
    if hub_commit(config):
        del config["model"]["commit"]
    for found in ("commit", "files"):
        config.get("env", {}).pop(found, None)
    what = {key: value for key, value in config.items() if key not in _NOT_IN_ID}
    swept = {key: select(config, key) for key in point.keys if key.startswith("measure.")}
    chosen = [choices[group] for group in GROUPS]
    text = json.dumps([what, swept, chosen, point.repeat], sort_keys=True)
    words = [choices["workload"], choices["precision"], choices["optimizer"]]
    words += [f"{key}={show(value)}" for key, value in sorted(config["sweep"].items())]
    slug = re.sub(r"[^\w=.-]+", "_", "-".join(filter(None, words)), flags=re.ASCII)
    return f"{slug[:80]}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def short_names(keys: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Each key's column: its last word, or the whole key where that would be ambiguous."""
    last = {key: _last_word(key) for key in keys}
    uses = Counter(last.values())

    def name(key: str, word: str) -> str:
        first_claim = uses[word] == 1 or (key == f"sweep.{word}" and word not in last)
        if first_claim and word not in taken:
            return word
        return f"label.{key}" if key in taken else key

    return {key: name(key, word) for key, word in last.items()}


def _last_word(key: str) -> str:
    """With a list index, if the key ends in one."""
    head, _, word = key.rpartition(".")
    return f"{_last_word(head)}.{word}" if head and word.isdigit() else word


def varying(labels: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys on which the points differ, in order of first appearance."""
    keys = dict.fromkeys(key for own in labels for key in own)
    return [key for key in keys if len({json.dumps(own.get(key)) for own in labels}) > 1]


def titles(labels: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each point, the `key=value` words that tell it from the others."""
    keys = varying(labels) or ["workload"]
    return [" ".join(f"{key}={show(own[key])}" for key in keys if key in own) for own in labels]
