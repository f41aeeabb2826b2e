"""One SmolVLA call: a chunk of actions at batch 1, from inputs that are ready on the device."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlbench.core.contract import ColumnStyle
from mlbench.core.errors import UserError
from mlbench.core.phases import phase
from mlbench.models.smolvla.network import Inputs, denoise
from mlbench.models.smolvla.policy import SmolVLA, check_weights, step_count
from mlbench.models.smolvla.presets import FULL, TINY
from mlbench.models.smolvla.source import open_source
from mlbench.worker.precision import DTYPES, Precision
from mlbench.workloads.training_step import compiled
from mlbench.workloads.vla_observations import Observations

_PRESETS = {"mlbench.models.smolvla.build": FULL, "mlbench.models.smolvla.build_tiny": TINY}
_WRONG_MODEL = "vla_infer needs a SmolVLA. Use model=smolvla or model=smolvla_tiny."

_DRIFT_COLUMNS = ("joint_mae", "joint_max", "gripper_mismatch")


class VLAInfer:
    latency = True
    always_drift = True
    task_keys = ("dataset", "episode", "frames", "task", "cameras")
    column_styles: ClassVar = {
        "compared_steps": ColumnStyle(shown=False),
        "gripper_mismatch": ColumnStyle(out_of="compared_steps"),
    }

    def __init__(
        self,
        model: SmolVLA,
        device: torch.device,
        precision: Precision,
        compile: bool | str,
        num_steps: int | None,
        dataset: str | None,
        episode: int,
        frames: int | list[int],
        task: str | None,
        cameras: list[str] | None,
        gripper: list[int] | None,
        gripper_threshold: float,
    ) -> None:
        if not isinstance(model, SmolVLA):
            raise UserError(_WRONG_MODEL)
        source, network = model.source, model.network
        config = source.config
        self._noise_seed = int(torch.randint(2**31, ()))
        self.times = network.time_embeddings(step_count(source, num_steps, "sweep.num_steps"))
        self.times = self.times.to(device)
        self.errors = ActionDrift(config.action_width, gripper, gripper_threshold)
        self.observations = Observations(source, dataset, episode, frames, task, cameras)
        self.inputs = self.observations.inputs(self.observations.frames[0]).to(device)
        self.model = precision.cast(model).to(device)
        self.device, self.precision, self.compile = device, precision, compile
        self.noise = self.noise_for(self.observations.frames[0])
        self.see = compiled(network.see, compile)
        self.read = compiled(network.read, compile)
        self.velocity = compiled(network.velocity, compile)
        self.counts = {"chunks": 1}

    def step(self) -> None:
        self._act(self.inputs, self.noise)

    def output(self) -> Tensor:
        """The actions that the robot would execute, for each frame."""
        executed = self.model.source.config.n_action_steps
        chunks = []
        for frame in self.observations.frames:
            inputs = self.observations.inputs(frame).to(self.device)
            chunks.append(self._act(inputs, self.noise_for(frame))[:, :executed].cpu())
        return torch.cat(chunks)

    def noise_for(self, frame: int) -> Tensor:
        """Drawn on the CPU from the seed and the frame's number, so every point has the same."""
        config = self.model.source.config
        generator = torch.Generator().manual_seed(self._noise_seed + frame)
        noise = torch.randn(1, config.chunk_size, config.max_action_dim, generator=generator)
        return noise.to(self.device)

    def drift(self, output: Tensor, reference: Tensor) -> dict[str, Any]:
        figures = self.errors.compare(output, reference, self.observations.frames)
        # The engine asks for no facts where it asks for the output, which reads more frames.
        return figures | ({"source_unchanged": False} if self._changed() else {})

    def notes(self) -> list[str]:
        return self.model.source.notes + self.observations.notes

    def facts(self) -> dict[str, Any]:
        names = {dtype: name for name, dtype in DTYPES.items()}
        sizes: Counter[str] = Counter()
        for weight in self.model.parameters():
            sizes[names.get(weight.dtype, str(weight.dtype))] += weight.nbytes
        return {
            "source_unchanged": not self._changed(),
            "weight_dtypes": "+".join(name for name, _ in sizes.most_common()),
            "weight_mib": sizes.total() / 2**20,
            "robot_units": self.model.source.robot_units,
        }

    def warnings(self) -> list[str]:
        return [
            f"{path} changed during the run, so points may have read different data. Run again "
            "once nothing writes to it."
            for path in self._changed()
        ]

    @staticmethod
    def preflight(
        model: dict[str, Any] | None,
        num_steps: int | None,
        dataset: str | None,
        episode: int,
        frames: int | list[int],
        task: str | None,
        cameras: list[str] | None,
        gripper: list[int] | None,
        gripper_threshold: float,
    ) -> dict[str, int]:
        target = str((model or {}).get("_target_"))
        if model is None or target not in _PRESETS:
            if model is None or target.startswith("mlbench."):
                raise UserError(_WRONG_MODEL)
            return {}  # a user's own builder is checked once it has run
        source = open_source(_PRESETS[target], **{k: v for k, v in model.items() if k[0] != "_"})
        steps = step_count(source, num_steps, "sweep.num_steps")
        check_weights(source)
        ActionDrift(source.config.action_width, gripper, gripper_threshold)
        observations = Observations(source, dataset, episode, frames, task, cameras)
        for frame in observations.frames:
            observations.inputs(frame)
        return {"num_steps": steps}

    def _act(self, inputs: Inputs, noise: Tensor) -> Tensor:
        if self.compile:  # or CUDA graphs would overwrite one phase's output in the next
            torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad(), self.precision.autocast():
            with phase("vision"):
                sights = self.see(inputs.images)
            with phase("prefix"):
                context = self.read(sights, inputs)
            with phase("denoise"):
                denoised = denoise(self.velocity, context, noise, self.times)
                return self.model.source.preparation.actions(denoised)

    def _changed(self) -> list[Path]:
        return self.model.source.snapshot.changed() + self.observations.snapshot.changed()


