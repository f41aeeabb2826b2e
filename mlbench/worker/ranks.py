"""Making a worker one rank of a process group, with the variables that torchrun would give it."""

import faulthandler
import inspect
import os
import sys
from datetime import timedelta
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mlbench.core.config import Config
from mlbench.core.device_kinds import Placement, kind_named
from mlbench.core.errors import Skip
from mlbench.core.protocol import STACK_SIGNAL, Rank
from mlbench.worker import torch_private

# A group waits while others take their turns, and the parent keeps the only clock that counts.
_NO_TIMEOUT = timedelta(days=7)


def as_rank(config: Config, rank: Rank) -> Config:
    """Set the rank's variables, and return the config with its own card and threads."""
    device, kind = config["device"].copy(), kind_named(config["device"]["type"])
    if kind.visible_variable:  # so that LOCAL_RANK is the card's index, as scripts assume
        cards = Placement(kind, device["index"], rank.count).card_names(os.environ)
        os.environ[kind.visible_variable] = ",".join(cards)
        device["index"] = rank.index
    # torchrun's default. A group of one has it too, so that ranks and baseline are alike.
    if device["threads"] is None and "OMP_NUM_THREADS" not in os.environ:
        device["threads"] = 1
    if device["threads"] is not None:
        os.environ["OMP_NUM_THREADS"] = str(device["threads"])
    os.environ.update(rank.variables())
    stack_file = os.open(rank.stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, stack_file)
    own = config.copy()
    own["device"] = device
    return own


def join_group(rank: Rank, device: torch.device) -> None:
    """Start the default group. The user's code may start it again, with options of its own."""
    kind = kind_named(device.type)
    backend = kind.backend
    if not (dist.is_available() and dist.is_backend_available(backend)):
        raise Skip(f"this build of torch has no {backend}, which ranks on {device.type} need")
    start, destroy, starts = dist.init_process_group, dist.destroy_process_group, count()

    @wraps(start)
    def start_through_a_file(*args: Any, **kwargs: Any) -> None:
        options = inspect.signature(start).bind(*args, **kwargs).arguments
        if dist.is_initialized():
            destroy()
        # torch's own store for MASTER_PORT would listen on every network interface.
        store = dist.FileStore(str(Path(rank.folder, f"store{next(starts)}")), rank.count)
        store.set_timeout(_NO_TIMEOUT)
        options |= {"init_method": None, "store": store, "timeout": _NO_TIMEOUT}
        options |= {"rank": rank.index, "world_size": rank.count}
        start(**options)

    @wraps(destroy)
    def destroy_unless_failing(*args: Any, **kwargs: Any) -> None:
        """In a `finally`, it could wait for the other ranks for ever, and hide the error."""
        if sys.exc_info()[1] is None:
            destroy(*args, **kwargs)

    for module in (dist, dist.distributed_c10d):
        vars(module)["init_process_group"] = start_through_a_file
        vars(module)["destroy_process_group"] = destroy_unless_failing
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):  # of further groups
        vars(dist.distributed_c10d)[default] = _NO_TIMEOUT
    start_through_a_file(backend, device_id=device if kind.own_memory else None)


def collectives_so_far() -> int | None:
    """None on one rank, or where a backend keeps no count."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    try:
        return torch_private.collectives_so_far()
    except RuntimeError:
        return None
