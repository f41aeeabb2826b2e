"""A worker's commands and replies, in this process and through a fork server."""

import importlib.metadata
import json
import math
import os
import re
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest
import torch
from training_support import config_of

import mlbench
from mlbench.core import protocol
from mlbench.core.errors import Skip, UserError
from mlbench.core.interpreter import python_command
from mlbench.core.protocol import Columns
from mlbench.worker import processes
from mlbench.worker.commands import Responder
from mlbench.worker.hooks import Hooks
from mlbench.worker.link import failure_from
from mlbench.worker.setup import seed

USERS_FILE = """
import torch, mlbench

class Train:
    counts = {"samples": torch.tensor(4)}
    periodic_phases = {"rare": 50}

    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.steps = model, optimizer(model), 0

    def step(self):
        with mlbench.phase("forward"):
            self.output().sum().backward()
        self.optimizer.step()
        self.steps += 1
        if self.steps % 50 == 0:
            with mlbench.phase("rare", every=50):
                pass

    def output(self):
        return self.model(torch.ones(4, 3))

    def facts(self):
        return {"lost": torch.tensor(float("nan"))}

    def examine(self):
        return {"rows": 2}
"""
ABSENT = ["hydra", "omegaconf", "psutil", "msgspec", "pandas", "numpy"]


def receive(connection, command):
    """The reply, after the same validation as the parent's."""
    kind = protocol.HEARTBEAT
    while kind == protocol.HEARTBEAT:
        kind, content = msgspec.json.decode(connection.recv_bytes())
    assert kind == protocol.DONE, content
    return msgspec.convert(content, command.reply_type)


def ask(connection, command):
    connection.send_bytes(protocol.encode_command(command))
    return receive(connection, command)


@pytest.fixture
def bare_worker(tmp_path):
    """A worker that can import none of the parent's libraries."""
    for folder in ("site", "scratch"):
        (tmp_path / folder).mkdir()
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "site/sitecustomize.py").write_text(hide)
    server, far_end = Pipe()
    with far_end:
        process = subprocess.Popen(
            python_command("mlbench.worker.server", "serve", far_end.fileno()),
            pass_fds=[far_end.fileno()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        )
    with process, server:
        worker, far_end = Pipe()
        start = protocol.StartWorker(str(tmp_path / "log"), str(tmp_path))
        server.send_bytes(protocol.encode_command(start))
        with far_end:
            send_handle(server, far_end.fileno(), process.pid)
            pid = receive(server, start)
        yield worker
        assert ask(server, protocol.EndWorker(pid)) == -9


def test_every_command_works_with_only_torch_installed(tmp_path, bare_worker):
    (tmp_path / "users.py").write_text(USERS_FILE)
    config = config_of("workload=custom", "workload._target_=users.Train", "optimizer=sgd")
    config["device"] = {"type": "cpu", "index": 0, "threads": 1}
    config["model"] = {"_target_": "torch.nn.Linear", "_args_": [3, 2]}
    replies = {}
    for command in [
        protocol.DescribeMachine(),
        protocol.DescribeClass(config, None),
        protocol.Preflight(config, None),
        protocol.Configure(config, None, str(tmp_path / "cache")),
        protocol.RunProbe(seconds=0),
        protocol.WarmUp(2),
        protocol.TimeSlice(3, lead_in=1),
        protocol.TimePeriodic({}, []),
        protocol.ReadFacts(),
        protocol.CountFlops(1),
        protocol.CheckPrecision(),
        protocol.Trace(1, str(tmp_path / "trace.json")),
        protocol.Build(),
        protocol.Examine(),
        protocol.MeasureDrift(str(tmp_path / "output.pt"), is_baseline=True),
        protocol.ListImports("users.Train"),
        protocol.ListPackages(),
        protocol.Predict(config, None, str(tmp_path / "cache")),
        protocol.ListModules(),
    ]:
        replies[type(command).__name__] = ask(bare_worker, command)
    unanswered = {"Preload", "StartWorker", "EndWorker", "Decision", "FindDevice", "ReadFirstSteps"}
    assert protocol.Command.by_name.keys() - replies == unanswered
    assert not [name for name in replies["ListModules"] if name.rpartition(".")[0] in ABSENT]
    assert replies["ListPackages"]["torch"] == {"torch": importlib.metadata.version("torch")}
    assert replies["Predict"].peak_bytes > 0
    probe = replies["RunProbe"]
    assert (probe.parameters.params, probe.counts, probe.threads) == (8, {"samples": 4}, 1)
    assert probe.every == {"rare": 50} and len(probe.steps_ms) == 50  # it waited for the phase
    assert list(replies["TimeSlice"].phases_ms) == ["forward"]
    assert list(replies["TimePeriodic"].periodic_ms) == ["rare"]
    assert replies["ReadFacts"].columns == Columns({"lost": None}, {"lost": "it was nan"})
    assert replies["CountFlops"].flops == 2 * (2 * 4 * 3 * 2)
    assert replies["CheckPrecision"] == []
    assert replies["Examine"] == Columns({"rows": 2})
    assert replies["MeasureDrift"] == Columns({"drift_max": 0, "drift_rel": 0})
    assert replies["ListImports"].files["users"].path == "users.py"
    assert replies["ListImports"].files.keys() == {"users", "sitecustomize"}


def test_the_server_does_not_import_torch_by_itself():
    code = "import sys, mlbench.worker.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_command_out_of_order_names_what_is_missing():
    with pytest.raises(RuntimeError, match="Build came before Configure"):
        Responder(heartbeat=lambda: None).answer(protocol.Build())


def test_numpy_is_seeded_too():
    seed(7)
    assert np.random.rand() == np.random.RandomState(7).rand()


@pytest.mark.parametrize(
    ("error", "status", "on_host"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "oom", False),
        (RuntimeError("MPS backend out of memory (…)"), "oom", False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "oom", True),
        (RuntimeError("std::bad_alloc"), "oom", True),
        (MemoryError(), "oom", True),
        (ValueError("std::bad_alloc"), "error", False),
        (Skip("no sense"), "skipped", False),
    ],
)
def test_a_failure_says_whose_memory_ran_out(error, status, on_host):
    failure = failure_from(error)
    assert (failure.status, failure.on_host) == (status, on_host)


