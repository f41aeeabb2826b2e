"""What a PyTorch step costs, and what a change does to it. Importing this never imports torch."""

from mlbench.errors import Skip
from mlbench.phases import phase

__all__ = ["Skip", "phase"]
