"""Opens a checkpoint's files, and turns whatever is wrong with one into a message."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mlbench.core.errors import UserError
from mlbench.data.files import read_json, why_unusable

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
# Where the old layout keeps its statistics, among the weights.
STATISTICS_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


def find_checkpoint(path: str | Path) -> Path:
    """The folder with a SmolVLA's config and weights: `path`, or its `pretrained_model`."""
    folder = Path(str(path)).expanduser().absolute()
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give the checkpoint's folder, which holds {CONFIG}.")
    if not folder.is_dir():
        raise UserError(
            f"There is no checkpoint folder {folder}. Correct the path or, for a model on the "
            "hub, first run `hf download NAME --local-dir FOLDER`."
        )
    if not (folder / WEIGHTS).exists() and (folder / "pretrained_model").is_dir():
        folder /= "pretrained_model"
    if not (folder / WEIGHTS).exists():
        if (folder / "adapter_config.json").exists():
            raise UserError(
                f"{folder} is a PEFT adapter, not a full checkpoint. Merge it into its base model "
                "with PEFT's merge_and_unload(), save that, and give the new folder."
            )
        raise UserError(
            f"{folder} has no {WEIGHTS}. After training, the checkpoint is "
            "RUN/checkpoints/STEP/pretrained_model."
        )
    kind = read_json(folder / CONFIG).get("type")
    if kind != "smolvla":
        raise UserError(f"{folder / CONFIG} has type {kind!r}. Give a checkpoint of type smolvla.")
    return folder


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors file, of which only the header has been read."""
    if problem := why_unusable(path):
        raise UserError(f"{problem}.")
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is truncated or damaged ({error}). Copy or download it again."
        ) from None
    with file:
        yield file


def plain_key(key: str) -> str:
    """A tensor's name without what torch.compile adds to it."""
    return key.replace("_orig_mod.", "")


class Snapshot:
    """Tells whether files have changed. Any write moves a file's change time, so none is read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._before = {path: _stamp(path) for path in paths}

    def changed(self) -> list[Path]:
        return [path for path, stamp in self._before.items() if _stamp(path) != stamp]


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
