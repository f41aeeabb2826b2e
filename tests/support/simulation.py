"""Whole comparisons through the real scheduler and estimator, on fake workers with a known truth.

`python tests/support/simulation.py` prints the larger table.
"""

import functools
import itertools
import math
import multiprocessing
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from fake_workers import FakeServer

from mlbench.core.point import Point
from mlbench.core.protocol import Machine
from mlbench.engine.capacity import Capacity
from mlbench.engine.schedule import Scheduler
from mlbench.engine.starting import SourceWatch, Starter
from mlbench.launch import host
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.results import comparison, stats
from mlbench.results.schema import Environment, SweepInfo
from mlbench.run import recorder


class World(NamedTuple):
    ms: float  # of both steps
    noise: float  # from step to step, skewed
    offset: float  # the standard deviation between processes
    build_s: float = 0.05
    seconds: float = 20


@functools.cache
def _config():
    grid = Grid(Request(["workload=custom", "workload._target_=fake.Step", "device=cpu"]))
    return grid.compose(grid.cells[0])


def _points(seconds):
    config, choices = _config()
    baseline = Point(config | {"measure": config["measure"] | {"seconds": seconds}}, choices, [])
    return baseline, replace(baseline, repeat=1, baseline=baseline)


def looks(world, rng, additions, scratch):
    """The estimate after the first run, and after each doubling of an unclear one's budget."""
    server, offsets, records = FakeServer(scratch), {}, {}
    server.build_s = world.build_s

    def step_ms(worker):
        offset = offsets.setdefault(worker.pid, math.exp(rng.gauss(0, world.offset)))
        return world.ms * offset * (1 + world.noise * rng.gammavariate(2, 0.7))

    def save(measurement):
        about = SweepInfo(id="", started="2026-01-01T00:00:00+00:00", name="")
        records[measurement.point.id] = recorder.make_record(
            measurement, about, Environment(machine="", versions={})
        )

    server.step_ms = step_ms
    starter = Starter(server, Capacity(Machine({}, {}, {}, {})), SourceWatch([]))
    found = []
    with (
        mock.patch.multiple(
            host, now=lambda: server.now, others_cpu_seconds=float, memory=lambda: server.memory
        ),
        mock.patch.object(recorder.advice, "advise", lambda record: []),
        mock.patch.object(random, "Random", lambda: rng),
    ):
        for look in range(additions + 1):
            points = _points(world.seconds * 2**look)
            Scheduler(starter, lambda _: scratch, save, lambda *_: None, lambda _: False).measure(
                points, [], dict(records)
            )
            record = records[points[1].id]
            found.append(comparison.ratio(record.timing, record.paired_timing))
            if stats.verdict(found[-1]) != "unclear":
                break
    return found


def shares(estimates):
    """Of comparisons of equal steps: those that cover 1, and those called different."""
    covered = sum(found.low <= 1 <= found.high for found in estimates)
    different = sum(stats.verdict(found) in ("faster", "slower") for found in estimates)
    return covered / len(estimates), different / len(estimates)


WORLDS = {
    "50 ms, 1% noise": World(50, 0.01, 0, seconds=3),
    "50 ms, 10% noise": World(50, 0.1, 0, seconds=3),
    "0.5 s, 1% noise": World(500, 0.01, 0, 0.3),
    "0.5 s, 10% noise": World(500, 0.1, 0, 0.3),
    "1.5 s, 5% noise": World(1500, 0.05, 0, 0.3),
    "0.5 s, 5% noise, 10 s build": World(500, 0.05, 0, 10),
}


def _table_row(name, offset):
    with tempfile.TemporaryDirectory() as scratch:
        rng, world = random.Random(0), WORLDS[name]._replace(offset=offset)
        runs = [looks(world, rng, 3, Path(scratch)) for _ in range(400)]
    found = [*shares([run[0] for run in runs]), *shares([run[-1] for run in runs])]
    return f"| {name} | {offset:.1%} | {' | '.join(f'{share:.1%}' for share in found)} |"


if __name__ == "__main__":
    print("| Steps | Offset | Covered | Different | Covered after | Different after |")
    with multiprocessing.Pool() as pool:
        print(*pool.starmap(_table_row, itertools.product(WORLDS, (0, 0.01, 0.02)), 1), sep="\n")
