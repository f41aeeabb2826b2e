"""Memory that is not in a plain tensor: packed weights, NumPy arrays and child processes."""

from pathlib import Path

import pytest
from conftest import ONCE, column, kinds

from mlbench.report.gate import FAILED, PASSED, UNDECIDED, Limits, gate

SUBJECTS = """
import os, time, numpy, torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized

class Holds:
    def __init__(self, tensor=1, array=0, child=0, forks=0, shared=0):
        self.tensor, self.array = torch.ones(tensor << 18), numpy.ones(array << 20, "uint8")
        self.shared = torch.ones(shared << 18).share_memory_() if shared else None
        for _ in range(forks):
            ready, done = os.pipe()
            if os.fork() == 0:
                mine = numpy.ones(child << 20, "uint8")
                if shared:
                    self.shared.numpy().sum()
                os.write(done, b"x")
                time.sleep(600)
            os.read(ready, 1)

    def step(self):
        pass

class Packed:
    def __init__(self, kind):
        self.input = torch.ones(1, 1, 512)
        layer = nn.LSTM(512, 512) if kind == "lstm" else nn.Linear(512, 4096)
        dtype = torch.float16 if kind == "half" else torch.qint8
        self.module = quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)
        if kind == "embedding":
            self.module, self.input = quantized.Embedding(4096, 512), torch.ones(1).long()
        if kind == "conv":
            self.module = quantized.Conv1d(512, 512, 8)
            self.input = torch.quantize_per_tensor(torch.ones(1, 512, 8), 1, 0, torch.quint8)

    def step(self):
        self.module(self.input)
"""


@pytest.fixture
def measure(run, here):
    Path("held.py").write_text(SUBJECTS)
    return lambda name, *more: run(
        "workload=custom", f"workload._target_=held.{name}", *ONCE, *more
    )


def test_packed_weights_count_as_parameters_and_as_memory(measure):
    results = measure("Packed", "+sweep.kind=linear,half,lstm,embedding,conv")
    assert column(results, "params") == [2**21 + biases for biases in (4096, 4096, 4096, 0, 512)]
    assert column(results, "trainable_params") == [0] * 5
    *others, conv = column(results, "peak_mib")
    assert others == pytest.approx([2, 4, 2, 2], abs=0.15)
    assert 2 <= conv < 4.15  # oneDNN, on a CPU where it is chosen, reorders a copy in the step
    assert "qint8" in results[0].values["parameter_dtypes"]


def test_arrays_get_a_warning_and_leave_the_gate_undecided(measure):
    plain, arrays, larger, both = measure("Holds", "+sweep.tensor=1,128", "+sweep.array=0,300")
    assert ["untracked" in kinds(r) for r in (plain, arrays, larger)] == [False, True, False]
    assert arrays.record.memory.untracked_bytes / 2**20 == pytest.approx(300, abs=40)

    def code(result, limit):
        return gate([plain, result], [], Limits(None, limit))[0]

    assert [code(arrays, 1.1), code(both, 1.1), code(larger, 200)] == [UNDECIDED, FAILED, PASSED]


def test_children_count_and_what_they_share_counts_once(measure):
    sizes = ["+sweep.array=200", "+sweep.shared=100", "+sweep.forks=3", "+sweep.child=50"]
    [result] = measure("Holds", *sizes)
    assert 450 <= result.values["process_mib"] < 550


def test_a_childs_memory_trips_the_cap(measure):
    words = ["+sweep.forks=1", "+sweep.child=10,400", "measure.memory_gib=0.25"]
    assert column(measure("Holds", *words), "status") == ["ok", "oom"]
