"""A module, a batch and a loss, measured from a script: python one_line.py"""

import torch
from torch import nn

import mlbench


def classifier(batch_size):
    module = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 10))
    batch = torch.randn(batch_size, 256), torch.randint(10, (batch_size,))
    return module, batch, nn.functional.cross_entropy


table = mlbench.compare(
    mlbench.training(classifier), batch_size=[32, 64], optimizer=["adamw", "sgd"], seconds=2
)
print(table[["batch_size", "optimizer", "samples_per_s", "ratio", "verdict"]])
