import itertools
import time

import torch
from torch import nn
from world import World


def tower(outputs):
    layers = [nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(512, outputs))


def collect():
    seen, done, earned = [], [], []
    for _ in range(16):
        seen.append(torch.from_numpy(world.places))
        with torch.no_grad():
            pushes = actor(seen[-1]) + torch.randn(64, 16)
        _, rewards = world.step(pushes.cpu().numpy())
        done.append(pushes)
        earned.append(torch.from_numpy(rewards))
    return torch.cat(seen), torch.cat(done), torch.cat(earned)


world, actor, critic = World(64), tower(16), tower(1)
weights = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(weights, lr=1e-4)
replay = []

for update in itertools.count():
    began = time.perf_counter()
    places, pushes, rewards = collect()
    advantages = rewards - critic(places).squeeze(1)
    likelihood = -(actor(places) - pushes).square().sum(1)
    loss = advantages.square().mean() - (likelihood * advantages.detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if update % 1000 == 999:
        print(update, time.perf_counter() - began)
