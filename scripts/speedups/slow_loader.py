"""A convolutional network, fed by a loader with no workers from a slow disk."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __len__(self):
        return 16_000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((3, 32, 32), index % 10 / 10), index % 10


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(stage(3, 32), stage(32, 64), nn.Flatten(), nn.Linear(4096, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = DataLoader(Pictures(), batch_size=32, shuffle=True)

for _ in range(100):
    for pictures, labels in loader:
        loss = nn.functional.cross_entropy(model(pictures.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
