"""The Qwen3.5 backbone: its weights, random or from a checkpoint, and its vision tower."""

import math
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Qwen3_5Config, Qwen3_5Model
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb_vision

from mlbench.core.errors import UserError
from mlbench.models.hf_source import load_pretrained, locate

DISTINCT_TOKENS = 4096


def random_backbone(config: Qwen3_5Config) -> Qwen3_5Model:
    """fp32, with transformers' own initial values, each drawn once."""
    with torch.device("meta"):  # or torch would draw every weight before transformers does
        backbone: Any = Qwen3_5Model(config).float()
    text = backbone.language_model
    tokens, width = text.embed_tokens.weight.shape
    del text.embed_tokens
    backbone.to_empty(device=torch.get_default_device()).initialize_weights()
    # The embedding is 40% of the weights and a step reads a few rows, so its rows repeat.
    rows = torch.randn(min(tokens, DISTINCT_TOKENS), width) * text.config.initializer_range
    table = rows[torch.arange(tokens) % len(rows)]
    text.embed_tokens = nn.Embedding.from_pretrained(table)
    return backbone


def pretrained_backbone(name: str, config: Qwen3_5Config) -> Qwen3_5Model:
    """In its stored dtype. The layers past the cut and the language head are not read."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor past the cut
    try:
        backbone, unfilled = load_pretrained(Qwen3_5Model, name, locate(name), config=config)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if unfilled:
        raise UserError(
            f"The checkpoint {name} does not fill {len(unfilled)} tensors of its config, such as "
            f"{min(unfilled)}. Name a whole Qwen3.5 checkpoint, or use model.pretrained=false."
        )
    return backbone


def optional_kernels() -> dict[str, bool]:
    """Which fast linear-attention kernels transformers managed to import. It uses them on CUDA."""
    return {
        "flash_linear_attention": "fla.ops.gated_delta_rule" in sys.modules,
        "causal_conv1d": "causal_conv1d" in sys.modules,
    }


class Tower(nn.Module):
    """Qwen3.5's vision tower over a batch of equal, square images.

    transformers packs images of any size into one sequence, and then attends to each in a Python
    loop. This runs the same modules with one attention call per layer, and gives the same tokens.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, stock: Any, image_size: int) -> None:
        super().__init__()
        self.stock = stock
        self.config = config = stock.config
        self.side = image_size // config.patch_size  # in patches
        self.merged_side = self.side // config.spatial_merge_size  # in output tokens

        # Half of a head's rotations follow the patch's row, and half its column.
        half = config.hidden_size // config.num_heads // 2
        frequencies = config.rope_parameters["rope_theta"] ** -(torch.arange(0, half, 2) / half)
        steps = torch.arange(self.side)
        places = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), dim=-1)
        angles = (self._by_block(places)[..., None] * frequencies).flatten(1).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, size, size) in [0, 1] to (B, tokens, the language model's width)."""
        x = self.stock.patch_embed(self.patches(images)).unflatten(0, (len(images), -1))
        x = x + self._learned_positions().to(x.dtype)
        for block in self.stock.blocks:
            x = x + self._attend(block.attn, block.norm1(x))
            x = x + block.mlp(block.norm2(x))
        return self.stock.merger(x.flatten(0, 1)).unflatten(0, (len(images), -1))

    def fsdp_layers(self) -> list[nn.Module]:
        """What FSDP can gather one at a time: `forward` calls these, and never a block itself."""
        parts = [(block.attn.qkv, block.attn.proj, block.mlp) for block in self.stock.blocks]
        return [layer for layers in parts for layer in layers] + [self.stock.merger]

    def patches(self, images: Tensor) -> Tensor:
        """What Qwen's image processor makes: a row for each patch, block by block, in [−1, 1]."""
        config = self.config
        axis = (self.merged_side, config.spatial_merge_size, config.patch_size)
        pixels = (2 * images - 1).view(len(images), config.in_channels, 1, *axis, *axis)
        # To image, block row and column, row and column in the block, channel, time, pixels.
        pixels = pixels.permute(0, 3, 6, 4, 7, 1, 2, 5, 8)
        frames = pixels.expand(*pixels.shape[:6], config.temporal_patch_size, -1, -1)
        return frames.reshape(len(images) * self.side**2, -1)

    def _attend(self, attention: Any, x: Tensor) -> Tensor:
        q, k, v = attention.qkv(x).unflatten(-1, (3, self.config.num_heads, -1)).unbind(2)
        q, k = apply_rotary_pos_emb_vision(q, k, self.cos, self.sin)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return attention.proj(mixed.transpose(1, 2).flatten(2))

    def _learned_positions(self) -> Tensor:
        """The learned grid, resampled to this one. Not cached, since the tower may be training."""
        table = self.stock.pos_embed.weight
        stored = math.isqrt(len(table))
        grid = table.view(1, stored, stored, -1).permute(0, 3, 1, 2)
        grid = nn.functional.interpolate(grid, self.side, mode="bilinear", align_corners=True)
        return self._by_block(grid[0].permute(1, 2, 0))

    def _by_block(self, grid: Tensor) -> Tensor:
        """(row, column, features) to (patch, features), with patches that merge side by side."""
        axis = (self.merged_side, self.config.spatial_merge_size)
        return grid.reshape(*axis, *axis, -1).transpose(1, 2).flatten(0, 3)
