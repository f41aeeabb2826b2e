"""Steps whose true ratio is known: equal passes, or sleeps of a known mean."""

import random
import time
from typing import ClassVar

import torch

from mlbench.models.hf import causal_lm
from mlbench.worker.precision import Precision
from mlbench.workloads.bptt import BPTT
from mlbench.workloads.known import Repeated

__all__ = ["Loader", "Repeated", "RepeatedBPTT", "Uneven", "WideLayer"]


class RepeatedBPTT:
    """The built-in `bptt` workload at a tiny size."""

    sizes: ClassVar = {"n_layer": 1, "n_head": 2, "n_embd": 32, "vocab_size": 50}

    def __init__(self, device: torch.device, passes: int) -> None:
        model = causal_lm(model_type="gpt2", bos_token_id=None, eos_token_id=None, **self.sizes)
        self.workload = BPTT(
            model, device, Precision(device), n_latent=1, window=None, batch_size=1
        )
        self.passes = passes

    def step(self) -> None:
        for _ in range(self.passes):
            self.workload.step()


class WideLayer(Repeated):
    def __init__(self, device: torch.device, passes: int) -> None:
        self.layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True)
        self.tokens = torch.randn(2, 128, 512)
        self.passes = passes


class Uneven:
    """25 ms on every step, or a mean of 38 ms made of quick steps and slow ones."""

    def __init__(self, device: torch.device, pattern: str) -> None:
        self.pattern, self.steps = pattern, 0

    def step(self) -> None:
        self.steps += 1
        match self.pattern:
            case "steady":
                ms = 25
            case "random":
                ms = 200 if random.random() < 0.1 else 20
            case every:
                period = int(every.removeprefix("every"))
                ms = 20 + 18 * period * (self.steps % period == 0)
        time.sleep(ms / 1000)


class Loader:
    """A 110 ms step behind batches that take 300 ms: 410 ms alone, and 300 with one worker."""

    def __init__(self, device: torch.device, workers: int) -> None:
        self.batches = iter(torch.utils.data.DataLoader(_SlowData(), num_workers=workers))

    def step(self) -> None:
        next(self.batches)
        time.sleep(0.11)


class _SlowData(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> int:
        time.sleep(0.3)
        return index
