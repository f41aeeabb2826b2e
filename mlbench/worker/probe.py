"""A point's first run, alone and with its memory watched."""

import sys
import time
from collections.abc import Callable

import torch

from mlbench.core.device_kinds import HOST, KINDS
from mlbench.core.errors import UserError
from mlbench.core.protocol import Probe, Slice
from mlbench.worker import torch_private
from mlbench.worker.devices import Device, device_class, live_tensors
from mlbench.worker.helpers import HelperWatch
from mlbench.worker.instance import Instance
from mlbench.worker.precision import enforce
from mlbench.worker.ranks import collectives_so_far
from mlbench.worker.setup import Setup, tf32_in_use
from mlbench.worker.weights import count_weights

WARMUP_STEPS = 32  # enough to see the end of a slow start of 20
LONG_STEP_S = 0.25  # a longer step is not warmed up: its first set shows whether it had settled
COMPILED_WARMUP_STEPS = 2  # CUDA graphs are recorded on the second step, and replayed on the third
_LEAST_GROWTH = 4096
_MODULE_BYTES = 128 * 2**10  # of host memory, for each module that is imported
_COMPILER_BYTES = 2**30
_APART = (
    "the ranks made no collective call in their first steps, so these are separate copies of the "
    "workload, which share no gradients"
)


def run_probe(
    setup: Setup, heartbeat: Callable[[], None], seconds: float
) -> tuple[Instance, Probe]:
    """Build the workload, warm it up for about `seconds`, and run one or more steady steps."""
    device, modules, any_rank = setup.device, len(sys.modules), setup.any_rank
    with enforce(setup.precision):
        with device.watch_memory() as building:
            start = time.perf_counter()
            instance = Instance(setup, heartbeat)
            device.synchronize()
            build_s = time.perf_counter() - start
        heartbeat()
        with device.watch_memory() as startup:
            helpers, collectives = HelperWatch(), collectives_so_far()
            first = instance.time_one_step()
            warmup = _warm_up(instance, first, seconds, any_rank)
        if torch_private.compiled_graphs():  # the compiler has processes and threads of its own
            helpers = HelperWatch()
        with device.watch_memory() as first_steady:
            steady = [instance.time_one_step()]
        with device.watch_memory() as later_steady:
            # A long step runs again only to tell a leak from a buffer that was made late.
            if warmup or any_rank(first_steady.live - startup.live > _LEAST_GROWTH):
                steady.append(instance.time_one_step())
            while any_rank(awaits_periodic(instance.timer.every, steady)):
                steady.append(instance.time_one_step())
    is_apart = collectives is not None and collectives == collectives_so_far()
    _refuse_other_devices(device)
    compiled = torch_private.compiled_graphs() > 0
    if setup.config["compile"] and not compiled:
        raise UserError("compile is on, but the class compiled nothing. Call torch.compile.")
    later_growth = (later_steady.live - first_steady.live) // max(1, len(steady) - 1)
    hooks, weights = instance.hooks, count_weights()
    packed_bytes = weights.packed_bytes if device.torch_device.type == HOST.name else 0
    overhead_bytes = _MODULE_BYTES * (len(sys.modules) - modules) + device.watching_bytes
    return instance, Probe(
        build_s=build_s,
        first_step_ms=first.step_ms + sum(map(sum, first.periodic_ms.values())),
        compile_s=torch_private.compile_seconds() if compiled else None,
        steps_ms=[timed.step_ms for timed in (first, *warmup, *steady)],
        every=instance.timer.every,
        startup_peak_bytes=max(building.peak, startup.peak + packed_bytes),
        peak_bytes=max(first_steady.peak, later_steady.peak) + packed_bytes,
        # Growth twice in a row, since a buffer that is made late grows once.
        growth_bytes=min(first_steady.live - startup.live, later_growth),
        memory_method=device.memory_method,
        device_memory=device.memory(),
        parameters=weights.parameters,
        threads=torch.get_num_threads(),
        tf32=tf32_in_use(),
        counts=hooks.counts(),
        notes=hooks.notes() + ([_APART] if is_apart else []),
        task_keys=hooks.task_keys(),
        column_styles=hooks.column_styles(),
        has_output=hooks.has_output(),
        has_examine=hooks.has_examine(),
        always_drift=hooks.always_drift(),
        helpers=helpers.active(),
        overhead_bytes=overhead_bytes + (_COMPILER_BYTES if compiled else 0),
    )


def _warm_up(
    instance: Instance, first: Slice, seconds: float, any_rank: Callable[[bool], bool]
) -> list[Slice]:
    compiled = any_rank(torch_private.compiled_graphs() > 0)
    steps = [instance.time_one_step() for _ in range(COMPILED_WARMUP_STEPS if compiled else 0)]
    deadline = time.monotonic() + seconds
    while len(steps) < WARMUP_STEPS:
        last_s = [first, *steps][-1].step_ms / 1000
        is_late = bool(steps) and time.monotonic() + last_s >= deadline
        if any_rank(last_s > LONG_STEP_S or is_late):
            break
        steps.append(instance.time_one_step())
    return steps


def awaits_periodic(every: dict[str, int], steady: list[Slice]) -> bool:
    """Whether a periodic phase has yet to run among the steady steps, and is still due."""
    seen = {name for timed in steady for name in timed.periodic_ms}
    return len(steady) < max(every.values(), default=0) and not every.keys() <= seen


def _refuse_other_devices(measured: Device) -> None:
    """Only the measured device is waited for, so work on another would be timed as it is queued."""
    own = measured.torch_device.type
    used = {tensor.device.type for tensor in live_tensors()}
    used |= {name for name in KINDS if device_class(name).was_used()}
    if others := used - {own, HOST.name}:
        raise UserError(
            f"The class used {min(others).upper()} while the {own.upper()} was measured. "
            "Give its constructor a `device` argument, and put the tensors there."
        )
