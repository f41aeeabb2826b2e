"""The reference checkpoints, and ways to spoil a copy of one."""

import json
import shutil
from pathlib import Path

import torch
from places import FIXTURES
from safetensors import safe_open
from safetensors.torch import load_file, save_file

NEW = FIXTURES / "smolvla_tiny"
OLD, OPTIONS = NEW / "legacy", NEW / "options"
PRE, POST = "policy_preprocessor.json", "policy_postprocessor.json"
PRE_STATISTICS = "policy_preprocessor_step_5_normalizer_processor.safetensors"
POST_STATISTICS = "policy_postprocessor_step_0_unnormalizer_processor.safetensors"


def reference(folder):
    """The observation, the noise, and all that LeRobot computed from them."""
    expected = load_file(folder / "expected.safetensors")
    with safe_open(folder / "expected.safetensors", "pt") as file:
        observation = {"task": json.loads(file.metadata()["tasks"])}
    for key, value in expected.items():
        if key.startswith("input.observation"):
            scaled = value / 255 if value.dtype == torch.uint8 else value
            observation[key.removeprefix("input.")] = scaled
    return observation, expected["input.noise"], expected


def copy_of(folder, parent):
    others = shutil.ignore_patterns("legacy", "options", "expected.*", "README.md")
    return Path(shutil.copytree(folder, parent / "checkpoint", ignore=others))


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def configure(folder, **settings):
    edit_json(folder / "config.json", lambda config: config.update(settings))


def configure_step(folder, index, **settings):
    edit_json(folder / PRE, lambda file: file["steps"][index]["config"].update(settings))


def edit_tensors(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
