import json

import pytest
import torch
from conftest import custom
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlbench.core.protocol import Flops
from mlbench.results.metrics import peak_flops
from mlbench.worker.flops import count_flops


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