def test_odd_facts_become_json_that_the_parent_accepts():
    facts = {"big": math.inf, "list": np.array([1, math.nan]), 3: Path("a\udcff")}
    facts |= {"unknown": None, "unknown_reason": "too early", "stop_reason": "eos"}
    message = protocol.encode(protocol.DONE, Hooks(SimpleNamespace(facts=facts)).facts())
    assert msgspec.json.decode(message, type=tuple[str, Columns])[1] == Columns(
        {"big": None, "list": [1, None], "3": "a\\udcff", "unknown": None, "stop_reason": "eos"},
        {"big": "it was inf", "unknown": "too early"},
    )


def test_a_reason_for_the_whole_drift_is_filed_under_drift():
    assert Hooks(SimpleNamespace()).drift(torch.ones(2), torch.ones(3)) == Columns(
        {"drift_max": None, "drift_rel": None},
        {"drift": "the output's shape differs from the baseline's: [2], not [3]"},
    )
    own = SimpleNamespace(drift=lambda *_: {"drift_reason": "no labels"})
    assert Hooks(own).drift(0, 0) == Columns({}, {"drift": "no labels"})


@pytest.mark.parametrize("declared", [{"rare": 0}, {"rare": 2.5}, ["rare"]], ids=json.dumps)
def test_wrong_periodic_phases_are_refused(declared):
    with pytest.raises(UserError, match=r"periodic_phases is .* whole number"):
        Hooks(SimpleNamespace(periodic_phases=declared)).periodic_phases()


def test_killing_a_tree_reaches_a_descendant_that_left_the_group():
    code = (
        "import subprocess; child = subprocess.Popen(['sleep', '60'], start_new_session=True); "
        "print(child.pid, flush=True); child.wait()"
    )
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], **options) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        try:
            assert processes.descendants(parent.pid, processes.parents_from_ps()) == {child.pid}
        finally:
            processes.kill_tree(parent.pid)
        parent.communicate(timeout=30)  # the pipe stays open for as long as the child lives
    assert parent.returncode == -9


def test_torchs_private_names_are_in_one_file():
    private = re.compile(
        r"\btorch(\.\w+)*\._(?!_)\w|from torch[\w.]* import [^\n]*\b_\w|getattr\(torch[^)]*\"_"
    )
    files = Path(mlbench.__file__).parent.rglob("*.py")
    texts = {path: re.sub(r"^COMPILER = .*", "", path.read_text(), flags=re.M) for path in files}
    assert [path.name for path, text in texts.items() if private.search(text)] == [
        "torch_private.py"
    ]
