"""The policy: an observation in, a chunk of actions out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlbench.core.errors import UserError
from mlbench.models.smolvla.network import Network, denoise
from mlbench.models.smolvla.presets import FULL, TINY
from mlbench.models.smolvla.source import Source, open_source
from mlbench.models.smolvla.weights import load_weights, match_weights, randomize_weights


class SmolVLA(nn.Module):
    def __init__(self, source: Source) -> None:
        """The weights keep the dtypes that they are stored in."""
        super().__init__()
        self.source = source
        self.network = empty_network(source)
        if source.weights is None:
            randomize_weights(self.network)
        else:
            load_weights(self.network, source.weights)
        self.requires_grad_(False).eval()

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        vlm: str | Path | None = None,
        ignore_steps: Sequence[str] = (),
        state_dim: int | None = None,
    ) -> "SmolVLA":
        """A LeRobot checkpoint's folder, in fp32 on the CPU. The keywords are `model.*`'s."""
        return cls(open_source(FULL, str(path), vlm, ignore_steps, state_dim)).float()

    @torch.no_grad()
    def predict(
        self,
        observation: Mapping[str, Any],
        noise: Tensor | None = None,
        num_steps: int | None = None,
    ) -> Tensor:
        """Un-normalised fp32 actions (batch, chunk_size, action width), on the policy's device.

        `noise` is (batch, chunk_size, max_action_dim), and is drawn afresh if not given.
        """
        source, network = self.source, self.network
        device = network.state_proj.weight.device
        steps = step_count(source, num_steps, "num_steps")
        renamed = {source.rename_map.get(key, key): value for key, value in observation.items()}
        inputs = source.preparation.inputs(renamed).to(device)
        shape = (len(inputs.state), source.config.chunk_size, source.config.max_action_dim)
        noise = torch.randn(shape) if noise is None else torch.as_tensor(noise)
        if noise.shape != shape:
            raise UserError(f"noise has the shape {tuple(noise.shape)}. Give {shape}.")
        context = network.read(network.see(inputs.images), inputs)
        times = network.time_embeddings(steps).to(device)
        denoised = denoise(network.velocity, context, noise.to(device, torch.float32), times)
        return source.preparation.actions(denoised)


def empty_network(source: Source) -> Network:
    """Shapes without memory."""
    with torch.device("meta"):
        return Network(source.config, source.backbone)


def check_weights(source: Source) -> None:
    if source.weights is not None:
        match_weights(empty_network(source), source.weights)


def step_count(source: Source, num_steps: int | None, key: str) -> int:
    if num_steps is None:
        return source.config.num_steps
    if type(num_steps) is not int or num_steps < 1:
        raise UserError(f"{key} is {num_steps!r}. Give a whole number from 1.")
    return num_steps


def build(
    checkpoint: str | None = None,
    vlm: str | None = None,
    ignore_steps: Sequence[str] = (),
    state_dim: int | None = None,
) -> SmolVLA:
    """`model=smolvla`."""
    return SmolVLA(open_source(FULL, checkpoint, vlm, ignore_steps, state_dim))


def build_tiny(
    checkpoint: str | None = None,
    vlm: str | None = None,
    ignore_steps: Sequence[str] = (),
    state_dim: int | None = None,
) -> SmolVLA:
    """`model=smolvla_tiny`."""
    return SmolVLA(open_source(TINY, checkpoint, vlm, ignore_steps, state_dim))
