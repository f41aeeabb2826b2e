import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
import remembered_configs
from fake_workers import FakeServer
from places import SUPPORT

from mlbench.core.config import has_own_setup
from mlbench.engine.whole_run import WholeRun
from mlbench.launch import host, runs
from mlbench.launch.launcher import Launcher
from mlbench.launch.scratch import Scratch
from mlbench.main import main
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import ConfigFiles, Request
from mlbench.run import session
from mlbench.run.progress import Progress

# One thread: two that spin for each other are a hundred times slower on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"
QUICK = ["device=cpu", "device.threads=1", "measure.sets=3", "measure.steps=4", "measure.seconds=1"]
ONCE = ["measure.sets=1", "measure.steps=1", "measure.seconds=0.01"]  # where times do not matter
FAKE = ["workload=custom", "workload._target_=fake.Step"]

remembered_configs.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imported libraries from the garbage collector, which would walk them each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _spare_starts(request, monkeypatch):
    """A script is run again for its epochs and late peaks only in the tests of those."""

    def unless_script(owner, name):
        usual = getattr(owner, name)

        def spared(self, measurement, *rest):
            if not has_own_setup(measurement.point.config):
                usual(self, measurement, *rest)

        monkeypatch.setattr(owner, name, spared)

    if not request.module.__name__.endswith("test_whole_run"):
        monkeypatch.setattr(WholeRun, "_end_epochs_early", lambda *_: [])
        unless_script(WholeRun, "_watch")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def custom(name):
    return ["workload=custom", f"workload._target_=subjects.{name}"]


def kinds(result):
    return {warning.kind for warning in result.record.warnings}


def column(results, name):
    return [result.values.get(name) for result in results]


def wait_for(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="session")
def server():
    with Launcher() as shared:
        yield shared


@pytest.fixture
def run(server, tmp_path):
    """A sweep through real workers, which share one import of torch. Returns its results."""
    numbers = count()

    def run(*overrides, output=None, config_dir=None):
        output = output or tmp_path / f"sweep{next(numbers)}"
        request = Request([*QUICK, *overrides], files=ConfigFiles(config_dir), output=output)
        return session.run(Sweep(request), Progress(), server).results

    return run


@pytest.fixture
def fake(tmp_path_factory, monkeypatch):
    """Fake workers on a fake clock, on an idle machine."""
    server = FakeServer(tmp_path_factory.mktemp("scratch"))
    monkeypatch.setattr(host, "now", lambda: server.now)
    monkeypatch.setattr(host, "others_cpu_seconds", lambda: server.busy_s)
    monkeypatch.setattr(host, "memory", lambda: server.memory)
    # A real sweep's marks on its devices are in the temporary folder.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("locks")))
    return server


class Listener(Progress):
    def __init__(self):
        self.said = ""

    def say(self, text):
        self.said += f"{text}\n"


@pytest.fixture
def simulate(fake, tmp_path):
    """A sweep of `fake.Step` into the folder `out`. Returns its outcome, and what it `said`."""

    def simulate(*overrides, output="out"):
        listener, request = Listener(), Request([*FAKE, *overrides], output=tmp_path / output)
        outcome = session.run(Sweep(request), listener, fake)
        return SimpleNamespace(**vars(outcome), said=listener.said)

    return simulate


@pytest.fixture
def here(server, tmp_path, monkeypatch):
    """Sweeps made in this process run in tmp_path, on the shared server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "Launcher", lambda: contextlib.nullcontext(server))


@pytest.fixture
def command(here, capsys, monkeypatch):
    """The command line in this process, which spares an import of torch."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def command(*arguments):
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return SimpleNamespace(returncode=code, stdout=printed.out, stderr=printed.err)

    return command


class CommandLine:
    def __init__(self, folder):
        self.options = {
            "cwd": folder,
            "text": True,
            "env": os.environ | {"PYTHONPATH": str(SUPPORT)},
        }

    def __call__(self, *arguments):
        command = [sys.executable, "-m", "mlbench", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, timeout=300, **self.options)

    def start(self, *arguments):
        command = [sys.executable, "-m", "mlbench", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, **pipes, **self.options)


@pytest.fixture
def cli(tmp_path):
    """The command line in a process of its own."""
    return CommandLine(tmp_path)


@pytest.fixture
def needs():
    """Skips a test of a guard that this machine lacks."""

    def needs(guard):
        with contextlib.closing(Scratch()) as space:
            if reason := runs.why_unavailable(guard, space, network=False):
                pytest.skip(f"no {guard}: {reason}")

    return needs
