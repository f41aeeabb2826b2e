"""All that describes a policy but its weights: quick to read, so it is checked before measuring."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, SmolVLMConfig

from mlbench.core.errors import UserError
from mlbench.data.files import read_json
from mlbench.models.hf_source import from_hub
from mlbench.models.smolvla.config import ACTION, STATE, Config
from mlbench.models.smolvla.files import CONFIG, WEIGHTS, Snapshot, find_checkpoint
from mlbench.models.smolvla.preparation import Preparation
from mlbench.models.smolvla.presets import Preset
from mlbench.models.smolvla.processors import Processors, read_processors

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")

_FIX = (
    "Set model.vlm to the backbone's hub name, usually HuggingFaceTB/SmolVLM2-500M-Video-Instruct, "
    "or to a folder with its config.json and tokenizer files."
)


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
    config, backbone = preset.config, _backbone_config(preset.backbone)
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
            return _backbone_folder(str(vlm), files, None)
        return _backbone_folder(name, files, folder)

    name = str(processors.tokenizer_name)
    own_tokenizer = name != config.vlm_model_name and os.path.isdir(folder / name)
    sizes = locate(config.vlm_model_name, (CONFIG,), vlm is not None)
    words = locate(name, TOKENIZER_FILES, vlm is not None and not own_tokenizer)
    files = [folder / CONFIG, folder / WEIGHTS, *processors.files, sizes / CONFIG]
    snapshot = Snapshot(files + [words / file for file in TOKENIZER_FILES])
    backbone = _read_backbone(sizes)
    tokenizer = _read_tokenizer(words, backbone)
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


def _backbone_folder(name: str, files: tuple[str, ...], checkpoint: Path | None) -> Path:
    """The folder that `name` stands for: in the checkpoint, on this computer, or on the hub."""
    path = Path(os.path.expanduser(name))
    for folder in (checkpoint / path, path) if checkpoint else (path,):
        if os.path.isdir(folder):  # Path.is_dir raises on another user's home
            if absent := [file for file in files if not (folder / file).exists()]:
                raise UserError(f"The backbone's folder {folder} has no {absent[0]}. {_FIX}")
            return folder.absolute()
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        origin = "The checkpoint names the backbone" if checkpoint else "model.vlm is"
        raise UserError(
            f"{origin} {name}, which is neither a folder on this computer nor a hub name. {_FIX}"
        )
    fetched = [from_hub(name, file, None, _FIX) for file in files]
    return fetched[0].parent


def _read_backbone(folder: Path) -> SmolVLMConfig:
    values = read_json(folder / CONFIG)
    if values.get("model_type") not in ("smolvlm", "idefics3"):  # SmolVLM's first name
        raise UserError(
            f"{folder / CONFIG} has model_type {values.get('model_type')!r}, not smolvlm. {_FIX}"
        )
    try:
        return _backbone_config(values)
    except Exception as error:  # transformers' checks raise classes of their own
        raise UserError(f"{folder / CONFIG} is not a valid config ({error}). {_FIX}") from error


def _backbone_config(values: dict[str, Any]) -> SmolVLMConfig:
    used = {k: values[k] for k in ("text_config", "vision_config", "scale_factor") if k in values}
    return SmolVLMConfig.from_dict(used | {"pad_token_id": None}, attn_implementation="sdpa")


def _read_tokenizer(folder: Path, backbone: SmolVLMConfig) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, config=backbone, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        for name in TOKENIZER_FILES:
            read_json(folder / name)  # names the file, if one is damaged
        raise UserError(f"Cannot load the tokenizer in {folder} ({error}). {_FIX}") from error
