"""The policy: an observation in, a chunk of actions out. Its weights are a file's, or random."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlbench.core.errors import UserError
from mlbench.models.smolvla.files import STATISTICS_PREFIXES, open_tensors, plain_key
from mlbench.models.smolvla.network import Attention, Network, denoise
from mlbench.models.smolvla.presets import FULL, TINY
from mlbench.models.smolvla.source import Source, open_source

_VLM, _EXPERT = "model.vlm_with_expert.vlm.", "model.vlm_with_expert.lm_expert."
# The network's parts as a checkpoint names them. The others are under "model.".
_STORED_AS = {
    "vision": f"{_VLM}model.vision_model",
    "connector": f"{_VLM}model.connector",
    "embed_tokens": f"{_VLM}model.text_model.embed_tokens",
    "text_layers": f"{_VLM}model.text_model.layers",
    "text_norm": f"{_VLM}model.text_model.norm",
    "lm_head": f"{_VLM}lm_head",
    "expert_layers": f"{_EXPERT}layers",
    "expert_norm": f"{_EXPERT}norm",
}
_NEVER_RUN = ("text_norm", "lm_head")
_POOL = 1_000_003  # random values to draw; a prime, so that no two rows of a matrix are equal


class SmolVLA(nn.Module):
    def __init__(self, source: Source) -> None:
        """The weights keep the dtypes that they are stored in."""
        super().__init__()
        self.source = source
        self.network = empty_network(source)
        if source.weights is None:
            _randomize_weights(self.network)
        else:
            _load_weights(self.network, source.weights)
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
        _match_weights(empty_network(source), source.weights)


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


def _stored_name(name: str) -> str:
    part, _, rest = name.partition(".")
    return f"{_STORED_AS.get(part, f'model.{part}')}.{rest}"


def _match_weights(network: Network, path: Path) -> dict[str, str]:
    """Each weight's key in the file, from its header. Drops the unused parts that it lacks."""
    with open_tensors(path) as file:
        keys = {plain_key(key): key for key in file.keys()}  # noqa: SIM118
        slices = {name: file.get_slice(key) for name, key in keys.items()}
        found = {
            name: (tuple(part.get_shape()), part.get_dtype())
            for name, part in slices.items()
            if not name.startswith(STATISTICS_PREFIXES)
        }
    for part in _NEVER_RUN:
        if hasattr(network, part) and _stored_name(f"{part}.weight") not in found:
            delattr(network, part)
    wanted = {_stored_name(name): tuple(t.shape) for name, t in network.state_dict().items()}
    problems = [f"it lacks {name}" for name in wanted if name not in found]
    for name, (shape, dtype) in found.items():
        if name not in wanted:
            problems.append(f"it has the unknown tensor {name}")
        elif shape != wanted[name]:
            problems.append(f"{name} has the shape {shape}, not {wanted[name]}")
        elif dtype not in ("F64", "F32", "F16", "BF16"):
            problems.append(f"{name} is quantised to {dtype}")
    if problems:
        more = f", and {len(problems) - 1} more tensors differ" if problems[1:] else ""
        raise UserError(
            f"{path} does not fit the SmolVLA that its config and backbone describe: "
            f"{problems[0]}{more}. If it was trained on another backbone, set model.vlm. "
            "A fork that changes the network cannot be run."
        )
    return {name: keys[_stored_name(name)] for name in network.state_dict()}


def _load_weights(network: Network, path: Path) -> None:
    """Each in the dtype that the file has."""
    keys = _match_weights(network, path)
    with open_tensors(path) as file:
        # Copied: views of the mapped file may be misaligned, and change when it does.
        weights = {name: file.get_tensor(key).clone() for name, key in keys.items()}
    network.load_state_dict(weights, assign=True)


def _randomize_weights(network: Network) -> None:
    """In the mix of bf16 and fp32 that LeRobot saves, and scaled to keep activations near 1."""
    in_fp32: list[nn.Module] = [m for n, m in network.named_children() if n not in _STORED_AS]
    for module in network.modules():
        if isinstance(module, Attention) and module.cross:
            in_fp32 += [module.k_proj, module.v_proj]
    fp32 = {parameter for module in in_fp32 for parameter in module.parameters()}
    pool = torch.randn(_POOL)
    weights = {}
    for name, parameter in network.named_parameters():
        weight = torch.empty(
            parameter.shape, dtype=torch.float32 if parameter in fp32 else torch.bfloat16
        )
        if weight.dim() == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            _tile(weight, pool, scale=weight[0].numel() ** -0.5)
        weights[name] = weight
    network.load_state_dict(weights, assign=True)


def _tile(weight: Tensor, pool: Tensor, scale: float) -> None:
    """Repeating a pool is several times faster than drawing 450 million values."""
    shifted = pool.roll(int(torch.randint(len(pool), ())))[: weight.numel()]
    values = (shifted * scale).to(weight.dtype)
    for piece in weight.view(-1).split(len(pool)):
        piece.copy_(values[: len(piece)])
