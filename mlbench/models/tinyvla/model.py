"""TinyVLA: `see` runs the tower, `condition` the language model, and `expert` the actions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlbench.models.tinyvla.backbone import Tower, pretrained_backbone, random_backbone
from mlbench.models.tinyvla.config import Config, marker_ids
from mlbench.models.tinyvla.expert import Expert

CAMERA_SLOTS = 3
EMBODIMENTS = 16


class Sight(NamedTuple):
    """The tower's tokens."""

    cameras: list[Tensor]  # for the expert
    prompt: Tensor  # camera 0's, for the language model


class TinyVLA(nn.Module):
    markers: Tensor
    image_positions: Tensor

    def __init__(self, config: Config, backbone: Any) -> None:
        super().__init__()
        self.config = config
        self.tower = Tower(backbone.visual, config.image_size)
        self.language_model = backbone.language_model
        backbone_width = backbone.config.text_config.hidden_size
        self.readout_proj = nn.Linear(backbone_width, config.width)
        self.camera_proj = nn.Linear(backbone_width, config.width)
        self.camera_embedding = nn.Embedding(CAMERA_SLOTS, config.width)
        self.state_proj = nn.Linear(config.state_width, config.width)
        self.embodiment_embedding = nn.Embedding(EMBODIMENTS, config.width)
        self.expert = Expert(config)
        self.freeze(language_model=False, vision=True)

        start, end, pad = marker_ids(backbone.config)
        markers = torch.tensor([start, end, *[pad] * config.readouts])
        self.register_buffer("markers", markers, persistent=False)
        # Time, row and column: 0 for the opening marker, and from 1 for the image's tokens.
        side = self.tower.merged_side
        grid = [(1, 1 + row, 1 + column) for row in range(side) for column in range(side)]
        self.register_buffer("image_positions", torch.tensor([(0, 0, 0), *grid]).T, False)

    def freeze(self, language_model: bool, vision: bool) -> None:
        """Choose what does not train. The token embedding never does."""
        self.tower.requires_grad_(not vision)
        self.language_model.requires_grad_(not language_model)
        self.language_model.embed_tokens.requires_grad_(False)

    def see(self, images: Tensor, dedup: bool) -> Sight:
        """A tower pass per camera of (B, cameras, 3, size, size), and one more without dedup."""
        cameras = [self.tower(camera) for camera in images.unbind(1)]
        return Sight(cameras, cameras[0] if dedup else self.tower(images[:, 0]))

    def condition(
        self, sight: Sight, instruction: Tensor, state: Tensor, embodiment: Tensor
    ) -> Tensor:
        """The expert's conditioning (B, tokens, width): readouts, cameras, state, embodiment."""
        dtype = self.readout_proj.weight.dtype  # a pretrained backbone may be stored in another
        readouts = self.readout_proj(self.read(sight.prompt, instruction).to(dtype))
        cameras = [
            self.camera_proj(tokens.to(dtype)) + self.camera_embedding.weight[index]
            for index, tokens in enumerate(sight.cameras)
        ]
        robot = [self.state_proj(state)[:, None], self.embodiment_embedding(embodiment)[:, None]]
        return torch.cat([readouts, *cameras, *robot], dim=1)

    def read(self, image_tokens: Tensor, instruction: Tensor) -> Tensor:
        """The language model's last states at the readout slots, after an image and instruction."""
        embed = self.language_model.embed_tokens
        markers = embed(self.markers).expand(len(instruction), -1, -1)
        start, end, slots = markers.tensor_split([1, 2], dim=1)
        tokens = torch.cat([start, image_tokens, end, embed(instruction), slots], dim=1)
        # Text counts on from the image's largest position, on all three axes.
        text = torch.arange(tokens.shape[1] - self.image_positions.shape[1], device=tokens.device)
        text = (text + self.tower.merged_side + 1).expand(3, -1)
        positions = torch.cat([self.image_positions, text], dim=1)
        # No mask: nothing is padded, and finding that out would wait for the device.
        states = self.language_model(
            inputs_embeds=tokens,
            position_ids=positions[:, None].expand(-1, len(tokens), -1),
            use_cache=False,
        ).last_hidden_state
        return states[:, -self.config.readouts :]


def build(**values: Any) -> TinyVLA:
    """The model that a model YAML describes. Only the backbone is ever pretrained."""
    config = Config.from_values(values)
    if config.pretrained:
        return TinyVLA(config, pretrained_backbone(str(config.name), config.backbone()))
    return TinyVLA(config, random_backbone(config.backbone()))
