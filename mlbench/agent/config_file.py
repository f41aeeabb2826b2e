"""Showing a script an edited copy of its own config file, at the same path."""

import os
import sys
from pathlib import Path
from typing import Any

from mlbench.core.command import Board, Orders
from mlbench.core.errors import Skip


def replace(orders: Orders, board: Board) -> None:
    """The guard keeps this write from the real file. The plan has refused a run without one."""
    assert orders.config_text is not None and orders.guard != "none"
    path = Path(orders.cwd, os.path.expanduser(orders.config["workload"]["config"]))
    if path.read_bytes() != orders.config_text.encode():
        partial = path.with_name(f".{path.name}.{os.getpid()}")  # ranks start side by side
        partial.write_bytes(orders.config_text.encode())
        os.replace(partial, path)

    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(path.name):
            board.numbers[Board.READ_CONFIG] = True

    sys.addaudithook(note_open)


def require_read(orders: Orders, board: Board) -> None:
    if orders.config_text is not None and not board.numbers[Board.READ_CONFIG]:
        name = orders.config["workload"]["config"]
        raise Skip(f"the config keys cannot take effect: the script never opened {name}")
