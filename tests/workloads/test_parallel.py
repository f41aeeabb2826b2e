"""Two gloo ranks make the update of one process on their batches joined."""

import os
import subprocess
import sys

import parallel_cases as cases
import pytest
import torch
from torch import nn

from mlbench.workloads.fsdp import layers_of

SKIPPED = {
    ("reentrant", "ddp"): "use_reentrant=False",
    ("routed", "fsdp"): "ran different layers",
    ("loss_reads_a_layer", "fsdp"): "outside that layer's own call",
    ("loss_keeps_a_weight", "fsdp"): "kept from the build",
    ("muon", "fsdp"): "whole matrices",
    ("adafactor", "fsdp"): "whole matrices",
}
OVERFLOWS = ("overflow", "overflow_fused")
ALIKE = [
    (name, way)
    for name in cases.CASES
    for way in cases.WAYS
    if name not in OVERFLOWS and (name, way) not in SKIPPED
]
IN_16_BITS = ("fp16", "muon")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two ranks found."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, cases.__file__, str(folder)]
    processes = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("name", "way"), ALIKE)
def test_two_ranks_update_as_one_process_does_on_the_joined_batch(ranks, name, way):
    first, second = (rank[name, way] for rank in ranks)
    assert "skipped" not in first
    alone = cases.outcome(name, batches=first.get("batches", []) + second.get("batches", []))
    assert torch.equal(first["first"], alone["first"])
    assert torch.equal(first["last"], second["last"])
    update, expected = first["last"] - first["first"], alone["last"] - alone["first"]
    tolerance = 2e-2 if name in IN_16_BITS else 1e-4  # a sum in place of a mean is off by 1
    assert (update - expected).norm() < tolerance * expected.norm()
    assert first["facts"]["loss"] == pytest.approx(alone["facts"]["loss"], rel=tolerance)


@pytest.mark.parametrize("way", cases.WAYS)
def test_the_update_is_that_of_plain_gradient_descent_written_by_hand(ranks, way):
    torch.manual_seed(0)
    net, (x, y), loss = cases.plain()
    for _ in range(cases.STEPS):
        gradients = torch.autograd.grad(loss(net(x), y), list(net.parameters()))
        for param, gradient in zip(net.parameters(), gradients, strict=True):
            param.data -= 0.1 * gradient
    torch.testing.assert_close(ranks[1]["plain", way]["last"], cases.whole_weights(net))


@pytest.mark.parametrize(("name", "way"), SKIPPED)
def test_what_would_come_out_wrong_is_skipped_by_every_rank(ranks, name, way):
    for rank in ranks:
        assert SKIPPED[name, way] in rank[name, way]["skipped"]


@pytest.mark.parametrize("way", cases.WAYS)
@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_in_one_shard_skips_the_update_on_every_rank(ranks, name, way):
    for found in (rank[name, way] for rank in ranks):
        assert found["facts"]["skipped_steps"] == cases.STEPS
        assert torch.equal(found["first"], found["last"])


def test_each_rank_draws_its_own_batch_and_the_first_that_of_one_process(ranks):
    assert torch.equal(ranks[0]["drawn"], cases.drawn_batch())
    assert not torch.equal(ranks[0]["drawn"], ranks[1]["drawn"])
    first, second = (rank["lm", "ddp"]["batches"][0] for rank in ranks)
    assert torch.equal(first, cases.outcome("lm")["batches"][0])
    assert not torch.equal(first, second)


@pytest.mark.parametrize("way", cases.WAYS)
@pytest.mark.parametrize("name", ["lm", "vla"])
def test_the_output_is_that_of_one_process(ranks, name, way):
    torch.testing.assert_close(ranks[0][name, way]["output"], cases.outcome(name)["output"])


def test_ddp_averages_once_in_a_step_of_four_micro_batches(ranks):
    assert ranks[0]["reductions"] == 1


def test_ddp_searches_for_unused_parameters_only_if_there_are_some(ranks):
    assert ranks[0]["plain", "ddp"]["warnings"] == []
    assert "find_unused_parameters" in ranks[0]["unused", "ddp"]["warnings"][0]


def test_the_ranks_shares_of_the_state_add_up_to_the_whole(ranks):
    whole = cases.outcome("adamw")["facts"]["state_mib"]
    assert [rank["adamw", "ddp"]["facts"]["state_mib"] for rank in ranks] == [whole, whole]
    step_counters = 10 * 4 / 2**20  # each rank keeps one for each of the ten tensors
    shares = [rank["adamw", "fsdp"]["facts"]["state_mib"] for rank in ranks]
    assert sum(shares) == whole + step_counters


def test_layers_are_the_members_of_lists_that_share_no_weight():
    net = cases.tied()[0]
    assert layers_of(net) == [net.blocks[1]]
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 3)
    model = nn.Sequential(nn.Embedding(5, 8), stack, nn.ReLU(), nn.Linear(8, 5))
    assert layers_of(model) == [model[0], *stack.layers, model[3]]
