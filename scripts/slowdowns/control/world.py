import numpy as np


class World:
    """Many points that drift on a plane, and are rewarded near the origin."""

    def __init__(self, count):
        self.places = np.zeros((count, 16), dtype=np.float32)
        self.visits = []

    def step(self, pushes):
        noise = np.random.randn(*self.places.shape).astype(np.float32)
        self.places = np.clip(self.places + 0.1 * (pushes + noise), -5, 5)
        rewards = -np.square(self.places).mean(1)
        return self.places, rewards
