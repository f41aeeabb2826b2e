"""The flow-matching action expert: a transformer that alternates cross- and self-attention."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mlbench.models.tinyvla.config import Config

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


class Block(nn.Module):
    def __init__(self, width: int, heads: int, cross: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.conditioning_norm = nn.LayerNorm(width) if cross else None
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = _mlp(width, 4 * width)

    def forward(self, x: Tensor, conditioning: Tensor) -> Tensor:
        query = self.attention_norm(x)
        memory = query if self.conditioning_norm is None else self.conditioning_norm(conditioning)
        x = x + self.attention(query, memory, memory, need_weights=False)[0]
        return x + self.mlp(self.mlp_norm(x))


class Expert(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.action_in = nn.Linear(config.action_width, width)
        self.positions = nn.Parameter(torch.empty(config.chunk, width))
        self.time_mlp = _mlp(width, width)
        self.blocks = nn.ModuleList(
            Block(width, config.expert_heads, cross=index % 2 == 0)
            for index in range(config.expert_blocks)
        )
        self.norm = nn.LayerNorm(width)
        self.action_out = nn.Linear(width, config.action_width)
        nn.init.trunc_normal_(self.positions, std=0.02)
        nn.init.zeros_(self.action_out.weight)
        nn.init.zeros_(self.action_out.bias)
        spacing = torch.linspace(0, 1, width // 2)
        periods = SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** spacing
        self.register_buffer("frequencies", 2 * math.pi / periods, persistent=False)

    def forward(self, noisy: Tensor, t: Tensor, conditioning: Tensor) -> Tensor:
        """The velocity (B, chunk, action width) of noisy actions of that shape, at times (B,)."""
        angles = t[:, None] * self.frequencies  # in fp32: they reach 1,571 radians
        time = self.time_mlp(torch.cat([angles.sin(), angles.cos()], dim=-1))
        x = self.action_in(noisy) + self.positions + time[:, None]
        for block in self.blocks:
            x = block(x, conditioning)
        return self.action_out(self.norm(x))


def flow_loss(
    expert: Callable[..., Tensor], conditioning: Tensor, actions: Tensor, noise: Tensor, t: Tensor
) -> Tensor:
    """The squared error in the velocity of the straight path from actions (t=0) to noise (t=1)."""
    noisy = torch.lerp(actions, noise, t[:, None, None])
    return nn.functional.mse_loss(expert(noisy, t, conditioning).float(), noise - actions)


def _mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
