"""What real ranks report of a model whose weights are nearly all of its memory."""

import pytest
import torch
from conftest import ONCE
from torch import nn

import mlbench

LAYERS, WIDTH, ROWS = 16, 256, 2
LAYER_MIB = 4 * WIDTH**2 / 2**20
WEIGHTS_MIB = LAYERS * LAYER_MIB


@mlbench.training
def Stack():
    layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    return nn.Sequential(*layers), torch.randn(ROWS, WIDTH), lambda output: output.square().mean()


@pytest.mark.slow
def test_fsdp_holds_a_share_of_the_weights_their_gradients_and_the_state(run):
    target = ["workload=custom", "workload._target_=test_fsdp.Stack"]
    results = run(*target, *ONCE, "device.count=1,2", "parallel=ddp,fsdp")
    alone, ddp, fsdp = (result.values for result in results)
    assert [row["params"] for row in (alone, ddp, fsdp)] == [LAYERS * WIDTH**2] * 3
    assert alone["state_mib"] == ddp["state_mib"] == pytest.approx(2 * WEIGHTS_MIB, rel=1e-3)
    assert fsdp["state_mib"] == pytest.approx(WEIGHTS_MIB, rel=1e-3)
    assert fsdp["state_multiple"] == 2
    # Weights, gradients and AdamW's two moments, and a few layers' worth of buffers.
    for row, share in ((alone, 1), (ddp, 1), (fsdp, 1 / 2)):
        assert 0 <= row["peak_mib"] - 4 * share * WEIGHTS_MIB <= 5 * LAYER_MIB
    assert all(result.record.memory.growth_bytes < 1024 for result in results)
    assert ddp["flops"] == fsdp["flops"] == 2 * alone["flops"]
    assert ddp["drift_max"] == fsdp["drift_max"] == 0
