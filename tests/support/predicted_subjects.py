"""Users' classes for the tests of predicted memory."""

import numpy as np
import torch
from torch import nn

import mlbench

MIB = 2**20


class Placed:
    """4 MiB on the device, by one of the ways to get it there, and 64 MiB that stay on the host."""

    def __init__(self, device, how):
        self.dataset = torch.randn(16 * MIB)
        with torch.device(device):
            in_context = torch.ones(MIB) if how == "context" else None
        self.held = {
            "to": lambda: torch.ones(MIB).to(device),
            "cuda": lambda: torch.ones(MIB).cuda(),
            "text": lambda: torch.ones(MIB, device="cuda"),
            "module": lambda: nn.Embedding(1024, 1024).to(0).weight,
            "numpy": lambda: torch.as_tensor(np.zeros(MIB, "float32"), device=device),
            "context": lambda: in_context,
            "host": lambda: torch.ones(MIB),
        }[how]()

    def step(self):
        self.held + 1


class Refused:
    def __init__(self, device, how):
        self.layer, self.how = nn.Linear(8, 8).to(device), how
        self.rows = torch.randn(4, 8, device=device)

    def step(self):
        output = self.layer(self.rows)
        try:
            getattr(self, self.how)(output)
        except Exception:  # as a library might
            return

    def item(self, output):
        output.sum().item()

    def mask(self, output):
        output[output > 0]

    def collect(self, output):
        torch.tensor([output.detach().sum()])

    def compile(self, output):
        torch.compile(self.layer)(output)

    def mixed(self, output):
        output + torch.ones(4, 8)

    def stream(self, output):
        torch.cuda.current_stream()


class Periodic:
    def __init__(self):
        self.steps = 0

    def step(self):
        self.steps += 1
        torch.ones(MIB, dtype=torch.uint8)
        if self.steps % 7 == 0:
            with mlbench.phase("evaluate", every=7):
                torch.ones(5 * MIB, dtype=torch.uint8)

    def periodic_phases(self):
        return {"evaluate": 7}


class Pretrained:
    def __init__(self, device, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder).to(device)
        self.tokens = torch.zeros(1, 8, dtype=torch.long, device=device)

    def step(self):
        with torch.inference_mode():
            self.model(self.tokens)


def _classifier(width=2048):
    layers = nn.Sequential(nn.Linear(width, width, bias=False), nn.Dropout(0.1))
    batch = torch.randn(4, width), torch.randint(width, (4,))
    return layers, batch, nn.functional.cross_entropy


def _convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)]
    return nn.Sequential(*layers), torch.randn(4, 3, 32, 32)


Classifier = mlbench.training(_classifier)
Convolutions = mlbench.inference(_convolutions)
