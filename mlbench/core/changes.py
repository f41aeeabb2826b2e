"""The changes that mlbench makes to an unedited script, by their keys."""

import copy
from typing import Any

from mlbench.core.config import Config, flatten, has_own_setup, show

PRECISION, COMPILE = "precision", "compile"
OPTIMIZER = "apply.optimizer"
WORKERS, PERSISTENT = "apply.num_workers", "apply.persistent_workers"
PINNED, BATCH_SIZE = "apply.pin_memory", "apply.batch_size"
CHANNELS_LAST, CUDNN_BENCHMARK = "apply.channels_last", "apply.cudnn_benchmark"
CHECKPOINTING, ANOMALY = "apply.checkpointing", "apply.detect_anomaly"
LOADER_KEYS = (WORKERS, PERSISTENT, PINNED, BATCH_SIZE)  # each ends in DataLoader's argument


def asked_changes(config: Config) -> dict[str, Any]:
    """The keys that have a value. The rest stay as the script has them."""
    if not has_own_setup(config):
        return {}
    asked = {PRECISION: _precision_name(config), COMPILE: config["compile"]}
    asked |= flatten(config.get("apply", {}), "apply.")
    return {key: value for key, value in asked.items() if value is not None}


def without_changes(config: Config) -> Config:
    config = copy.deepcopy(config)
    config["precision"] = {"weights": None, "autocast": None, "tf32": False}
    config["compile"], config["apply"] = None, dict.fromkeys(config.get("apply", {}))
    return config


def as_words(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={show(value)}" for key, value in changes.items()]


def _precision_name(config: Config) -> str | None:
    precision = config["precision"]
    if precision["weights"] not in (None, "fp32"):
        return f"{precision['weights']}_weights"
    return precision["autocast"] or ("tf32" if precision["tf32"] else precision["weights"])
