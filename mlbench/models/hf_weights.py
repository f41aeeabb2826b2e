"""Loads a causal language model's stored weights, or says what is wrong with them."""

import itertools
import shlex
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from mlbench.core.errors import UserError
from mlbench.data.shallow_json import TooDeep, parse_json
from mlbench.data.unusable_files import why_unusable
from mlbench.models.hf_source import Source, require_access, too_deep

SAFETENSORS = "model.safetensors"
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    SAFETENSORS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PICKLE_START = b"\x80"  # torch.save wrote a bare pickle before it wrote zip files


def check_weights(source: Source) -> None:
    """Refuse weights that are damaged or out of reach. No tensor is read or downloaded."""
    files = _weight_files(source)
    for path in files:
        if path.exists() or not source.commit:
            _check_file(source, path)
    if source.commit and not (files and all(path.exists() for path in files)):
        require_access(source, SAFETENSORS)


def load(source: Source, config: PreTrainedConfig, trusted: bool) -> PreTrainedModel:
    def attempt(local_files_only: bool) -> Any:
        return AutoModelForCausalLM.from_pretrained(
            source.location,
            **source.hub_options,
            config=config,
            dtype="auto",
            trust_remote_code=trusted,
            local_files_only=local_files_only,
            ignore_mismatched_sizes=True,  # reported below, together with the missing ones
            output_loading_info=True,
        )

    name = source.name
    check_weights(source)
    transformers.logging.disable_progress_bar()
    try:
        try:
            model, report = attempt(local_files_only=True)
        except OSError:
            model, report = attempt(local_files_only=False)
    except RecursionError:
        raise too_deep(name) from None
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the weights of {name}: {str(error).splitlines()[0]} "
            "model.pretrained=false needs only the config."
        ) from error
    absent = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if absent:
        raise UserError(
            f"{name} has no weights that fit {len(absent)} tensors, such as {absent[0]}. "
            "Keep the checkpoint's own sizes, or use model.pretrained=false."
        )
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()  # off the file's mapping, so that memory is counted
    return model


def _weight_files(source: Source) -> list[Path]:
    """The one file, or the shards that an index lists. Empty if the folder has neither."""
    folder = source.config_file.parent
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        return []
    if path.suffix != ".json":
        return [path]
    _require_usable(path)
    try:
        shards = set(parse_json(path.read_bytes())["weight_map"].values())
        return sorted(folder / shard for shard in shards)
    except TooDeep:
        raise too_deep(source.name) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(source, path, "it does not list the shards") from None


def _check_file(source: Source, path: Path) -> None:
    _require_usable(path)
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt"):  # it compares the header with the file's length
                return
        except SafetensorError as error:
            raise _damaged(source, path, str(error)) from None
    with path.open("rb") as file:
        if file.read(1) != _PICKLE_START and not zipfile.is_zipfile(file):
            raise _damaged(source, path, "it is not a whole zip file")


def _require_usable(path: Path) -> None:
    if problem := why_unusable(path):
        raise UserError(f"{problem}, or use model.pretrained=false.")


def _damaged(source: Source, path: Path, cause: str) -> UserError:
    fix = "Copy or download it again"
    if source.commit:
        file = PurePosixPath(source.subfolder, path.name).as_posix()
        words = ["hf", "download", source.name, file, "--revision", source.commit]
        fix = f"Run `{shlex.join(words)} --force-download`"
    return UserError(
        f"{path} is truncated or damaged ({cause}). {fix}, or use model.pretrained=false."
    )
