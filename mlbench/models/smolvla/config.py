"""The settings in a checkpoint's config.json, with LeRobot's defaults for those that it lacks."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from mlbench.core.errors import UserError
from mlbench.models.smolvla.files import read_json

STATE = "observation.state"
ACTION = "action"

_EMPTY_CAMERA = "observation.images.empty_camera_"  # LeRobot declares one per `empty_cameras`
_UNSUPPORTED = ("adapt_to_pi_aloha", "use_delta_joint_actions_aloha")
_POSITIVE = (
    *("chunk_size", "n_action_steps", "num_steps", "max_state_dim", "max_action_dim"),
    *("tokenizer_max_length", "expert_width_multiplier", "min_period", "max_period"),
)
_KINDS: dict[Any, tuple[tuple[type, ...], str]] = {
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
    str: ((str,), "text"),
    dict[str, Any]: ((dict,), "a JSON object"),
}


@dataclass(frozen=True)
class Config:
    input_features: dict[str, Any] = field(default_factory=dict)
    output_features: dict[str, Any] = field(default_factory=dict)
    normalization_mapping: dict[str, Any] = field(
        default_factory=lambda: {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    )
    chunk_size: int = 50
    n_action_steps: int = 50
    num_steps: int = 10
    max_state_dim: int = 32
    max_action_dim: int = 32
    resize_imgs_with_padding: Any = (512, 512)  # width and height, or None
    tokenizer_max_length: int = 48
    pad_language_to: str = "longest"
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    num_vlm_layers: int = 16
    num_expert_layers: int = -1
    expert_width_multiplier: float = 0.75
    attention_mode: str = "cross_attn"
    self_attn_every_n_layers: int = 2
    min_period: float = 0.004
    max_period: float = 4.0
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
        config = cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})
        if problem := config._problem():
            raise UserError(f"{path}: {problem}. Correct it, or copy the file again.")
        return config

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

    def _problem(self) -> str | None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.type in _KINDS and type(value) not in _KINDS[setting.type][0]:
                return f"{setting.name} is {value!r}, but must be {_KINDS[setting.type][1]}"
            if setting.name in _POSITIVE and not 0 < value < math.inf:
                return f"{setting.name} is {value!r}, but must be above 0"
        for name, feature in (self.input_features | self.output_features).items():
            if not (isinstance(feature, dict) and "type" in feature):
                return f"the feature {name} has no type"
            if not _are_sizes(feature.get("shape")):
                return f"the feature {name} has the shape {feature.get('shape')!r}"
        size = self.resize_imgs_with_padding
        if size is not None and not (_are_sizes(size) and len(size) == 2):
            return f"resize_imgs_with_padding is {size!r}, but must be [width, height] or null"
        if not self.cameras:
            return "input_features has no camera (a feature of type VISUAL)"
        if ACTION not in self.output_features:
            return f"output_features has no {ACTION}"
        if self.action_width > self.max_action_dim:
            return f"the action is {self.action_width} wide, more than max_action_dim"
        if self.n_action_steps > self.chunk_size:
            return f"n_action_steps is {self.n_action_steps}, more than chunk_size"
        return None


def _are_sizes(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(type(size) is int and size > 0 for size in value)
    )
