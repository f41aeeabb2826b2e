"""TinyVLA's settings, and the backbone config that they lead to. Nothing here builds a weight."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import Qwen3_5Config

from mlbench.core.errors import UserError
from mlbench.models.hf_source import one_line, read_config

# Backbones that need no download. transformers' own defaults are those of a much larger Qwen3.5.
BUILT_IN: dict[str, dict[str, Any]] = {
    "builtin-0.8b": {
        "model_type": "qwen3_5",
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
        "image_token_id": 248056,
        "text_config": {
            "vocab_size": 248320,
            "eos_token_id": 248044,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "max_position_embeddings": 262144,
            "rope_parameters": {
                "rope_theta": 10_000_000,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        },
        "vision_config": {
            "depth": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": 1024,
        },
    },
    "builtin-tiny": {
        "model_type": "qwen3_5",
        "vision_start_token_id": 253,
        "vision_end_token_id": 254,
        "image_token_id": 255,
        "text_config": {
            "vocab_size": 256,
            "eos_token_id": 252,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "rope_parameters": {"rope_theta": 10_000, "mrope_section": [2, 1, 1]},
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The keys of conf/model/tinyvla.yaml, which says what each one means."""

    name: str
    pretrained: bool
    text_layers: int
    image_size: int
    readouts: int
    width: int
    expert_blocks: int
    expert_heads: int
    chunk: int
    action_width: int
    state_width: int

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Config":
        """From a model YAML. Hydra's own keys, such as `_target_`, are passed over."""
        values = {key: value for key, value in values.items() if not key.startswith("_")}
        known = [field.name for field in dataclasses.fields(cls)]
        for key in sorted(values.keys() ^ set(known)):
            problem = f"has no setting model.{key}" if key in values else f"needs model.{key}"
            raise UserError(f"TinyVLA {problem}. Its settings are: {', '.join(known)}.")
        return cls(**values)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and (type(value) is not int or value < 1):
                raise UserError(f"model.{field.name} is {value!r}. Give a whole number from 1.")
        if not isinstance(self.pretrained, bool):
            raise UserError(f"model.pretrained is {self.pretrained!r}. Give true or false.")
        if not self.name:
            raise UserError(
                "model.name is empty. Give a hub name, a directory, a config file, "
                f"or one of: {', '.join(BUILT_IN)}."
            )
        if self.pretrained and str(self.name) in BUILT_IN:
            raise UserError(
                f"{self.name} has sizes and no weights. With model.pretrained=true, give a hub "
                "name or a directory, as in model.name=Qwen/Qwen3.5-0.8B."
            )
        if self.width % 2 or self.width % self.expert_heads:
            raise UserError(
                f"model.width={self.width} must be even and divide into "
                f"model.expert_heads={self.expert_heads}. Change one of them."
            )

    def backbone(self) -> Qwen3_5Config:
        """The named Qwen3.5's config, cut to its first `text_layers` layers."""
        name = str(self.name)
        config = _qwen_config(name)
        text: Any = config.text_config
        vision: Any = config.vision_config
        if self.text_layers > text.num_hidden_layers:
            raise UserError(
                f"{name} has {text.num_hidden_layers} text layers, so it cannot be cut to "
                f"{self.text_layers}. Use model.text_layers={text.num_hidden_layers} or fewer."
            )
        if self.image_size % (block := vision.patch_size * vision.spatial_merge_size):
            raise UserError(
                f"model.image_size={self.image_size} does not divide into the tower's blocks of "
                f"{block} pixels. Use a multiple of {block}."
            )
        text.num_hidden_layers = self.text_layers
        text.layer_types = text.layer_types[: self.text_layers]
        return config


def marker_ids(config: Qwen3_5Config) -> tuple[int, int, int]:
    """The tokens that open the image, close it, and fill the readout slots."""
    text: Any = config.text_config
    # The tokenizer would name the pad token, but any fixed one costs the same.
    pad = next(id_ for id_ in (text.pad_token_id, text.eos_token_id, 0) if isinstance(id_, int))
    return config.vision_start_token_id, config.vision_end_token_id, pad


def _qwen_config(name: str) -> Qwen3_5Config:
    values = copy.deepcopy(BUILT_IN[name]) if name in BUILT_IN else read_config(name)
    if values["model_type"] != "qwen3_5":
        raise UserError(
            f"{name} has model_type {values['model_type']!r}. TinyVLA needs a Qwen3.5 with its "
            "vision tower (qwen3_5), as in model.name=Qwen/Qwen3.5-0.8B."
        )
    for part in ("text_config", "vision_config"):
        if not values.get(part):  # transformers would fill in the sizes of a far larger model
            raise UserError(f"{name} has no {part}. Point model.name at a whole Qwen3.5 config.")
    try:
        config = Qwen3_5Config(**values)
    except Exception as error:  # validation errors come from several libraries
        raise UserError(f"The config of {name} is not valid. Fix it: {one_line(error)}") from error
    text: Any = config.text_config
    vision: Any = config.vision_config
    if vision.out_hidden_size != text.hidden_size:
        raise UserError(
            f"The tower of {name} gives tokens {vision.out_hidden_size} wide to a language model "
            f"{text.hidden_size} wide. Make out_hidden_size equal to the text's hidden_size."
        )
    if (largest := max(marker_ids(config))) >= text.vocab_size:
        raise UserError(
            f"{name} uses token {largest}, outside its vocabulary of {text.vocab_size}. Lower "
            "vision_start_token_id, vision_end_token_id and the pad or end token in its config."
        )
    return config
