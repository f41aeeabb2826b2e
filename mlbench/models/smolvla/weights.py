"""Fills a network that was built on the meta device, from a file or at random."""

from pathlib import Path

import torch
from torch import Tensor, nn

from mlbench.core.errors import UserError
from mlbench.models.smolvla.files import STATISTICS_PREFIXES, open_tensors, plain_key
from mlbench.models.smolvla.layers import Attention
from mlbench.models.smolvla.network import Network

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


def stored_name(name: str) -> str:
    part, _, rest = name.partition(".")
    return f"{_STORED_AS.get(part, f'model.{part}')}.{rest}"


def match_weights(network: Network, path: Path) -> dict[str, str]:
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
        if hasattr(network, part) and stored_name(f"{part}.weight") not in found:
            delattr(network, part)
    wanted = {stored_name(name): tuple(t.shape) for name, t in network.state_dict().items()}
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
    return {name: keys[stored_name(name)] for name in network.state_dict()}


def load_weights(network: Network, path: Path) -> None:
    """Each in the dtype that the file has."""
    keys = match_weights(network, path)
    with open_tensors(path) as file:
        # Copied: views of the mapped file may be misaligned, and change when it does.
        weights = {name: file.get_tensor(key).clone() for name, key in keys.items()}
    network.load_state_dict(weights, assign=True)


def randomize_weights(network: Network) -> None:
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
