"""All that describes a policy but its weights: quick to read, so it is checked before measuring."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import SmolVLMConfig

from mlbench.core.errors import UserError
from mlbench.models.smolvla import backbone as backbones
from mlbench.models.smolvla.config import ACTION, STATE, Config
from mlbench.models.smolvla.files import CONFIG, WEIGHTS, Snapshot, find_checkpoint
from mlbench.models.smolvla.preparation import Preparation
from mlbench.models.smolvla.presets import Preset
from mlbench.models.smolvla.processors import Processors, read_processors


@dataclass(frozen=True)
class Source:
    config: Config
    backbone: SmolVLMConfig
    preparation: Preparation
    rename_map: dict[str, str]
    weights: Path | None  # None: random
    robot_units: bool
    notes: list[str]
    snapshot: Snapshot


def open_source(
    preset: Preset,
    checkpoint: str | Path | None = None,
    vlm: str | Path | None = None,
    ignore_steps: Sequence[str] | str | None = None,
    state_dim: int | None = None,
) -> Source:
    """The checkpoint or, if there is none, the preset."""
    if not isinstance(ignore_steps, list | tuple):
        ignore_steps = [] if ignore_steps is None else [str(ignore_steps)]
    if checkpoint is not None:
        return _from_folder(find_checkpoint(checkpoint), vlm, ignore_steps, state_dim)
    if vlm is not None or ignore_steps:
        key = "vlm" if vlm is not None else "ignore_steps"
        raise UserError(f"model.{key} has no effect without a checkpoint. Set model.checkpoint.")
    config, backbone = preset.config, backbones.backbone_config(preset.backbone)
    preparation = Preparation(config, backbone, Processors.of(config), None, state_dim)
    notes = ["the weights are random, so the errors are not a real policy's: set model.checkpoint"]
    notes += _cut_note(state_dim)
    return Source(config, backbone, preparation, {}, None, False, notes, Snapshot([]))


def _from_folder(
    folder: Path, vlm: str | Path | None, ignore_steps: Sequence[str], state_dim: int | None
) -> Source:
    config = Config.read(folder / CONFIG)
    processors = read_processors(folder, config, ignore_steps)

    def locate(name: str, files: tuple[str, ...], overridden: bool) -> Path:
        if overridden:
            return backbones.locate(str(vlm), files, None)
        return backbones.locate(name, files, folder)

    name = str(processors.tokenizer_name)
    own_tokenizer = name != config.vlm_model_name and os.path.isdir(folder / name)
    sizes = locate(config.vlm_model_name, (CONFIG,), vlm is not None)
    words = locate(name, backbones.TOKENIZER_FILES, vlm is not None and not own_tokenizer)
    files = [folder / CONFIG, folder / WEIGHTS, *processors.files, sizes / CONFIG]
    snapshot = Snapshot(files + [words / file for file in backbones.TOKENIZER_FILES])
    backbone = backbones.read_backbone(sizes)
    tokenizer = backbones.read_tokenizer(words, backbone)
    preparation = Preparation(config, backbone, processors, tokenizer, state_dim)

    notes = _cut_note(state_dim)
    if vlm is not None:
        notes.append(f"model.vlm: the backbone is {vlm} in place of {config.vlm_model_name}")
    if skipped := ", ".join(dict.fromkeys(processors.ignored)):
        notes.append(f"model.ignore_steps: without {skipped}, the actions may not be the robot's")
    if config.rtc_config:
        notes.append("real-time chunking (rtc_config) is not applied: each chunk stands alone")
    if config.compile_model:
        notes.append(
            "the checkpoint asks for compile_model, but only compile= decides here: "
            f"compile={config.compile_mode or 'true'} is the nearest to it"
        )
    if config.use_amp:
        notes.append(
            "the checkpoint asks for use_amp, but only precision= decides here: "
            "precision=fp16 is the nearest to it on CUDA"
        )
    lacking = [name for name, found in processors.normalizers.items() if found is None]
    if lacking:
        effect = (
            "its errors are not in robot units" if ACTION in lacking else "it is not normalised"
        )
        notes.append(f"the checkpoint has no statistics for {' or '.join(lacking)}, so {effect}")
    return Source(
        config,
        backbone,
        preparation,
        processors.rename_map,
        folder / WEIGHTS,
        ACTION not in lacking,
        notes,
        snapshot,
    )


def _cut_note(state_dim: int | None) -> list[str]:
    if state_dim is None:
        return []
    return [f"model.state_dim: only the first {state_dim} columns of {STATE} are used"]
