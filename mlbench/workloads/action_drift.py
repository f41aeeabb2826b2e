"""How far a policy's actions lie from the baseline's, as a robot would feel it."""

import math
from typing import Any

from torch import Tensor

from mlbench.core.errors import UserError

_ERRORS = ("joint_mae", "joint_max", "gripper_mismatch")


class ActionDrift:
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
            return _unknown(_ERRORS, reason) | {"finite": bool(actions.isfinite().all())}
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
            return _unknown(_ERRORS, f"{whose} are not finite") | {"finite": finite}
        gap = (actions.double() - reference.double()).abs()
        figures: dict[str, Any] = {}
        if self._joints:
            joints = gap[..., self._joints]
            figures |= {"joint_mae": joints.mean().item(), "joint_max": joints.max().item()}
        else:
            figures |= _unknown(_ERRORS[:2], "every dimension is a gripper")
        if self.grippers:
            differs = (gap[..., self.grippers] > self._threshold).any(-1)
            figures["gripper_mismatch"] = int(differs.sum())
        else:
            figures |= _unknown(_ERRORS[2:], "workload.gripper lists none")
        return figures | {"finite": True}


def _unknown(names: tuple[str, ...], reason: str) -> dict[str, Any]:
    return dict.fromkeys(names) | {f"{name}_reason": reason for name in names}
