"""Hydra's own settings: those that are refused, and those that can have no effect here."""

import functools
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mlbench.core.config import flatten
from mlbench.core.errors import UserError
from mlbench.plan.config_tree import ConfigTree
from mlbench.plan.request import ConfigFiles

_LAUNCHERS = ("basic", "submitit_local", "submitit_slurm")
_OWN_LOG = "what a worker prints goes to its point's log.txt, and Hydra's logging is not set up"
_NO_EFFECT = {
    "job.chdir": "workers stay in this directory, so that your paths and imports hold",
    "job.name": "there is no Hydra job to name. Use it in hydra.sweep.dir, or add +tag=NAME",
    "job.id": "points are known by their own ids",
    "job.num": "points are known by their own ids",
    "sweep.subdir": "a point's folder is named by its id, which resuming relies on",
    "sweeper.max_batch_size": "mlbench groups the points itself, to time them in turns",
    "callbacks": "points are timed in turns, so no Hydra job starts or ends",
    "verbose": _OWN_LOG,
    "job_logging": _OWN_LOG,
    "hydra_logging": _OWN_LOG,
    "help": "--help is made from the config tree, not from Hydra's template",
}


def is_hydras(key: str) -> bool:
    return key.lstrip("+~").startswith(("hydra.", "hydra/"))


def refuse_other_plugins(overrides: Sequence[str], tree: ConfigTree) -> None:
    for key, _, value in (text.lstrip("+").partition("=") for text in overrides):
        if key == "hydra/sweeper" and value != "basic":
            raise UserError(
                f"hydra/sweeper={value} cannot work: mlbench plans the whole grid and its "
                "baselines before it measures. List the values with commas, and remove the sweeper."
            )
        if key == "hydra/launcher" and value not in _LAUNCHERS:
            raise UserError(
                f"hydra/launcher={value} cannot work: its jobs would run at once and disturb each "
                f"other's times. Use one of: {', '.join(_LAUNCHERS)}."
            )
        if key == "hydra/launcher" and value not in tree.options(key):
            raise UserError(
                f"hydra/launcher={value} needs the cluster extra. In the checkout, run: "
                "pip install '.[cluster]'"
            )


def without_effect(whole: DictConfig) -> list[str]:
    """A warning for each such setting that is not at Hydra's default."""
    config: Any = OmegaConf.to_container(whole)
    hydra = config.pop("hydra")
    given, plain = dict(flatten(hydra)), _plain_settings()
    changed = [key for key in given | plain if (given.get(key) or None) != (plain.get(key) or None)]
    users = repr([config, hydra["run"], hydra["sweep"], hydra["launcher"], hydra["job"]])
    return [
        f"hydra.{name} has no effect: {why}."
        for name, why in _NO_EFFECT.items()
        if any(key == name or key.startswith(f"{name}.") for key in changed)
        if not (name == "job.name" and "job.name}" in users)
    ]


@functools.cache
def _plain_settings() -> dict[str, Any]:
    hydra: Any = OmegaConf.to_container(ConfigTree(ConfigFiles()).compose([]).hydra)
    return dict(flatten(hydra))
