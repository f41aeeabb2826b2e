"""The samples in batches of many layouts, and what else the one-line route says of a batch."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_sequence
from training_support import CPU, optimizer, precision, stepped, weights_of

from mlbench.core.errors import Skip, UserError
from mlbench.workloads.from_function import inference, training

ones, tensor = torch.ones, torch.tensor
LENGTHS = (3, 7, 2, 5)
SEQUENCES = [ones(length, 8) for length in LENGTHS]
BOUNDS = tensor([0, 3, 10, 12, 17])
EDGES = torch.zeros(2, 30, dtype=torch.long)


class Takes(nn.Module):
    def __init__(self, layer=None, call=lambda layer, *args, **kwargs: ones(1)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *args, **kwargs):
        return self.call(self.layer, *args, **kwargs)


@dataclass(frozen=True)
class Graphs:
    x: torch.Tensor
    edge_index: torch.Tensor
    batch: torch.Tensor


def infer(*built):
    return inference(lambda: built)(device=CPU, precision=precision())


def train(*built, rule=None, **keys):
    rule = rule or optimizer("sgd", momentum=0.0, weight_decay=0.0, lr=0.1)
    return training(lambda: built)(device=CPU, precision=precision(), optimizer=rule, **keys)


OWNERS = torch.arange(4).repeat_interleave(tensor(LENGTHS))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
FOUR_SAMPLES = {
    "plain": (nn.Linear(8, 2), ones(4, 8)),
    "packed": (nn.LSTM(8, 2), pack_sequence(SEQUENCES, enforce_sorted=False)),
    "time first": (nn.GRU(8, 2), ones(9, 4, 8)),
    "time first, with state": (nn.GRU(8, 2), (ones(9, 4, 8), ones(1, 4, 2))),
    "batch first, with state": (nn.GRU(8, 2, batch_first=True), (ones(4, 9, 8), ones(1, 4, 2))),
    "transposed inside": (Takes(nn.GRU(8, 2), lambda f, x: f(x.transpose(0, 1))), ones(4, 9, 8)),
    "made batch first inside": (
        Takes(nn.GRU(8, 2, batch_first=True), lambda f, x: f(x.transpose(0, 1))),
        ones(9, 4, 8),
    ),
    "graph object": (Takes(), SimpleNamespace(x=ones(17, 8), edge_index=EDGES, num_graphs=4)),
    "cell": (Takes(nn.GRUCell(8, 2), lambda f, x: [f(row) for row in x]), ones(9, 4, 8)),
    "attention": (nn.TransformerEncoderLayer(8, 2, 8), ones(9, 4, 8)),
    "images": (Takes(nn.Conv2d(3, 2, 1)), ([ones(3, 5, 5)] * 4,)),
    "sequences": (Takes(), (SEQUENCES,)),
    "nested": (Takes(), torch.nested.nested_tensor(SEQUENCES, layout=torch.jagged)),
    "boundaries": (Takes(), (ones(17, 8), BOUNDS)),
    "boundaries of a row": (Takes(), {"x": ones(1, 17, 8), "cu_seqlens": BOUNDS.int()}),
    "lengths": (Takes(), {"x": ones(17, 8), "lengths": tensor(LENGTHS)}),
    "positions": (Takes(), {"input_ids": ones(1, 17).long(), "position_ids": POSITIONS}),
    "bags": (nn.EmbeddingBag(5, 2), (ones(17).long(), BOUNDS[:-1])),
    "graphs": (Takes(), Graphs(ones(17, 8), EDGES, OWNERS)),
    "shared mask": (Takes(), (ones(4, 9, 8), ones(9, 9))),
    "patches": (Takes(), {"pixel_values": ones(64, 8), "input_ids": ones(4, 9).long()}),
}


@pytest.mark.parametrize("layout", FOUR_SAMPLES)
def test_four_samples_count_as_four(layout):
    workload = stepped(infer(*FOUR_SAMPLES[layout]), 2)
    assert (workload.counts, workload.warnings()) == ({"samples": 4}, [])


@pytest.mark.parametrize(
    "built", [(nn.Conv2d(3, 2, 1), ones(3, 5, 5)), (nn.LSTM(8, 2), ones(9, 8))]
)
def test_an_unbatched_input_is_one_sample(built):
    assert infer(*built).counts == {"samples": 1}


@pytest.mark.parametrize(
    "batch",
    [{"x": ones(17, 8), "edge_index": EDGES}, (ones(17, 8), EDGES), ([ones(6, 8)] * 4,)],
)
def test_a_batch_that_leaves_it_open_has_no_rate_and_says_why(batch):
    workload = infer(Takes(), batch)
    assert workload.counts == {} and workload.facts()["samples_per_s_reason"]
    assert "no rate of samples" in workload.warnings()[0]


def test_the_author_may_state_the_counts():
    counts = {"tokens": 17, "samples": 4}
    assert infer(nn.Linear(8, 2), ones(17, 8), counts).counts == counts
    assert train(nn.Linear(8, 2), ones(17, 8), torch.mean, counts).counts == counts


def test_accumulation_does_not_cut_along_time():
    with pytest.raises(Skip, match="accumulate=1"):
        train(nn.GRU(8, 2), ones(4, 4, 8), lambda out: out[0].mean(), accumulate=2)


@pytest.mark.parametrize(
    "change", [lambda x: x.neg_(), lambda x: x.data.div_(2), lambda x: x.numpy().fill(0)]
)
def test_a_batch_changed_in_place_is_warned_of(change):
    workload = stepped(infer(Takes(call=lambda _, x: change(x)), ones(4, 8)), 2)
    assert "changes its batch in place" in workload.warnings()[0]


def test_a_forward_that_is_a_generator_is_refused():
    with pytest.raises(UserError, match="returned a generator"):
        infer(Takes(call=lambda _, x: (row for row in x)), ones(4, 8)).step()


def topics(sparse):
    torch.manual_seed(0)
    module = nn.Sequential(nn.EmbeddingBag(5, 4, sparse=sparse), nn.Linear(4, 3))
    return module, (torch.randint(5, (8, 6)), torch.randint(3, (8,))), cross_entropy


def test_sparse_gradients_are_clipped_like_dense_ones():
    def trained(sparse, norm):
        return weights_of(stepped(train(*topics(sparse), clip_norm=norm), 3).model)

    for norm in (0.01, None):
        torch.testing.assert_close(trained(True, norm), trained(False, norm))
    assert not torch.allclose(trained(True, 0.01), trained(True, None))


def test_sparse_gradients_with_other_optimizers():
    assert stepped(train(*topics(True), rule=optimizer("sgd")), 3).facts()["state_mib"] > 0
    with pytest.raises(Skip, match="sparse gradients"):
        train(*topics(True), rule=optimizer("adamw")).step()
