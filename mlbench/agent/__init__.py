"""What runs inside a user's command, in every Python process of it.

`start` is called before the script's first line. It imports only the standard library, and waits
for the script to import torch. The process that then makes steps reports them to the parent.
"""

import json
import os
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mlbench.agent import clock, config_file, lines, services
from mlbench.agent.patching import Patcher
from mlbench.core.command import STEP_LINE, Board, Orders
from mlbench.core.protocol import Side
from mlbench.worker import sides
from mlbench.worker.imports import ImportLog

COMPILER = "torch._dynamo"  # named here, since torch_private imports torch
_LARGE_LIBRARIES = ("lightning", "pytorch_lightning", "transformers.trainer")
_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "", "TRITON_CACHE_DIR": "triton"}


def start(run_folder: str) -> None:
    folder, patcher = Path(run_folder), Patcher()
    orders, board = Orders(**json.loads((folder / "orders.json").read_bytes())), Board(folder)
    _hide_from_variables(str(folder / "boot"), patcher)
    clock.skip_pauses(board, patcher)
    services.turn_off(patcher, orders, run_folder)
    if orders.guard == "confine":
        from mlbench.agent import redirect

        redirect.install(patcher, folder, orders)
    elif orders.guard == "overlay" and os.geteuid():
        patcher.wrap(os, "rename", _rename_or_move)
        patcher.wrap(os, "replace", _rename_or_move)
    if orders.config_text is not None:
        config_file.replace(orders, board)
    if orders.side:
        sides.enter(Side(**orders.side), changes_folder=False)
    if line := STEP_LINE.fullmatch(orders.step or ""):
        lines.mark(line[1], int(line[2]), patcher)
    for name in ("random", "numpy.random"):
        patcher.on_import(name, partial(_seed, orders.config["seed"]))
    patcher.before_import(COMPILER, partial(_choose_caches, orders, dict(os.environ)))
    for name in _LARGE_LIBRARIES:  # which the patcher then imports sooner
        patcher.before_import(name, lambda: None)

    imports = ImportLog(Path(orders.cwd), ignored=orders.scratch)

    def watch(torch: ModuleType) -> None:
        from mlbench.agent.serving import Agent

        Agent(folder, orders, board, imports).watch(patcher)

    os.putenv("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    patcher.on_import("torch", watch)
    patcher.start()


def _hide_from_variables(boot: str, patcher: Patcher) -> None:
    """The script sees its own PYTHONPATH, and the processes that it starts still get the agent."""
    inherited = os.environ.get("PYTHONPATH", "")
    own = [entry for entry in inherited.split(os.pathsep) if entry != boot]
    if any(own):
        os.environ["PYTHONPATH"] = os.pathsep.join(own)
    else:
        os.environ.pop("PYTHONPATH", None)
    os.putenv("PYTHONPATH", os.pathsep.join([boot, *own]))  # which os.environ does not show

    def with_agent(original: Any, *args: Any, env: Any = None, **options: Any) -> None:
        env = dict(os.environ if env is None else env)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, str(env.get("PYTHONPATH", ""))]))
        original(*args, env=env, **options)

    patcher.on_import("subprocess", lambda found: patcher.wrap(found.Popen, "__init__", with_agent))


def _seed(seed: int, module: ModuleType) -> None:
    if hasattr(module, "seed"):  # a user's own module may have that name
        module.seed(seed)


def _choose_caches(orders: Orders, at_start: dict[str, str]) -> None:
    """The point's first run compiles from nothing, and its later ones find that run's kernels."""
    for name, part in _CACHES.items():
        is_scripts_own = os.environ.get(name) != at_start.get(name)
        if not is_scripts_own or orders.guard == "confine":
            os.environ[name] = os.path.join(orders.cache, part)
    if not orders.watches_memory:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or it starts a pool


def _rename_or_move(original: Any, source: Any, destination: Any, **options: Any) -> None:
    """Without root, an overlay cannot rename a folder that was there before."""
    import errno
    import shutil

    try:
        original(source, destination, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options or not os.path.isdir(source):
            raise
        shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(source)
