"""The stand-in for CUDA, against torch's source and CUDA's documented behaviour."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from mlbench.worker.estimate import pretend_cuda
from mlbench.worker.estimate.prediction import simulated
from mlbench.worker.ledger import CachingAllocator

MIB = 2**20
HALF = torch.bfloat16


def on_cuda():
    return simulated(torch.device("cuda", 0), set())


@pytest.mark.parametrize("name", ["LOWER_PRECISION", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"])
def test_the_autocast_lists_hold_all_of_torchs(name):
    path = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    if not path.exists():
        pytest.skip("this build of torch has no headers")
    header = path.read_text()
    macro = re.search(rf"#define AT_FORALL_{name}(_FP)?\(_\)(.*?)\n\n", header, re.DOTALL)[2]
    theirs = {entry.replace(", ", ".") for entry in re.findall(r"_\((.+?)\)", macro)}
    assert theirs
    assert theirs <= set(getattr(pretend_cuda, name).split())


def test_autocast_follows_cudas_rules_and_is_undone():
    def dtypes(device):
        x = torch.ones(4, 4, device=device)
        with torch.autocast(device, HALF):
            y = x @ x
            return [t.dtype for t in (y, y.softmax(0), F.layer_norm(y, [4]), y.sum(), y.relu())]

    with on_cuda():
        assert dtypes("cuda") == [HALF, torch.float32, torch.float32, torch.float32, HALF]
    assert dtypes("cpu") == [HALF] * 5


def test_dropout_keeps_a_mask_of_one_byte():
    with on_cuda() as hollow:
        x = torch.randn(2 * MIB, device="cuda", requires_grad=True)
        y = F.dropout(x)
        assert hollow.ledger.live == x.nbytes + y.nbytes + x.numel()
    assert "Mul" in F.dropout(torch.ones(4, requires_grad=True)).grad_fn.name()  # the CPU's again


@pytest.mark.parametrize(
    ("dtype", "key_heads", "masked", "kernel"),
    [
        (HALF, 4, False, "Flash"),
        (HALF, 2, False, "Flash"),
        (HALF, 4, True, "Efficient"),
        (torch.float32, 4, False, "Efficient"),
        (torch.float32, 2, False, "UnsafeView"),  # the last product of the quadratic kernel
    ],
)
def test_attention_takes_cudas_kernel(dtype, key_heads, masked, kernel):
    with on_cuda():
        query = torch.randn(2, 4, 9, 64, device="cuda", dtype=dtype, requires_grad=True)
        key = query[:, :key_heads]
        mask = torch.ones(9, 9, dtype=torch.bool, device="cuda") if masked else None
        output = F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
        assert kernel in output.grad_fn.name()
        output.sum().backward()


def test_the_allocator_rounds_splits_and_merges():
    allocator = CachingAllocator()
    assert allocator.take(1).size == 512
    assert allocator.take(11 * MIB).size == 12 * MIB  # 1 MiB is too little to split off
    first, second = allocator.take(4 * MIB), allocator.take(4 * MIB)
    assert (first.size, second.address) == (4 * MIB, first.address + 4 * MIB)
    allocator.give_back(first)
    allocator.give_back(second)
    whole = allocator.take(19 * MIB + 512)
    assert (whole.address, whole.size) == (first.address, 20 * MIB)
