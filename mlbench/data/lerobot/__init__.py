"""Reads observations from LeRobot datasets (v2.0, v2.1 and v3.0) without LeRobot."""

from mlbench.data.lerobot.dataset import Dataset

__all__ = ["Dataset"]
