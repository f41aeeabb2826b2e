"""Steps whose cost is known in advance, for `check` and for the calibration benchmark."""

import torch
from torch import nn

from mlbench.precision import Precision


class Repeated:
    """A small transformer's forward and backward pass, `passes` times: 21 cost 5% more than 20."""

    def __init__(self, device: torch.device, passes: int) -> None:
        self.layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
        self.layer.to(device)
        self.tokens = torch.randn(1, 64, 64, device=device)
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
