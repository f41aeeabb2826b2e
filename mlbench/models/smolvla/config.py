"""The settings in a checkpoint's config.json, with LeRobot's defaults for those that it lacks."""

import sys
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from mlbench.core.errors import UserError
from mlbench.data.files import read_json

STATE = "observation.state"
ACTION = "action"

_EMPTY_CAMERA = "observation.images.empty_camera_"  # LeRobot declares one per `empty_cameras`
_UNSUPPORTED = ("adapt_to_pi_aloha", "use_delta_joint_actions_aloha")

Size = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class Feature(TypedDict):
    type: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1)]


class Config(msgspec.Struct, frozen=True):
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, str] = msgspec.field(
        default_factory=lambda: {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    )
    chunk_size: Size = 50
    n_action_steps: Size = 50
    num_steps: Size = 10
    max_state_dim: Size = 32
    max_action_dim: Size = 32
    resize_imgs_with_padding: tuple[Size, Size] | None = (512, 512)  # width and height
    tokenizer_max_length: Size = 48
    pad_language_to: str = "longest"
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    num_vlm_layers: int = 16
    num_expert_layers: int = -1
    expert_width_multiplier: _Positive = 0.75
    attention_mode: str = "cross_attn"
    self_attn_every_n_layers: int = 2
    min_period: _Positive = 0.004
    max_period: _Positive = 4.0
    empty_cameras: int = 0
    add_image_special_tokens: bool = False
    prefix_length: int = -1
    # These are only reported, so any value will do.
    rtc_config: Any = None
    compile_model: Any = False
    compile_mode: Any = "max-autotune"
    use_amp: Any = False

    @classmethod
    def read(cls, path: Path) -> "Config":
        values = read_json(path)
        for name in _UNSUPPORTED:
            if values.get(name):
                raise UserError(
                    f"{path} sets {name}, and ALOHA's joint conversions are not supported. Set it "
                    "to false in a copy to time the policy, whose errors are then not the robot's."
                )
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise UserError(f"{path}: {error}. Correct it, or copy the file again.") from None

    @property
    def cameras(self) -> list[str]:
        """In the order in which the policy sees them."""
        return [
            name
            for name, feature in self.input_features.items()
            if feature["type"] == "VISUAL" and not name.startswith(_EMPTY_CAMERA)
        ]

    @property
    def action_width(self) -> int:
        return self.output_features[ACTION]["shape"][0]

    def is_cross_layer(self, index: int) -> bool:
        every = self.self_attn_every_n_layers
        return "cross" in self.attention_mode and not (every > 0 and index % every == 0)

    def __post_init__(self) -> None:
        if not self.cameras:
            raise ValueError("input_features has no camera (a feature of type VISUAL)")
        if ACTION not in self.output_features:
            raise ValueError(f"output_features has no {ACTION}")
        if self.action_width > self.max_action_dim:
            raise ValueError(f"the action is {self.action_width} wide, more than max_action_dim")
        if self.n_action_steps > self.chunk_size:
            raise ValueError(f"n_action_steps is {self.n_action_steps}, more than chunk_size")
