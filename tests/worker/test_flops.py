"""Whole steps and each kind of operator, against a count made by hand."""

import json

import pytest
import torch
from conftest import custom
from torch import nn
from torch.ao.nn import quantized
from torch.ao.quantization import quantize_dynamic
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.rnn import pack_padded_sequence

from mlbench.core.protocol import Flops
from mlbench.results.metrics import peak_flops
from mlbench.worker.flops import count_flops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_attention_is_counted_on_a_cpu(backend):
    x = torch.randn(1, 12, 64, 64)
    with sdpa_kernel(backend):
        counted = count_flops(lambda: nn.functional.scaled_dot_product_attention(x, x, x))
    assert (counted.flops, counted.flops_reason) == (12_582_912, None)


@pytest.mark.parametrize(
    ("module", "right"),
    [
        (nn.LSTM(8, 8, batch_first=True), 5 * 2 * (2 * 8 * 32)),
        (nn.GRU(8, 8, batch_first=True), 5 * 2 * (2 * 8 * 24)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 5 * 2 * 512 + 4 * 25 * 8),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_layers(module, right, mode):
    with mode():
        counted = count_flops(lambda: module.eval()(torch.randn(1, 5, 8)))
    assert counted.flops == right


def test_forward_and_backward():
    layer, x = nn.Linear(16, 8), torch.randn(4, 16, requires_grad=True)
    assert count_flops(lambda: layer(x).sum().backward()) == Flops(3 * 2 * 4 * 16 * 8)
    assert count_flops(lambda: x + 1).flops is None


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165.2),
        *(
            (f"NVIDIA {name}", None)
            for name in ("L40", "H200 NVL", "GB200", "GH200 480GB", "RTX A1000", "A10")
        ),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_name_finds_its_own_peak_or_none(name, teraflops):
    assert peak_flops(name, "bf16") == (teraflops and pytest.approx(teraflops * 1e12))


def test_a_profile_marks_the_phases_and_lists_the_operators(run):
    [result] = run(*custom("Linear"), "measure.profile=true")
    values = result.values
    assert values["flops"] == 2 * 4 * 16 * 8
    assert values["flops_per_s"] == pytest.approx(values["flops"] / values["step_ms"] * 1000)
    assert "utilization_pct" not in values and "no datasheet" in values["utilization_reason"]
    events = json.loads((result.path.parent / "trace.json").read_text())["traceEvents"]
    assert {"step", "forward", "aten::addmm"} <= {event["name"] for event in events}
    assert "aten::addmm" in [operator.name for operator in result.record.profile.operators]
    assert run(*custom("Watched"), "measure.profile=true")[0].values["profiled"] is False


def flops(function, *arguments, **keywords):
    counted = count_flops(lambda: function(*arguments, **keywords))
    return counted.flops or counted.flops_reason


def train(module, *inputs):
    output = module(*inputs)
    if isinstance(output, tuple):
        output = output[0] if torch.is_tensor(output[0]) else output[0].data
    output.square().sum().backward()


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions(kind, groups, axes):
    layer = getattr(nn, f"{kind}{axes}d")(4, 12, 3, stride=2, dilation=2, groups=groups)
    x = torch.randn(2, 4, *[7] * axes)
    positions = (2 if kind == "Conv" else 7) ** axes
    forward = 2 * 2 * positions * 3**axes * 4 * 12 // groups
    assert flops(layer, x) == forward
    assert flops(train, layer, x) == 2 * forward
    assert flops(train, layer, x.requires_grad_()) == 3 * forward
    assert flops(train, layer.requires_grad_(False), x) == 2 * forward


@pytest.mark.parametrize(
    ("left", "right", "ends", "terms"),
    [
        ((24, 8), (3, 8, 16), [8, 8, 24], 24 * 8 * 16),
        ((24, 8), (3, 8, 16), [4, 8, 12], 12 * 8 * 16),
        ((8, 24), (24, 16), [8, 16, 24], 8 * 24 * 16),
        ((3, 16, 8), (8, 24), [8, 16, 24], 16 * 8 * 24),
        ((3, 4, 8), (3, 8, 16), None, 3 * 4 * 8 * 16),
    ],
)
def test_grouped_products(left, right, ends, terms):
    left, right = (torch.randn(shape, requires_grad=True) for shape in (left, right))
    ends = ends and torch.tensor(ends, dtype=torch.int32)
    assert flops(F.grouped_mm, left, right, offs=ends) == 2 * terms
    assert flops(train, lambda: F.grouped_mm(left, right, offs=ends)) == 3 * 2 * terms


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("kind", "gates", "projection"), [("RNN", 1, 0), ("GRU", 3, 0), ("LSTM", 4, 0), ("LSTM", 4, 4)]
)
def test_recurrent_layers(kind, gates, projection, directions, packed, device):
    options = {"proj_size": projection} if projection else {}
    layer = getattr(nn, kind)(6, 8, 2, batch_first=True, bidirectional=directions == 2, **options)
    layer.to(device)
    x = torch.randn(3, 5, 6, device=device, requires_grad=True)
    width = projection or 8
    state = torch.zeros(2 * directions, 3, width, device=device, requires_grad=True)
    if kind == "LSTM":
        state = state, torch.zeros(2 * directions, 3, 8, device=device, requires_grad=True)
    if packed:
        x = pack_padded_sequence(x, [5, 4, 2], batch_first=True)
    weights = gates * 8 * (6 + directions * width + 2 * width) + 2 * 8 * projection
    forward = 2 * (11 if packed else 15) * directions * weights
    with torch.no_grad():
        assert flops(layer, x, state) == forward
    assert flops(train, layer, x, state) == 3 * forward


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True}])
@pytest.mark.parametrize(("inputs", "weights"), [(False, True), (True, True), (True, False)])
def test_a_fused_lstm_counts_only_the_gradients_that_are_needed(inputs, weights, options, device):
    layer = nn.LSTM(6, 8, **options).requires_grad_(weights)
    x = torch.randn(5, 3, 6, requires_grad=inputs)
    with torch.backends.mkldnn.flags(enabled=False):
        unfused = flops(train, layer, x)
    assert unfused > 0
    assert flops(train, layer.to(device), x.to(device)) == unfused


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (nn.Linear(6, 8), 6 * 8),
        (nn.LSTM(6, 8, 2, bidirectional=True), 2 * 32 * (6 + 8 + 16 + 8)),
        (nn.GRU(6, 8, 2), 24 * (6 + 8 + 8 + 8)),
        (nn.LSTMCell(6, 8), 32 * (6 + 8)),
        (nn.GRUCell(6, 8), 24 * (6 + 8)),
        (nn.RNNCell(6, 8), 8 * (6 + 8)),
    ],
)
def test_dynamically_quantized_layers(layer, weights, dtype):
    model = quantize_dynamic(nn.Sequential(layer), dtype=dtype)
    assert not list(model.parameters())
    x = torch.randn(5, 3, 6) if isinstance(layer, nn.RNNBase) else torch.randn(15, 6)
    assert flops(model, x) == 2 * 15 * weights


