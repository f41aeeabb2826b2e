"""Another user's job: it fills every core in bursts, and rests in between."""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator

BURST_S = (0.2, 3.0)  # bursts and rests alike are drawn evenly from this range


@contextlib.contextmanager
def neighbour(active: bool = True) -> Iterator[None]:
    """One process for each core, all on one timetable. They end with this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    command = [sys.executable, __file__, str(time.time())]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen(command, env=environment) for _ in range(active * (cores or 1))]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _burst(start: float) -> None:
    import numpy as np

    parent, rng, matrix = os.getppid(), random.Random(start), np.ones((256, 256), "float32")
    while os.getppid() == parent:
        start += rng.uniform(*BURST_S)
        while time.time() < start:
            matrix @ matrix
        start += rng.uniform(*BURST_S)
        time.sleep(max(0, start - time.time()))


if __name__ == "__main__":
    _burst(float(sys.argv[1]))
