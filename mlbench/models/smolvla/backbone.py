"""The backbone's sizes and tokenizer, which a checkpoint only names."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from transformers import AutoTokenizer, SmolVLMConfig

from mlbench.core.errors import UserError
from mlbench.models.smolvla.files import CONFIG, read_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
HUB_TIMEOUT_S = 15

_FIX = (
    "Set model.vlm to the backbone's hub name, usually HuggingFaceTB/SmolVLM2-500M-Video-Instruct, "
    "or to a folder with its config.json and tokenizer files."
)


def locate(name: str, files: tuple[str, ...], checkpoint: Path | None) -> Path:
    """The folder that `name` stands for: in the checkpoint, on this computer, or on the hub."""
    path = Path(os.path.expanduser(name))
    for folder in (checkpoint / path, path) if checkpoint else (path,):
        if os.path.isdir(folder):  # Path.is_dir raises on another user's home
            if absent := [file for file in files if not (folder / file).exists()]:
                raise UserError(f"The backbone's folder {folder} has no {absent[0]}. {_FIX}")
            return folder.absolute()
    try:
        if name.count("/") != 1:
            raise HFValidationError(name)
        fetched = [_from_hub(name, file) for file in files]
        return fetched[0].parent
    except HFValidationError:
        origin = "The checkpoint names the backbone" if checkpoint else "model.vlm is"
        raise UserError(
            f"{origin} {name}, which is neither a folder on this computer nor a hub name. {_FIX}"
        ) from None
    except Exception as error:  # the transport's errors differ between hub versions
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The backbone {name} is not a folder here, is not cached, and cannot be fetched "
            f"from the Hugging Face hub ({cause}). {_FIX}"
        ) from error


def read_backbone(folder: Path) -> SmolVLMConfig:
    values = read_json(folder / CONFIG)
    if values.get("model_type") not in ("smolvlm", "idefics3"):  # SmolVLM's first name
        raise UserError(
            f"{folder / CONFIG} has model_type {values.get('model_type')!r}, not smolvlm. {_FIX}"
        )
    try:
        return backbone_config(values)
    except Exception as error:  # transformers' checks raise classes of their own
        raise UserError(f"{folder / CONFIG} is not a valid config ({error}). {_FIX}") from error


def backbone_config(values: dict[str, Any]) -> SmolVLMConfig:
    used = {k: values[k] for k in ("text_config", "vision_config", "scale_factor") if k in values}
    return SmolVLMConfig.from_dict(used | {"pad_token_id": None}, attn_implementation="sdpa")


def read_tokenizer(folder: Path, backbone: SmolVLMConfig) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, config=backbone, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        for name in TOKENIZER_FILES:
            read_json(folder / name)  # names the file, if one is damaged
        raise UserError(f"Cannot load the tokenizer in {folder} ({error}). {_FIX}") from error


def _from_hub(name: str, file: str) -> Path:
    cached = hub.try_to_load_from_cache(name, file)
    if isinstance(cached, str):
        return Path(cached)
    # One request with no retries: without a network, the download would back off for long.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=HUB_TIMEOUT_S)
    return Path(hub.hf_hub_download(name, file))