class ActionDrift:
    """How far a policy's actions lie from the baseline's, as a robot would feel it."""

    def __init__(self, width: int, gripper: Any, threshold: Any) -> None:
        if gripper in (None, "none"):
            gripper = []
        listed = gripper if isinstance(gripper, list) else [gripper]
        if not all(type(index) is int and -width <= index < width for index in listed):
            raise UserError(
                f"workload.gripper is {gripper!r}, but the action's dimensions are 0 to "
                f"{width - 1}. List some of them, or give none."
            )
        if type(threshold) not in (int, float) or not 0 <= threshold < math.inf:
            raise UserError(f"workload.gripper_threshold is {threshold!r}. Give a number from 0.")
        self.grippers = sorted({index % width for index in listed})
        self._joints = [index for index in range(width) if index not in self.grippers]
        self._threshold = threshold

    def compare(self, actions: Tensor, reference: Tensor, frames: list[int]) -> dict[str, Any]:
        """Both are (frames, executed steps, width)."""
        if actions.shape != reference.shape:
            reason = "the baseline's actions have another shape"
            return _unknown(_DRIFT_COLUMNS, reason) | {"finite": bool(actions.isfinite().all())}
        return self._figures(actions, reference) | {
            "compared_steps": actions.shape[0] * actions.shape[1],
            "per_frame": [
                {"frame": frame} | self._figures(own, other) | {"compared_steps": len(own)}
                for frame, own, other in zip(frames, actions, reference, strict=True)
            ],
        }

    def _figures(self, actions: Tensor, reference: Tensor) -> dict[str, Any]:
        finite = bool(actions.isfinite().all())
        if not (finite and reference.isfinite().all()):
            whose = "the baseline's actions" if finite else "the actions"
            return _unknown(_DRIFT_COLUMNS, f"{whose} are not finite") | {"finite": finite}
        gap = (actions.double() - reference.double()).abs()
        figures: dict[str, Any] = {}
        if self._joints:
            joints = gap[..., self._joints]
            figures |= {"joint_mae": joints.mean().item(), "joint_max": joints.max().item()}
        else:
            figures |= _unknown(_DRIFT_COLUMNS[:2], "every dimension is a gripper")
        if self.grippers:
            differs = (gap[..., self.grippers] > self._threshold).any(-1)
            figures["gripper_mismatch"] = int(differs.sum())
        else:
            figures |= _unknown(_DRIFT_COLUMNS[2:], "workload.gripper lists none")
        return figures | {"finite": True}


def _unknown(names: tuple[str, ...], reason: str) -> dict[str, Any]:
    return dict.fromkeys(names) | {f"{name}_reason": reason for name in names}
