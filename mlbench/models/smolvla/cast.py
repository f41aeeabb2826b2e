"""Writing a copy of a SmolVLA checkpoint with 16-bit weights."""

import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mlbench.core.errors import UserError
from mlbench.data.files import read_json
from mlbench.models.smolvla import files
from mlbench.worker.precision import DTYPES

SUMMARY_FILE = "cast.json"
TARGETS = ("fp16", "bf16")

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def cast(source: Path, destination: Path, dtype: str, everything: bool) -> dict[str, Any]:
    """Write the copy, whole or not at all, and return its summary."""
    folder = files.find_checkpoint(source)
    try:
        if os.path.lexists(destination) or destination.resolve().exists():
            raise UserError(f"{destination} exists already. Name a new folder.")
        if any(destination.resolve().is_relative_to(path.resolve()) for path in (source, folder)):
            raise UserError(f"{destination} lies inside the source. Name a folder outside it.")
        contents = list(_contents(folder))
        snapshot = files.Snapshot(contents)
        _check_statistics(folder)
        tensors, metadata, counts = _convert(folder / files.WEIGHTS, dtype, everything)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".cast-", dir=destination.parent) as scratch:
            copy = Path(scratch, "copy")
            for path in contents:
                if (name := path.relative_to(folder)) != Path(files.WEIGHTS):
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy / name)
            save_file(tensors, copy / files.WEIGHTS, metadata)
            shutil.copymode(copy / files.CONFIG, copy / files.WEIGHTS)  # saved for its owner only
            if changed := snapshot.changed():
                raise UserError(f"{changed[0]} changed during the copy. Wait, and cast again.")
            summary = {
                "source": str(folder),
                "dtype": dtype,
                **counts,
                "bytes_before": (folder / files.WEIGHTS).stat().st_size,
                "bytes_after": (copy / files.WEIGHTS).stat().st_size,
                "source_unchanged": True,
            }
            (copy / SUMMARY_FILE).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
            copy.rename(destination)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {destination} ({error}). No copy was left.") from error
    return summary


def _contents(folder: Path) -> Iterator[Path]:
    """Links are followed, as the hub's cache is made of them. `.git` and `.cache` stay behind."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _contents(path) if path.is_dir() else [path]


def _check_statistics(folder: Path) -> None:
    """A copy with damaged statistics would fail only on the robot."""
    for path in sorted(folder.glob("policy_*processor.json")):
        steps = read_json(path).get("steps")
        for step in steps if isinstance(steps, list) else []:
            if isinstance(step, dict) and step.get("state_file"):
                with files.open_tensors(folder / str(step["state_file"])):
                    pass


def _convert(
    path: Path, dtype: str, everything: bool
) -> tuple[dict[str, Tensor], dict[str, str] | None, dict[str, Any]]:
    """The tensors under their own keys, the file's metadata, and what was done."""
    wanted = {"fp32", *(TARGETS if everything else ())} - {dtype}
    counts: dict[str, Counter[str]] = {
        name: Counter() for name in ("converted", "left", "statistics", "parameters_before")
    }
    tensors = {}
    with files.open_tensors(path) as file:
        for key in file.keys():  # noqa: SIM118
            tensor = tensors[key] = file.get_tensor(key)
            kind = _NAMES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))
            if files.plain_key(key).startswith(files.STATISTICS_PREFIXES):
                counts["statistics"][kind] += 1
                continue
            counts["parameters_before"][kind] += tensor.numel()
            counts["converted" if kind in wanted else "left"][kind] += 1
            if kind in wanted:
                tensors[key] = _narrow(key, tensor, dtype)
        return tensors, file.metadata(), {name: dict(count) for name, count in counts.items()}


def _narrow(key: str, tensor: Tensor, dtype: str) -> Tensor:
    narrow = tensor.to(DTYPES[dtype])
    if not narrow.isfinite().all():
        if not tensor.isfinite().all():
            raise UserError(
                f"{key} is not finite, as after a diverged run. Use another checkpoint."
            )
        fix = "Use --dtype bf16." if dtype == "fp16" else "Keep this checkpoint in fp32."
        raise UserError(
            f"{key} holds {tensor.abs().max().item():.6g}, which would overflow {dtype}, whose "
            f"largest value is {torch.finfo(narrow.dtype).max:.6g}. {fix}"
        )
    return narrow
