"""Steps that cost nothing, or exactly a millisecond."""

import time

import mlbench


class Empty:
    def __init__(self, tag: int = 0) -> None:
        pass

    def step(self) -> None:
        pass


class EmptyPhase:
    def step(self) -> None:
        with mlbench.phase("empty"):
            pass


class Millisecond:
    """A spin, whose length does not depend on which process runs it."""

    def step(self) -> None:
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass
