"""The architectures that run with random weights and no files."""

from typing import Any, NamedTuple

from mlbench.models.smolvla.config import ACTION, STATE, Config, Feature


class Preset(NamedTuple):
    config: Config
    backbone: dict[str, Any]


def _config(image_size: int, layers: int) -> Config:
    """The features of lerobot/smolvla_base: three cameras and a six-joint arm."""
    camera: Feature = {"type": "VISUAL", "shape": [3, image_size, image_size]}
    cameras = {f"observation.images.camera{number}": camera for number in (1, 2, 3)}
    return Config(
        input_features={STATE: {"type": "STATE", "shape": [6]}, **cameras},
        output_features={ACTION: {"type": "ACTION", "shape": [6]}},
        resize_imgs_with_padding=(image_size, image_size),
        pad_language_to="max_length",
        num_vlm_layers=layers,
    )


# The backbone is HuggingFaceTB/SmolVLM2-500M-Video-Instruct's.
FULL = Preset(
    _config(image_size=512, layers=16),
    {
        "scale_factor": 4,
        "text_config": {
            "vocab_size": 49280,
            "hidden_size": 960,
            "intermediate_size": 2560,
            "num_hidden_layers": 32,
            "num_attention_heads": 15,
            "num_key_value_heads": 5,
            "rms_norm_eps": 1e-5,
        },
        "vision_config": {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
    },
)

TINY = Preset(
    _config(image_size=64, layers=2),
    {
        "scale_factor": 2,
        "text_config": {
            "vocab_size": 256,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1e-5,
        },
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 64,
            "patch_size": 8,
        },
    },
)
