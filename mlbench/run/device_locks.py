"""Noticing this user's other sweeps on the same device. The second one says so, and goes on."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from mlbench.core.config import rank_count, variables
from mlbench.core.point import Point
from mlbench.run.progress import Progress


@contextlib.contextmanager
def device_locks(points: Sequence[Point], progress: Progress) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        used = [one for point in points if not point.failure for one in (point, point.baseline)]
        for name in sorted({name for one in used if one for name in _device_names(one)}):
            path = Path(tempfile.gettempdir(), f"mlbench-{os.getuid()}-{name}.lock")
            try:
                held.enter_context(FileLock(path, timeout=0))
            except Timeout:
                progress.say(
                    f"warning: Another mlbench sweep of yours is running on {name}, and the two "
                    "will disturb each other. For clean times, stop this one and resume it later."
                )
            except OSError:
                continue
        yield


def _device_names(point: Point) -> list[str]:
    """Names that are the same for one card, whichever cards a process can see."""
    kind, index = point.device_kind, point.config["device"]["index"]
    if kind.visible_variable is None:
        return [kind.name]
    environment = {**os.environ, **variables(point.config)}
    cards = kind.card_names(index, rank_count(point.config), environment)
    return [f"{kind.name}:{card.replace('/', '-')}" for card in cards]
