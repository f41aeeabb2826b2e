"""`why` through real workers."""

import subprocess
from pathlib import Path

from conftest import ONCE

import mlbench

STEP = """
import time, torch
from torch import nn

class Step:
    def __init__(self):
        self.layer, self.kept = nn.Linear(512, 512, bias=False), []
        self.optimizer = torch.optim.Adam(self.layer.parameters())

    def step(self):
        hidden = self.layer(torch.ones(256, 512))
        self.optimizer.zero_grad()
        hidden.relu().sum().backward()
        self.optimizer.step()
        time.sleep(0.05)
"""
FAULTS = """\
        self.kept.append(torch.ones(2**18))
        print(f"{hidden.sum()}", hidden[0].detach().cpu().numpy()[0], "`<b>`")
        torch.use_deterministic_algorithms(True)
"""
CLASS = ["workload=custom", "workload._target_=bench.Step", "device=cpu", *ONCE]
SCRIPT = """
import time, torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000
    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(3)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(Rows(), num_workers=1):
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    loss.item()
"""


def test_a_revisions_causes_in_every_medium_and_the_gate(command):
    Path("bench.py").write_text(STEP)
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in ("init -qb main", "add -A", "commit -qm first"):
        subprocess.run(["git", *who, *words.split()], check=True)
    Path("bench.py").write_text("# It moves every line.\n" + STEP + FAULTS)
    done = command("why", *CLASS, "env.revision=main,worktree", "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stderr
    assert "it grows by 1 MiB with every step" in " ".join(done.stdout.split())

    causes = mlbench.load_causes("out")
    assert list(causes)[:11] == [
        *["point", "kind", "file", "line", "function", "baseline", "value"],
        *["change", "change_low", "change_high", "rank"],
    ]
    first = causes[causes["rank"] == 1].set_index("kind")
    assert list(first.loc["memory", ["file", "line", "function"]]) == ["bench.py", 17, "Step.step"]
    assert list(first.loc["host_reads", ["line", "baseline", "value"]]) == [18, 0, 2]
    assert list(first.loc["setting", ["function", "line"]]) == ["deterministic algorithms", 19]

    page = Path("out/report.html").read_text()
    assert "`&lt;b&gt;`" in page and "A plot: Causes" in page
    failed = command("report", "out", "--max-new-host-reads", 0, "--format", "md")
    assert (
        failed.returncode == 1
        and "2 new host reads a step is above 0, at bench.py:18" in failed.stderr
    )
    assert '"`<b>`") ``' in failed.stdout
    assert command("report", "out", "--max-new-host-reads", 2).returncode == 0


def test_one_point_has_the_parts_of_its_peak(command):
    Path("bench.py").write_text(STEP)
    done = command("why", *CLASS, "hydra.sweep.dir=out")
    assert "(weights 1.00, gradients 1.00, optimizer state 2.00, activations 0.500" in done.stdout
    causes = mlbench.load_causes("out")
    assert "host_reads" not in set(causes.kind)  # Adam's counter would be on the host
    assert causes.query("kind == 'time'").value.sum() <= mlbench.load("out").step_ms[0]


def test_a_sweep_that_counted_no_host_reads_never_passes(simulate, command):
    folder = simulate("+sweep.ms=10,10").folder
    done = command("report", folder, "--max-new-host-reads", 0)
    assert done.returncode == 3 and "mlbench why" in done.stdout


def test_a_script_is_watched_with_its_loaders_workers(command):
    Path("train.py").write_text(SCRIPT)
    done = command("why", *ONCE, "hydra.sweep.dir=out", "--", "train.py")
    assert done.returncode == 0, done.stderr
    causes = mlbench.load_causes("out")
    assert "loader's workers" in causes.query("kind == 'time' and line == 7").note.item()
    assert causes.query("kind == 'host_reads'")[["line", "value"]].values.tolist() == [[15, 1]]
