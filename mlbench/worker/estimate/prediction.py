"""Building a point's workload on hollow tensors, and stepping it as the probe would."""

import gc
import math
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mlbench.core.config import Config
from mlbench.core.errors import Skip, Unpredictable, UserError
from mlbench.core.protocol import LEAST_GROWTH_BYTES, Flops, Prediction, Slice
from mlbench.worker.cuda import hide_cards
from mlbench.worker.devices import Cpu
from mlbench.worker.estimate.hollow import HollowMode
from mlbench.worker.estimate.kernels import CpuKernels, CudaKernels
from mlbench.worker.estimate.pretend_cuda import (
    NO_SUCH_CARD,
    PlacingMode,
    cuda_autocast,
    pretend_cuda,
)
from mlbench.worker.estimate.refusal import refuse
from mlbench.worker.estimate.stand_ins import stand_ins, without_checkpoints
from mlbench.worker.flops import count_flops
from mlbench.worker.instance import Instance, awaits_periodic
from mlbench.worker.ledger import (
    Allocator,
    CachingAllocator,
    Ledger,
    label_gradients,
    label_lasting,
    telling_updates_apart,
)
from mlbench.worker.precision import enforce
from mlbench.worker.setup import Setup, build_workload, setup_on
from mlbench.worker.timing import run_steps
from mlbench.worker.weights import count_weights

_LACKS_CUDA = "(?i)cuda|dummy base class|accelerator"  # in what torch raises without a card
_MOST_COUNTED_STEPS = 32


def predict(
    config: Config, pickled: str | None, cache: str, heartbeat: Callable[[], None]
) -> Prediction:
    hide_cards()
    device = Cpu()  # it times the steps, and its name is all that the workload sees of it
    if config["device"]["type"] == "cuda":
        device.torch_device = torch.device("cuda", config["device"]["index"])
    setup = setup_on(device, config, pickled, cache)
    notes: set[str] = set()
    with simulated(device.torch_device, notes) as hollow, enforce(setup.precision):
        prediction = _run(setup, hollow, heartbeat)
    prediction.notes += sorted(notes)
    return prediction


@contextmanager
def simulated(device: torch.device, notes: set[str]) -> Iterator[HollowMode]:
    """Within it, torch works on hollow tensors as on this device. Caveats are added to `notes`."""
    with ExitStack() as stack:
        modes: list[Any] = []
        if device.type == "cuda":
            ledger = Ledger(CachingAllocator())
            kernels = CudaKernels(ledger, notes)
            hollow = HollowMode(ledger, kernels)
            modes.append(PlacingMode(hollow, device))
            stack.enter_context(kernels.installed())
            stack.enter_context(cuda_autocast())
            stack.enter_context(pretend_cuda(modes[0], device, notes))
        else:
            hollow = HollowMode(Ledger(Allocator()), CpuKernels())
        stack.enter_context(stand_ins(hollow, [*modes, hollow]))
        stack.enter_context(without_checkpoints(notes))
        stack.enter_context(hollow)
        try:
            yield hollow
        except (Skip, UserError):
            raise
        except Exception as error:
            if device.type == "cuda" and re.search(_LACKS_CUDA, str(error)):
                refuse(NO_SUCH_CARD, traceback.extract_tb(error.__traceback__))
            raise


def _run(setup: Setup, hollow: HollowMode, heartbeat: Callable[[], None]) -> Prediction:
    ledger = hollow.ledger
    instance = Instance(setup, build_workload(setup), heartbeat)
    heartbeat()
    with telling_updates_apart(ledger):
        run_steps(instance.time_one_step(), instance.step)
        gc.collect()
        startup_peak, operators = ledger.peak, hollow.device_operators
        label_gradients(ledger)
        ledger.restart_peak()
        lives = [ledger.live]
        steady: list[Slice] = []
        while len(steady) < 2 or awaits_periodic(instance.timer.every, steady):
            steady.append(run_steps(instance.time_one_step(), instance.step))
            hollow.close_sum()
            ledger.settle()
            lives.append(ledger.live)
    if hollow.device_operators == operators and setup.device.torch_device.type == "cuda":
        raise Unpredictable(
            "The step does nothing on the GPU. Give the class's constructor a `device` argument, "
            "and put the tensors there."
        )
    label_lasting(ledger)
    peak, parts = ledger.peak, ledger.parts_at_peak()
    notes = []
    if (growth := min(lives[1] - lives[0], lives[2] - lives[1])) > LEAST_GROWTH_BYTES:
        notes.append(
            f"memory grows by {growth / 2**20:.3g} MiB a step, "
            f"and the peak is that of the first {1 + len(steady)} steps"
        )
    parameters = count_weights().parameters
    flops = _count_flops(instance, heartbeat)
    return Prediction(peak, parts, startup_peak, parameters, flops, notes)


def _count_flops(instance: Instance, heartbeat: Callable[[], None]) -> Flops:
    """The mean over a whole period of the periodic phases."""
    steps = math.lcm(*instance.timer.every.values())
    if steps > _MOST_COUNTED_STEPS:
        return Flops(None, f"its periodic phases repeat only every {steps} steps")

    def step() -> None:
        instance.step()
        heartbeat()

    try:
        return count_flops(step, steps)
    except Unpredictable:  # as in a mixture of experts, where some rows may go to none
        return Flops(None, "counting them needs real values")