def test_statically_quantized_layers():
    x = torch.quantize_per_tensor(torch.randn(2, 4, 5, 5), 0.1, 0, torch.quint8)
    assert flops(quantized.Linear(5, 3), x) == 2 * 40 * 5 * 3
    assert flops(quantized.Conv1d(5, 6, 3), x[0]) == 2 * 4 * 3 * (5 * 6 * 3)
    assert flops(quantized.Conv2d(4, 6, 3, groups=2), x) == 2 * 2 * 9 * (2 * 6 * 9)
    assert flops(quantized.ConvTranspose2d(4, 6, 3), x) == 2 * 2 * 25 * (4 * 6 * 9)


def test_integer_weights():
    weight = torch.ones(8, 32, dtype=torch.int8)
    assert flops(torch._int_mm, weight, weight.T) == 2 * 8 * 32 * 8
    assert flops(torch._weight_int8pack_mm, torch.ones(4, 32), weight, torch.ones(8)) == 2 * 4 * 256


def test_a_bilinear_layer_is_named_as_uncounted():
    counted = flops(nn.Bilinear(5, 6, 7), torch.randn(3, 5), torch.randn(3, 6))
    assert counted == "incomplete: no formula for _trilinear"


def test_vectors_distances_and_complex_numbers():
    matrix, vector = torch.randn(30, 6), torch.randn(6)
    assert flops(torch.mv, matrix, vector) == 2 * 30 * 6
    assert flops(torch.addmv, torch.ones(30), matrix, vector) == 2 * 30 * 6
    assert flops(torch.dot, vector, vector) == flops(torch.vdot, vector, vector) == 2 * 6
    assert flops(torch.cdist, matrix, matrix) == 2 * 30 * 30 * 6
    assert flops(torch.mm, matrix.cfloat(), matrix.T.cfloat()) == 8 * 30 * 30 * 6


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_product_counts_the_stored_values(layout):
    sparse, dense = torch.eye(10).to_sparse(layout=layout), torch.randn(10, 4)
    for product in (torch.mm, torch.matmul, torch.sparse.mm):
        assert flops(product, sparse, dense) == 2 * 10 * 4
    assert flops(torch.mm, dense.T, sparse) == 2 * 10 * 4
    assert flops(torch.mv, sparse, dense[:, 0]) == 2 * 10
    assert flops(train, torch.sparse.mm, sparse, dense.requires_grad_()) == 2 * 2 * 10 * 4
    assert "incomplete" in flops(torch.mm, sparse, sparse)


def test_a_sampled_product():
    pattern, dense = torch.eye(10).to_sparse_csr(), torch.randn(10, 4)
    assert flops(torch.sparse.sampled_addmm, pattern, dense, dense.T) == 2 * 10 * 4


@torch.no_grad()
def test_torchs_fused_transformer_layers():
    x = torch.randn(2, 5, 8)
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert flops(attention, x, x, x) == 2 * 10 * 4 * 64 + 4 * 2 * 25 * 8
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])  # which this layer skips
    counted = flops(encoder.eval(), x, src_key_padding_mask=padding)
    assert counted == 2 * 8 * 512 + 4 * (25 + 9) * 8


def test_only_an_operator_with_products_inside_empties_the_count():
    x = torch.eye(4)
    assert flops(lambda: (x @ x).rsqrt() * torch.hamming_window(4)) == 2 * 4**3
    assert flops(lambda: torch.linalg.inv(x @ x)) == "incomplete: no formula for linalg_inv_ex"


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_products_of_nested_tensors_are_named_as_uncounted(layout):
    x = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(5, 8)], layout=layout)
    assert flops(nn.Linear(8, 8), x) == "incomplete: no formula for linear"


def test_an_operator_that_takes_functions_is_named_as_uncounted():
    x = torch.ones(1, 1, 4, 16)
    assert flops(flex_attention, x, x, x) == "incomplete: no formula for flex_attention"
