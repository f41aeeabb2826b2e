import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from mlbench import sweep
from mlbench.engine.pool import Pool
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.report.progress import Progress

TESTS = Path(__file__).parent
# One thread: two that spin for each other are a hundred times slower on a busy machine.
QUICK = ["device=cpu", "device.threads=1", "measure.sets=3", "measure.steps=4", "measure.seconds=1"]


def custom(name):
    return ["workload=custom", f"workload._target_=subjects.{name}"]


def kinds(result):
    """Its warnings, apart from those that the machine running the tests may cause."""
    return {w["kind"] for w in result.record["warnings"]} - {"load", "load_dependent", "quota"}


@pytest.fixture(scope="session")
def pool():
    with Pool() as shared:
        yield shared


@pytest.fixture
def run(pool, tmp_path):
    """A sweep through real workers, which share one import of torch. Returns its results."""
    numbers = count()

    def run(*overrides, output=None, config_dir=None):
        output = output or tmp_path / f"sweep{next(numbers)}"
        request = Request([*QUICK, *overrides], config_dir=config_dir, output=output)
        return sweep.run(Grid(request), Progress(), pool).results

    return run


class CommandLine:
    def __init__(self, folder):
        self.options = {"cwd": folder, "text": True, "env": os.environ | {"PYTHONPATH": str(TESTS)}}

    def __call__(self, *arguments):
        command = [sys.executable, "-m", "mlbench", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, timeout=300, **self.options)

    def start(self, *arguments):
        command = [sys.executable, "-m", "mlbench", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, **pipes, **self.options)


@pytest.fixture
def cli(tmp_path):
    return CommandLine(tmp_path)
