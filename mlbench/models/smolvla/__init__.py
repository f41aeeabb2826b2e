"""SmolVLA, run from LeRobot's checkpoints without LeRobot."""

from mlbench.models.smolvla.policy import SmolVLA, build, build_tiny

__all__ = ["SmolVLA", "build", "build_tiny"]
