"""Changes that Lightning or transformers' Trainer have arguments for, and so are made by those."""

from functools import partial
from types import ModuleType
from typing import Any

from mlbench.agent.changes import sites
from mlbench.agent.changes.work import Work
from mlbench.agent.patching import Patcher
from mlbench.core import changes

_LIGHTNINGS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_LIGHTNING_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_LIGHTNING_NAMES = {changes.ANOMALY: "detect_anomaly", changes.CUDNN_BENCHMARK: "benchmark"}
_TRAINER_NAMES = {
    changes.WORKERS: "dataloader_num_workers",
    changes.PERSISTENT: "dataloader_persistent_workers",
    changes.PINNED: "dataloader_pin_memory",
    changes.BATCH_SIZE: "per_device_train_batch_size",
    changes.CHECKPOINTING: "gradient_checkpointing",
}
_FUSED, _PLAIN = "adamw_torch_fused", "adamw_torch"

Arguments = dict[str, dict[str, Any]]  # for each key of mlbench's, the framework's


def watch(work: Work, patcher: Patcher) -> None:
    asked = dict(work.left)

    def lightning(module: ModuleType) -> None:
        patcher.wrap(module.Trainer, "__init__", partial(_make_lightning, work, asked))

    def transformers(module: ModuleType) -> None:
        patcher.wrap(
            module.TrainingArguments, "__post_init__", partial(_set_up_trainer, work, asked)
        )

    if asked:
        for name in _LIGHTNINGS:
            patcher.on_import(name, lightning)
        patcher.on_import("transformers.training_args", transformers)


def _make_lightning(
    work: Work, asked: dict[str, Any], make: Any, trainer: object, /, **options: Any
) -> None:
    wanted = _renamed(asked, _LIGHTNING_NAMES)
    if name := asked.get(changes.PRECISION):
        wanted[changes.PRECISION] = {"precision": _LIGHTNING_PRECISIONS.get(name, "32-true")}
    own = {"detect_anomaly": False, "benchmark": False, "precision": "32-true"}
    own |= {name: value for name, value in options.items() if value is not None}
    if own["precision"] in (32, "32"):
        own["precision"] = "32-true"
    make(trainer, **options | _take(work, wanted, own, trainer))
    if not options.get("detect_anomaly") and changes.ANOMALY in asked:
        work.left[changes.ANOMALY] = asked[changes.ANOMALY]  # the script's own line may set it


def _set_up_trainer(work: Work, asked: dict[str, Any], set_up: Any, settings: Any) -> None:
    wanted = _renamed(asked, _TRAINER_NAMES)
    if not asked.get(changes.WORKERS, settings.dataloader_num_workers):
        without = {"dataloader_persistent_workers": False, "dataloader_prefetch_factor": None}
        wanted |= {
            key: wanted[key] | without
            for key in (changes.WORKERS, changes.PERSISTENT)
            if key in wanted
        }
    if name := asked.get(changes.PRECISION):
        wanted[changes.PRECISION] = {"bf16": name == "bf16", "fp16": name == "fp16"}
        if name == "bf16" and work.device == "cpu":  # which it otherwise refuses
            wanted[changes.PRECISION]["use_cpu"] = True
    if (mode := asked.get(changes.COMPILE)) is not None:
        modes = {"torch_compile_mode": mode} if isinstance(mode, str) else {}
        wanted[changes.COMPILE] = {"torch_compile": bool(mode)} | modes
    if asked.get(changes.OPTIMIZER) == "fused" and settings.optim in (_FUSED, _PLAIN):
        wanted[changes.OPTIMIZER] = {"optim": _FUSED}
    vars(settings).update(_take(work, wanted, vars(settings), settings))
    set_up(settings)


def _renamed(asked: dict[str, Any], names: dict[str, str]) -> Arguments:
    return {key: {name: asked[key]} for key, name in names.items() if key in asked}


def _take(work: Work, wanted: Arguments, own: dict[str, Any], made: object) -> dict[str, Any]:
    """The arguments that differ from the script's own. Their keys are left to the framework."""
    differing: Arguments = {}
    for key, arguments in wanted.items():
        work.left.pop(key, None)
        if new := {name: value for name, value in arguments.items() if own.get(name) != value}:
            differing[key] = new
    values = {name: value for new in differing.values() for name, value in new.items()}
    work.editor.arguments(differing, sites.innermost_site(), made, values)
    return values
