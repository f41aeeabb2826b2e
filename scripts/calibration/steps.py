"""Steps made of equal passes, so that the true ratio is a ratio of counts."""

import torch

from mlbench.models.hf import causal_lm
from mlbench.precision import Precision
from mlbench.workloads.bptt import BPTT
from mlbench.workloads.known import Repeated


class RepeatedBPTT:
    """The built-in `bptt` workload at a tiny size."""

    def __init__(self, device: torch.device, passes: int) -> None:
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 32, "vocab_size": 50}
        model = causal_lm(model_type="gpt2", bos_token_id=None, eos_token_id=None, **sizes)
        self.workload = BPTT(
            model, device, Precision(device), n_latent=1, window=None, batch_size=1
        )
        self.passes = passes

    def step(self) -> None:
        for _ in range(self.passes):
            self.workload.step()


STEPS = {"transformer": Repeated, "bptt": RepeatedBPTT}


def passes(step: str, truth: float) -> tuple[int, int]:
    """Those of the two sides: about 25 ms of work, unless a planted 5% needs 20 passes."""
    first = 6 if step == "bptt" and truth != 1.05 else 20
    return first, round(first * truth)
