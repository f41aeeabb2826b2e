"""The model and the workload that the files in conf/ name. From this folder:

python -m mlbench --config-dir conf experiment=mlp_widths
"""

import torch
from torch import nn

import mlbench


def build(width):
    return nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, 10))


@mlbench.inference
def predict(model, batch_size):
    return model, torch.randn(batch_size, 256)
