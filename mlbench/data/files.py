"""Opens a user's file, and says what is wrong with one that is absent or is not JSON."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlbench.core.errors import UserError

MAX_JSON_BYTES = 2**30  # 100,000 ProsQA graphs take 180 MB
_LFS_POINTER = b"version https://git-lfs"


def why_unusable(path: Path) -> str | None:
    """The cause and the fix, without a final full stop."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        return f"{path} is missing. Copy or download the whole folder"
    except OSError as error:
        return f"Cannot open {path}: {error.strerror}"
    if start == _LFS_POINTER:
        return f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` there"
    return None


def json_bytes(path: Path) -> bytes:
    """The content of a file that is small enough to be parsed whole."""
    if problem := why_unusable(path):
        raise UserError(f"{problem}.")
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise UserError(
            f"{path} has {size:,} bytes, over the limit of {MAX_JSON_BYTES / 2**30:g} GiB for a "
            "JSON file. Name a smaller one."
        )
    return path.read_bytes()


def read_json(
    path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    """With `json`, which unlike msgspec takes NaN, a byte order mark and UTF-16."""
    content = json_bytes(path)
    try:
        values = json.loads(content, object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix it, or copy it again.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one JSON object. Copy it again.")
    return values
