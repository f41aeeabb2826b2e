"""From an observation to the network's inputs, and from its output to the robot's actions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import SmolVLMConfig

from mlbench.core.errors import UserError
from mlbench.models.smolvla.config import ACTION, STATE, Config
from mlbench.models.smolvla.network import Inputs
from mlbench.models.smolvla.processors import Processors

IMAGE_MARKS = ("<fake_token_around_image>", "<global-img>", "<fake_token_around_image>")


class Preparation:
    """With no tokenizer, as for random weights, each byte of the task is a token."""

    def __init__(
        self,
        config: Config,
        backbone: SmolVLMConfig,
        processors: Processors,
        tokenizer: Any,
        state_dim: int | None,
    ) -> None:
        self._config, self._backbone, self._tokenizer = config, backbone, tokenizer
        self._processors, self._state_dim = processors, state_dim
        self._state = processors.normalizers.get(STATE)
        self._action = processors.normalizers.get(ACTION)
        self._fit_statistics()
        self._image_marks = self._find_image_marks()

    def inputs(self, observation: Mapping[str, Any]) -> Inputs:
        """`observation` is under the policy's names."""
        cameras = [name for name in self._config.cameras if name in observation]
        if not cameras:
            raise UserError(
                f"The observation has none of the policy's cameras "
                f"({', '.join(self._config.cameras)}), only {', '.join(observation)}. Rename them."
            )
        if absent := [name for name in (STATE, "task") if name not in observation]:
            raise UserError(f"The observation has no {absent[0]}. Add it.")
        images = [self._image(name, observation[name]) for name in cameras]
        images += [torch.full_like(images[-1], -1) for _ in range(self._config.empty_cameras)]
        tokens, token_mask = self._tokenize(observation["task"])
        state = self._padded_state(observation[STATE])
        if len({len(part) for part in (*images, tokens, state)}) > 1:
            raise UserError(
                f"The observation has {len(state)} states, {len(tokens)} tasks and "
                f"{[len(image) for image in images]} images. Give as many of each."
            )
        return Inputs(images, self._image_marks, tokens, token_mask, state)

    def actions(self, denoised: Tensor) -> Tensor:
        actions = denoised[..., : self._config.action_width]
        return self._action.restore(actions) if self._action else actions

    def plausible_state(self, generator: torch.Generator) -> Tensor:
        """A random state (1, width) in the range that the policy was trained on."""
        if self._state:
            return self._state.restore(torch.randn(1, self._state.width, generator=generator) / 2)
        declared = self._config.input_features.get(STATE)
        width = declared["shape"][0] if declared else self._config.max_state_dim
        return torch.randn(1, self._state_dim or width, generator=generator)

    def _fit_statistics(self) -> None:
        config, width = self._config, self._state_dim
        if width is not None:
            widest = min(config.max_state_dim, self._state.width if self._state else math.inf)
            if type(width) is not int or not 1 <= width <= widest:
                raise UserError(
                    f"model.state_dim is {width!r}. Give a whole number from 1 to {widest}, the "
                    "widest state that the policy and its statistics allow."
                )
            if self._state:
                self._state.cut(width)
            if self._action:
                self._action.cut(config.action_width)
        if self._action and self._action.width != config.action_width:
            can_cut = self._action.width > config.action_width
            raise UserError(
                f"The policy's action is {config.action_width} wide, but its statistics are "
                f"{self._action.width} wide. "
                + (
                    "If it uses their first columns, set model.state_dim to its state's width."
                    if can_cut
                    else "Correct output_features in config.json."
                )
            )

    def _find_image_marks(self) -> Tensor:
        marks = IMAGE_MARKS if self._config.add_image_special_tokens else ()
        vocabulary = self._tokenizer.get_vocab() if marks else {}
        if absent := [mark for mark in marks if mark not in vocabulary]:
            raise UserError(f"The tokenizer lacks {absent[0]}. Set model.vlm to a SmolVLM.")
        return torch.tensor([vocabulary[mark] for mark in marks], dtype=torch.long)

    def _image(self, name: str, image: Any) -> Tensor:
        image = torch.as_tensor(image)
        if image.dim() != 4 or image.shape[1] != 3 or not image.is_floating_point():
            raise UserError(
                f"{name} is {image.dtype} of shape {tuple(image.shape)}. Give floats in [0, 1] "
                "of shape (batch, 3, height, width)."
            )
        normalizer = self._processors.normalizers.get(name)
        image = normalizer.normalize(image) if normalizer else image.float()
        if size := self._config.resize_imgs_with_padding:
            image = _resize_and_pad(image, *size)
        self._check_patches(name, *image.shape[2:])
        return 2 * image - 1

    def _check_patches(self, name: str, height: int, width: int) -> None:
        vision: Any = self._backbone.vision_config
        patches = (height // vision.patch_size) * (width // vision.patch_size)
        side = math.isqrt(patches)
        if not side or side**2 != patches or side % self._backbone.scale_factor:
            raise UserError(
                f"{name} reaches the backbone at {width} × {height} pixels, whose patches it "
                "cannot fold into a square. Set resize_imgs_with_padding in config.json to "
                f"[{vision.image_size}, {vision.image_size}]."
            )

    def _padded_state(self, state: Any) -> Tensor:
        state, limit = torch.as_tensor(state).float(), self._config.max_state_dim
        if state.dim() != 2:
            raise UserError(f"{STATE} has the shape {tuple(state.shape)}. Give (batch, width).")
        state = state[:, : self._state_dim]
        width = state.shape[1]
        wanted = min(self._state.width if self._state else self._state_dim or width, limit)
        if width != wanted:
            cause = f"statistics are {wanted} wide" if self._state else f"state is {wanted} wide"
            if wanted == limit:
                cause = f"max_state_dim is {limit}"
            raise UserError(
                f"The state is {width} wide, but the policy's {cause}. Use recordings of the "
                f"robot that it was trained on, or set model.state_dim={min(width, wanted)} to "
                "keep the first columns of both."
            )
        if self._state and self._state.width != width:
            raise UserError(
                f"The state's statistics are {self._state.width} wide, but max_state_dim is "
                f"{limit}. Set model.state_dim to the policy's width."
            )
        return F.pad(self._state.normalize(state) if self._state else state, (0, limit - width))

    def _tokenize(self, tasks: Any) -> tuple[Tensor, Tensor]:
        settings = self._processors
        tasks = [tasks] if isinstance(tasks, str) else tasks
        if not (isinstance(tasks, Sequence) and tasks and all(isinstance(t, str) for t in tasks)):
            raise UserError(f"task is {tasks!r}. Give a list of strings.")
        rows = [self._encode(task) for task in tasks]
        lengths = torch.tensor([len(row) for row in rows])
        slots = max(
            *lengths.tolist(), settings.max_length if settings.padding == "max_length" else 0
        )
        mask = torch.arange(slots) < lengths[:, None]
        if settings.padding_side == "left":
            mask = mask.flip(1)
        tokens = torch.full(mask.shape, getattr(self._tokenizer, "pad_token_id", None) or 0)
        tokens[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
        if (tokens >= self._backbone.get_text_config().vocab_size).any():
            raise UserError(
                "The tokenizer is larger than the backbone's vocabulary. Check model.vlm."
            )
        return tokens, mask

    def _encode(self, task: str) -> list[int]:
        settings = self._processors
        if settings.newline and not task.endswith("\n"):
            task += "\n"
        if self._tokenizer is None:
            return list(task.encode())[-settings.max_length :]
        limit = settings.max_length if settings.truncation else None
        return self._tokenizer.encode(task, truncation=bool(limit), max_length=limit)


def _resize_and_pad(image: Tensor, width: int, height: int) -> Tensor:
    """Keeps the proportions, without antialiasing, and pads on the left and the top."""
    ratio = max(image.shape[3] / width, image.shape[2] / height)
    rows, columns = (max(int(side / ratio), 1) for side in image.shape[2:])
    image = F.interpolate(image, (rows, columns), mode="bilinear", align_corners=False)
    return F.pad(image, (width - columns, 0, height - rows, 0))
