"""TinyVLA (AlexWortega/tinyvla): a cut Qwen3.5 that conditions a flow-matching action expert."""

from mlbench.models.tinyvla.model import TinyVLA, build

__all__ = ["TinyVLA", "build"]
