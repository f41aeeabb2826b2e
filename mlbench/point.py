"""A point: one composed config, as the planner hands it to the engine."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlbench.errors import Failure

GROUPS = ("workload", "model", "device", "precision", "optimizer")
# What a constructor gets only if it names it.
SETTINGS = ("device", "precision", "model", "optimizer", "compile")


@dataclass(eq=False)
class Point:
    config: dict[str, Any]
    choices: dict[str, str | None]  # the option chosen in each config group
    keys: list[str]  # the dotted keys that become columns
    notes: list[str] = field(default_factory=list)
    repeat: int = 0  # tells twins apart
    index: int = 0
    title: str = ""  # what tells it from the rest of its sweep
    baseline: "Point | None" = None  # None for a baseline itself
    source: str | None = None  # a digest of the workload's code
    pickled: bytes | None = None  # the class, where workers cannot import it
    failure: Failure | None = None  # known before any measuring

    @property
    def labels(self) -> dict[str, Any]:
        """What ran, by group or dotted key."""
        labels = {**self.choices, "compile": self.config["compile"]}
        labels |= {key: select(self.config, key) for key in self.keys}
        return labels | ({"repeat": self.repeat} if self.repeat else {})

    @property
    def id(self) -> str:
        """The folder's name. It ignores the time budget, and the rest of the grid."""
        what = {k: v for k, v in self.config.items() if k not in ("measure", "rules", "baseline")}
        swept = {key: select(self.config, key) for key in self.keys if key.startswith("measure.")}
        chosen = [self.choices[group] for group in GROUPS]
        text = json.dumps([what, swept, chosen, self.repeat], sort_keys=True)
        words = [self.choices["workload"], self.choices["precision"], self.choices["optimizer"]]
        words += [f"{key}={show(value)}" for key, value in sorted(self.config["sweep"].items())]
        slug = re.sub(r"[^\w=.-]+", "_", "-".join(filter(None, words)), flags=re.ASCII)
        return f"{slug[:80]}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's plain keywords."""
    own = {key: value for key, value in config["workload"].items() if not key.startswith("_")}
    return own | config["sweep"]


def select(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def short_names(keys: Iterable[str], taken: Collection[str] = ()) -> dict[str, str]:
    """Each key's column: its last word, or the whole key where that would be ambiguous."""
    last = {key: key.rpartition(".")[2] for key in keys}
    uses = Counter(last.values())

    def name(key: str, word: str) -> str:
        first_claim = uses[word] == 1 or (key == f"sweep.{word}" and word not in last)
        return word if first_claim and word not in taken else key

    return {key: name(key, word) for key, word in last.items()}


def varying(labels: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys on which the points differ, in order of first appearance."""
    keys = dict.fromkeys(key for own in labels for key in own)
    return [key for key in keys if len({json.dumps(own.get(key)) for own in labels}) > 1]


def show(value: Any) -> str:
    """A config value as the user would type it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
