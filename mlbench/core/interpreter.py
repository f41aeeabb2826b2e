"""Starting Python processes: whether workers are forked, and the command for a new interpreter."""

import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator

FORKS = sys.platform == "linux" and not os.environ.get("MLBENCH_SPAWN")  # unsafe on macOS


def python_command(
    module: str,
    function: str,
    *arguments: object,
    python: str = sys.executable,
    path: list[str] | None = None,
) -> list[str]:
    """The command that calls the function in a new interpreter, by default one like this."""
    code = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
        f"from {module} import {function}; {function}(*arguments)"
    )
    return [python, "-u", "-c", code, json.dumps([path or list(map(str, sys.path)), arguments])]


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For a large import, a third of whose time the garbage collector would take."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
