"""A class with a step, in two versions. From this folder:

python -m mlbench workload=custom workload._target_=step_class.Train +sweep.batch_size=32,64 -m
python -m mlbench workload=custom workload._target_=step_class.Train,step_class.Fused -m
"""

import torch
from torch import nn

import mlbench


class Train:
    task_keys = ("batch_size",)  # outputs are compared only where these are equal

    def __init__(self, device, precision, batch_size=32):
        model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 10))
        self.model = precision.cast(model).to(device)
        self.inputs = torch.randn(batch_size, 256, device=device)
        self.labels = torch.randint(10, (batch_size,), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.precision, self.scaler = precision, precision.scaler()
        self.counts = {"samples": batch_size}

    def step(self):
        with mlbench.phase("forward"), self.precision.autocast():
            loss = nn.functional.cross_entropy(self.model(self.inputs), self.labels)
        with mlbench.phase("backward"):
            self.scaler.scale(loss).backward()
        with mlbench.phase("optimizer"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()

    def output(self):
        with torch.no_grad(), self.precision.autocast():
            return self.model(self.inputs)


class Fused(Train):
    def __init__(self, device, precision, batch_size=32):
        super().__init__(device, precision, batch_size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
