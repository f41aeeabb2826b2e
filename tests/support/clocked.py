"""Scripts that replace the clock, so that their phases take known times."""

START = """\
import gc; gc.disable()  # torch then imports a fifth sooner
import itertools, sys, time, torch, mlbench
from torch.utils.data import DataLoader
now = 0.0
def spend(ms):
    global now
    now += ms / 1000
time.perf_counter = lambda: now
class Slow(torch.optim.SGD):
    def step(self, closure=None):
        spend(4)
        return super().step(closure)
model = torch.nn.Linear(3, 1)
model.register_forward_hook(lambda *_: spend(32))
model.weight.register_hook(lambda _: spend(2))
optimizer = Slow(model.parameters(), lr=0.001)
def collate(rows):
    spend(1)
    return torch.stack(rows)
def loader(size=4000, batch=8):
    return DataLoader(torch.ones(size, 3), batch, collate_fn=collate)
def loss_of(batch):
    spend(8)
    return model(batch).square().mean()
"""
PLAIN = "for batch in loader():\n    loss_of(batch).backward()\n    optimizer.step()\n"
ONE_OF_EACH = {"data": 1, "backward": 2, "optimizer": 4, "other": 8, "forward": 32}
