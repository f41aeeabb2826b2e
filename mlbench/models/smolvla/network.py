"""SmolVLA's arithmetic. What is unusual about it:

- The backbone runs once over the prefix, and only its keys and values are used.
- Images and language see one another in both directions, but not the state.
- The expert's self layers see the prefix and earlier actions; its cross layers only the prefix.
- Each part of a layer computes in its weights' dtype.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig, SmolVLMConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from mlbench.core.errors import UserError
from mlbench.models.smolvla.config import Config

ROPE_BASE = 10_000  # LeRobot ignores the backbone's rope_theta

Pair = tuple[Tensor, Tensor]  # keys and values, or RoPE's cosines and sines
MLP_MULTIPLE = 256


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


class Inputs(NamedTuple):
    """An observation, resized, tokenised and normalised."""

    images: list[Tensor]  # (batch, 3, height, width) in [-1, 1]; the empty cameras come last
    image_marks: Tensor  # the three special tokens around each camera, or none
    tokens: Tensor
    token_mask: Tensor
    state: Tensor

    def to(self, device: torch.device) -> "Inputs":
        images = [image.to(device) for image in self.images]
        return Inputs(images, *(part.to(device) for part in self[1:]))


class Context(NamedTuple):
    """All that the expert needs of the prefix. It is the same for every denoising step."""

    memories: list[Pair]
    self_rope: Pair
    self_mask: Tensor
    cross_rope: Pair
    cross_mask: Tensor


class Network(nn.Module):
    def __init__(self, config: Config, backbone: SmolVLMConfig) -> None:
        super().__init__()
        text: Any = backbone.text_config
        vision: Any = backbone.vision_config
        depth = text.num_hidden_layers
        if config.num_vlm_layers > 0:
            depth = min(depth, config.num_vlm_layers)
        if config.num_expert_layers > 0 and config.num_expert_layers != depth:
            raise UserError(
                f"config.json has num_expert_layers {config.num_expert_layers}, but the expert "
                f"needs one layer for each of the backbone's {depth}. Correct it."
            )
        width = text.hidden_size
        expert = int(width * config.expert_width_multiplier)
        inner = MLP_MULTIPLE * math.ceil(4 * (2 * expert // 3) / MLP_MULTIPLE)
        self.config, self.head_dim = config, text.head_dim

        self.vision = SmolVLMVisionTransformer(vision)
        self.connector = SmolVLMConnector(backbone)
        self.embed_tokens = nn.Embedding(text.vocab_size, width)
        self.state_proj = Linear(config.max_state_dim, width)
        self.text_layers = nn.ModuleList(
            Layer(text, width, text.intermediate_size) for _ in range(depth)
        )
        # Never run, but checkpoints hold them and LeRobot keeps them in memory.
        self.text_norm = RMSNorm(width)
        self.lm_head = Linear(width, text.vocab_size, bias=False)

        self.action_in_proj = Linear(config.max_action_dim, expert)
        self.action_time_mlp_in = Linear(2 * expert, expert)
        self.action_time_mlp_out = Linear(expert, expert)
        self.expert_layers = nn.ModuleList(
            Layer(text, expert, inner, config.is_cross_layer(i)) for i in range(depth)
        )
        self.expert_norm = RMSNorm(expert, text.rms_norm_eps)
        self.action_out_proj = Linear(expert, config.max_action_dim)

    def see(self, images: list[Tensor]) -> list[Tensor]:
        """Each camera's tokens. One camera at a time, as their sizes may differ."""
        projection = self.connector.modality_projection.proj.weight
        seen = [self.vision(image.to(self.vision.dtype)).last_hidden_state for image in images]
        return [self.connector(patches.to(projection.dtype)) for patches in seen]

    def read(self, sights: list[Tensor], inputs: Inputs) -> Context:
        """Run the backbone over the prefix."""
        h, valid, is_state = self.embed_prefix(sights, inputs)
        rope = rope_at(valid.cumsum(1) - 1, self.head_dim)
        visible = valid[:, None, None, :]
        mask = visible & (is_state[:, None] | ~is_state[None, :])
        memories = []
        for layer, expert_layer in zip(self.text_layers, self._expert_layers(), strict=True):
            h, memory = layer(h, rope, mask)
            memories.append(expert_layer.self_attn.translate(memory))

        steps = torch.arange(self.config.chunk_size, device=valid.device)
        causal = (steps[:, None] >= steps[None, :]).expand(len(valid), 1, -1, -1)
        cross_mask = visible.expand(-1, -1, len(steps), -1)
        return Context(
            memories,
            self_rope=rope_at(valid.sum(1, keepdim=True) + steps, self.head_dim),
            self_mask=torch.cat([cross_mask, causal], -1),
            cross_rope=rope_at(steps[None], self.head_dim),
            cross_mask=cross_mask,
        )

    def embed_prefix(self, sights: list[Tensor], inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, which of them are valid, and which position is the state's."""
        batch, width = len(inputs.state), self.embed_tokens.embedding_dim
        marks = self.embed_tokens(inputs.image_marks).expand(batch, -1, -1)
        present = len(sights) - max(self.config.empty_cameras, 0)
        parts: list[tuple[Tensor, Tensor | bool]] = []
        for camera, sight in enumerate(sights):
            scaled = sight.float() * width**0.5
            parts += [(marks[:, :2], True), (scaled, camera < present), (marks[:, 2:], True)]
        parts.append((self.embed_tokens(inputs.tokens).float() * width**0.5, inputs.token_mask))
        parts.append((self.state_proj(inputs.state)[:, None], True))
        h = torch.cat([part.float() for part, _ in parts], 1)
        valid = torch.cat([h.new_ones(x.shape[:2], dtype=torch.bool) & ok for x, ok in parts], 1)
        length = h.shape[1]
        padding = max(self.config.prefix_length - length, 0)
        is_state = torch.arange(length + padding, device=h.device) == length - 1
        return F.pad(h, (0, 0, 0, padding)), F.pad(valid, (0, padding)), is_state

    def velocity(self, x: Tensor, time: Tensor, context: Context) -> Tensor:
        """`time` is one row of `time_embeddings`."""
        actions = self.action_in_proj(x).float()
        h = self.action_time_mlp_in(torch.cat([actions, time.expand_as(actions)], -1))
        h = self.action_time_mlp_out(F.silu(h))
        for layer, memory in zip(self._expert_layers(), context.memories, strict=True):
            if layer.self_attn.cross:
                h, _ = layer(h, context.cross_rope, context.cross_mask, memory)
            else:
                h, _ = layer(h, context.self_rope, context.self_mask, memory)
        return self.action_out_proj(self.expert_norm(h)).float()

    def time_embeddings(self, num_steps: int) -> Tensor:
        """A row for each step from t = 1 down. In float64 on the CPU: angles reach 1571."""
        config = self.config
        times = torch.tensor([1 - k / num_steps for k in range(num_steps)], dtype=torch.float32)
        shares = torch.linspace(0, 1, self.action_in_proj.out_features // 2, dtype=torch.float64)
        periods = config.min_period * (config.max_period / config.min_period) ** shares
        angles = 2 * math.pi * times.double()[:, None] / periods
        return torch.cat([angles.sin(), angles.cos()], 1).float()

    def _expert_layers(self) -> list[Layer]:
        return [layer for layer in self.expert_layers if isinstance(layer, Layer)]


def denoise(
    velocity: Callable[[Tensor, Tensor, Context], Tensor],
    context: Context,
    noise: Tensor,
    times: Tensor,
) -> Tensor:
    """Euler steps from noise to normalised actions, summed in fp32."""
    x = noise
    for time in times:
        x = x - velocity(x, time, context) / len(times)
    return x
