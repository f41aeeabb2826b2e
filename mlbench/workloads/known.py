"""Steps whose cost is known in advance, for `check` and for the calibration benchmark."""

import torch
from torch import nn

from mlbench.core.phases import phase
from mlbench.worker.precision import Precision


class Repeated:
    """A transformer layer's forward and backward pass, `passes` times: 21 cost 5% more than 20."""

    def __init__(
        self, device: torch.device, passes: int, width: int = 64, sequences: int = 1
    ) -> None:
        self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layer.to(device)
        self.tokens = torch.randn(sequences, 64, width, device=device)
        self.passes = passes

    def step(self) -> None:
        for _ in range(self.passes):
            self.layer.zero_grad()
            self.layer(self.tokens).square().mean().backward()


class MatrixProduct:
    def __init__(self, device: torch.device, precision: Precision, size: int) -> None:
        self.layer = precision.cast(nn.Linear(size, size, bias=False)).to(device)
        self.layer.requires_grad_(False)
        self.rows = torch.randn_like(self.layer.weight)

    def step(self) -> None:
        self.layer(self.rows)


class OblongProduct:
    def __init__(self, device: torch.device, rows: int, inner: int, columns: int) -> None:
        self.left = torch.randn(rows, inner, device=device)
        self.right = torch.randn(inner, columns, device=device)

    def step(self) -> None:
        torch.mm(self.left, self.right)


class QueuedProducts:
    """Eight equal products, two of them in the first phase.

    More `rows` are more work in as many launches, so a clock that does not wait for the device's
    queue sees no difference.
    """

    def __init__(self, device: torch.device, size: int, rows: int) -> None:
        self.left = torch.randn(rows, size, device=device)
        self.right = torch.randn(size, size, device=device)
        self.product = torch.empty_like(self.left)

    def step(self) -> None:
        for name, products in (("quarter", 2), ("rest", 6)):
            with phase(name):
                for _ in range(products):
                    torch.mm(self.left, self.right, out=self.product)


class TwoTensors:
    """One tensor is held throughout, and the other lives only inside the step."""

    def __init__(self, device: torch.device, held_mib: int, brief_mib: int) -> None:
        self.held = torch.ones(held_mib, 2**20, dtype=torch.uint8, device=device)
        self.brief_mib = brief_mib

    def step(self) -> None:
        self.held.new_ones(self.brief_mib, 2**20)


class Allocation:
    """Asks for `size` bytes and never writes to them, so that no size can make the host swap."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self.size = device, size

    def step(self) -> None:
        torch.empty(self.size, dtype=torch.uint8, device=self.device)


class TypedProduct:
    """A product with the identity, whose facts say in which type it ran."""

    _SIZE = 256
    _NEEDS_FP32 = 1 + 2**-20  # TF32 and the 16-bit types round this to 1

    def __init__(self, device: torch.device, precision: Precision) -> None:
        layer = nn.Linear(self._SIZE, self._SIZE, bias=False).requires_grad_(False)
        nn.init.eye_(layer.weight)
        self.layer = precision.cast(layer).to(device)
        self.rows = torch.full_like(self.layer.weight, self._NEEDS_FP32)
        self.precision = precision

    def step(self) -> None:
        with self.precision.autocast():
            self.product = self.layer(self.rows)

    def facts(self) -> dict[str, str | bool]:
        return {
            "weights_dtype": str(self.layer.weight.dtype).removeprefix("torch."),
            "product_dtype": str(self.product.dtype).removeprefix("torch."),
            "keeps_fp32_bits": self.product.min().item() == self._NEEDS_FP32,
        }
