"""The watches, in this process."""

import signal
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from fake_queue import Queue
from torch import nn
from torch.overrides import TorchFunctionMode

from mlbench.worker.devices import Cpu
from mlbench.worker.lines.host_reads import HostReads
from mlbench.worker.lines.places import Places
from mlbench.worker.lines.sampler import QueueSampler, Sampler
from mlbench.worker.lines.watch import BACKWARD


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Gives the ms of each line's text. The step sends the signals itself, and has a fake clock."""
    monkeypatch.setattr(signal, "setitimer", lambda *_: None)
    monkeypatch.setattr("mlbench.worker.torch_private.compiled_graphs", lambda: 0)
    monkeypatch.setattr("mlbench.worker.torch_private.never_compile", lambda _: None)
    monkeypatch.setattr("random.Random.expovariate", lambda *_: 1e-3)
    handler = signal.getsignal(signal.SIGALRM)

    def watch(kind, device, step):
        sampler = kind(Places(Path(__file__).parent, "none"), tmp_path / "loader.jsonl")
        sampler.begin(device)
        try:
            step()
            lines = sampler.end(1)
        finally:
            sampler.__exit__(None, None, None)
            signal.signal(signal.SIGALRM, handler)
            patch.stopall()
        source, spent = lines.sources["test_lines.py"].split("\n"), Counter()
        for charge in lines.time_ms:
            text = source[charge.stack[-1][1] - 1].strip()
            spent[text, charge.inside == BACKWARD] += charge.amount
        return {key: round(ms, 6) for key, ms in spent.items() if ms}

    return watch


def library(source, **names):
    """A function that is not the user's."""
    return eval(source, names)


def test_a_late_signal_has_its_line_and_a_node_that_of_its_forward_call(watch, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    spend = library(
        "lambda ms: (clock.__setitem__(0, clock[0] + ms / 1000), signal.raise_signal(SIGALRM))",
        clock=clock,
        signal=signal,
        SIGALRM=signal.SIGALRM,
    )

    def step():
        doubled = torch.ones(3, requires_grad=True) * 2
        total = doubled.sum()
        doubled.grad_fn.register_hook(library("lambda *_: spend(7) and None", spend=spend))
        spend(20)
        spend(0)  # as a signal that came during a pause
        total.backward()

    assert watch(Sampler, Cpu(), step) == {
        ("spend(20)", False): 20,
        ("doubled = torch.ones(3, requires_grad=True) * 2", True): 7,
    }


def test_a_gpus_work_belongs_to_the_line_that_queued_it(watch):
    queue = Queue(marks_wait=False)
    kernel = library(
        "lambda x, ms: handle(kernel[0], (x,), x, ms) if has((x,)) else queue.work(ms)",
        handle=torch.overrides.handle_torch_function,
        has=torch.overrides.has_torch_function,
        queue=queue,
        kernel=(box := []),
    )
    box.append(kernel)

    def step():
        doubled = torch.ones(3, requires_grad=True) * 2
        doubled.grad_fn.register_hook(library("lambda *_: queue.work(7)", queue=queue))
        kernel(doubled, 30)
        doubled.sum().backward()

    assert watch(QueueSampler, queue, step) == {
        ("kernel(doubled, 30)", False): 30,
        ("doubled = torch.ones(3, requires_grad=True) * 2", True): 7,
    }


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads, self.count = HostReads("cpu"), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller, result = sys._getframe(1), func(*args, **(kwargs or {}))
        users = caller if caller.f_code.co_filename == __file__ else None
        reads, result = self.reads.after_call(func.__name__, args, kwargs or {}, result, users)
        self.count += reads
        return result


DEVICE = "cpu"
READS = {
    "item": (lambda out: out.sum().item(), 1),
    "a branch": (lambda out: 1 if out.isnan().any() else 0, 1),
    "a format": (lambda out: f"{out.sum():.2f} {out}", 2),
    "a copy counts once": (lambda out: out.detach().cpu().numpy().tolist(), 1),
    "and the tensor stays": (lambda out: (out.cpu(), out.sum().item()), 2),
    "to the host": (lambda out: out.to("cpu").sum().item(), 1),
    "to the device": (lambda out: out.to(DEVICE).to(torch.float64), 0),
    "a batch that was moved": (lambda out: torch.ones(2).to(DEVICE).max().item(), 1),
    "a mask": (lambda out: out[out > 0], 1),
    "indices": (lambda out: out[out.argmax()], 0),
    "a shape": (lambda out: (len(out), out.shape, out.numel()), 0),
    "a label on the host": (lambda out: int(torch.arange(3)[1]), 0),
}


@pytest.mark.parametrize(("use", "reads"), READS.values(), ids=READS)
def test_a_read_counts_only_if_its_tensor_would_be_on_the_gpu(use, reads):
    with Counting() as counting:
        use(nn.Linear(2, 2)(torch.ones(2)))
    assert counting.count == reads
