"""A deep and narrow network with no loader, whose optimizer visits 400 small tensors in turn."""

from collections import deque

import torch
from torch import nn


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(200))

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.01 * layer(x).tanh()
        return x


device = "cuda" if torch.cuda.is_available() else "cpu"
tower = Tower().to(device)
optimizer = torch.optim.Adam(tower.parameters(), lr=1e-4)
replay = deque(maxlen=40)

while True:
    replay.append(torch.randn(2048, 64, device=device))
    loss = tower(replay[0][:32]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
