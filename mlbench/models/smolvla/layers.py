"""The Llama layer of the backbone and of the expert. Each part computes in its weights' dtype."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig

ROPE_BASE = 10_000  # LeRobot ignores the backbone's rope_theta

Pair = tuple[Tensor, Tensor]  # keys and values, or RoPE's cosines and sines


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # In fp32, because the squares overflow fp16.
        unit = F.rms_norm(x.float(), self.normalized_shape, eps=self.eps)
        return self.weight * unit.to(self.weight.dtype)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias=False)
        self.up_proj = Linear(width, inner, bias=False)
        self.down_proj = Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Attention(nn.Module):
    """A cross layer's key and value projections read the backbone's keys and values."""

    def __init__(self, text: LlamaConfig, width: int, cross: bool) -> None:
        super().__init__()
        assert text.head_dim and text.num_key_value_heads  # LlamaConfig fills them in
        self.cross, self.head_dim = cross, text.head_dim
        queries = text.num_attention_heads * text.head_dim
        keys = text.num_key_value_heads * text.head_dim
        self.q_proj = Linear(width, queries, bias=False)
        self.k_proj = Linear(keys if cross else width, keys, bias=False)
        self.v_proj = Linear(keys if cross else width, keys, bias=False)
        self.o_proj = Linear(queries, width, bias=False)

    def forward(self, x: Tensor, rope: Pair, mask: Tensor, memory: Pair) -> Tensor:
        query = _rotate(self._split(self.q_proj(x)), rope)
        # Not enable_gqa, which CUDA's memory-efficient kernel does not take.
        group = query.shape[1] // memory[0].shape[1]
        keys, values = (part.to(query.dtype).repeat_interleave(group, 1) for part in memory)
        return self.o_proj(_merge(F.scaled_dot_product_attention(query, keys, values, mask)))

    def remember(self, x: Tensor, rope: Pair) -> Pair:
        return _rotate(self._split(self.k_proj(x)), rope), self._split(self.v_proj(x))

    def translate(self, memory: Pair) -> Pair:
        """The backbone's keys and values as this expert layer reads them."""
        if not self.cross:
            return memory
        keys, values = map(_merge, memory)
        return self._split(self.k_proj(keys)), self._split(self.v_proj(values))

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, text: LlamaConfig, width: int, inner: int, cross: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(width, text.rms_norm_eps)
        self.self_attn = Attention(text, width, cross)
        self.post_attention_layernorm = RMSNorm(width, text.rms_norm_eps)
        self.mlp = MLP(width, inner)

    def forward(
        self, h: Tensor, rope: Pair, mask: Tensor, prefix: Pair | None = None
    ) -> tuple[Tensor, Pair]:
        """The layer's output, and the keys and values that it attended to."""
        x = self.input_layernorm(h)
        if prefix is None:
            memory = self.self_attn.remember(x, rope)
        elif self.self_attn.cross:
            memory = prefix
        else:
            keys, values = self.self_attn.remember(x, rope)
            memory = torch.cat([prefix[0], keys], 2), torch.cat([prefix[1], values], 2)
        h = h.to(x.dtype) + self.self_attn(x, rope, mask, memory)
        return h + self.mlp(self.post_attention_layernorm(h)), memory


def rope_at(positions: Tensor, head_dim: int) -> Pair:
    """Cosines and sines in fp32 for positions (batch, tokens), to broadcast over the heads."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device).float() / head_dim
    angles = positions[:, None, :, None].float() / ROPE_BASE**exponents
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, rope: Pair) -> Tensor:
    (a, b), (cos, sin) = x.float().chunk(2, -1), rope
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _merge(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
