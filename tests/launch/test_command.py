"""Commands as people type them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from clocked import ONE_OF_EACH, PLAIN, START
from conftest import ONCE, kinds, slow, wait_for

SAVES = START + "torch.save(1, 'last.pt')\n" + PLAIN
SPAWNS = """
import sys, torch
def train(rank):
    exec(open("train.py").read(), {})
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""
LIGHTNING = """
import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
lightning.Trainer(devices=2, accelerator="cpu", limit_val_batches=0).fit(BoringModel())
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    Path("train.py").write_text(SAVES)
    Path("last.pt").write_text("precious")
    Path("spawns.py").write_text(SPAWNS)
    Path("two.py").write_text(LIGHTNING)
    Path("run.sh").write_text(f"set -e\nexport PYTHONPATH=.\n{sys.executable} train.py | cat\n")
    before = sorted(folder.iterdir())
    yield folder
    assert sorted(folder.iterdir()) == before and Path("last.pt").read_text() == "precious"


def measure(run, words, *overrides):
    results = run("workload=script", f"workload.command={json.dumps(words)}", *ONCE, *overrides)
    assert results[-1].record.status == "ok", results[-1].record.reason
    return results[-1]


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("bash run.sh", 1),
        slow("FLAG=1 python -O -m train", 1),
        slow("accelerate launch --cpu --num_processes 1 train.py", 1),
        ("torchrun --standalone --nproc-per-node 2 train.py", 2),
        slow("python spawns.py", 2),
    ],
)
def test_a_launcher_is_measured_with_all_its_ranks(run, project, command, ranks):
    record = measure(run, command.split()).record
    assert record.timing.sets[0].rounds[-1].phases_ms == pytest.approx(ONE_OF_EACH)
    assert (record.counts, record.config["device"]["count"]) == ({"samples": 8 * ranks}, ranks)


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["overlay", "confine"])
def test_lightning_starts_its_own_second_rank(run, project, guard, needs):
    needs(guard)
    result = measure(run, ["two.py"], f"workload.guard={guard}")
    assert result.record.counts == {"samples": 2} and result.record.facts["guard"] == guard


def test_the_script_sees_the_path_and_the_variables_that_it_has_alone(run, project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.parent))
    (project.parent / "sitecustomize.py").write_text("import sys; sys.customized = True")
    looks = "import os, sys; print('SEEN', sys.customized, sys.path, sorted(os.environ.items()))\n"
    threads = "os.environ['OMP_NUM_THREADS'] = '2'\nimport torch\n"
    threads += "print('SEEN', torch.get_num_threads())\n"
    Path("train.py").write_text(looks + threads)
    alone = subprocess.check_output([sys.executable, "train.py"], text=True, env=dict(os.environ))
    Path("train.py").write_text(looks + threads + SAVES)
    log = measure(run, ["train.py"]).path.with_name("log.txt").read_text()
    assert {line for line in log.splitlines() if "SEEN" in line} == set(alone.splitlines())


@pytest.mark.parametrize("guard", ["overlay", "confine"])
def test_a_revision_answers_git_and_may_clear_an_ignored_folder(
    run, tmp_path, monkeypatch, guard, needs
):
    needs(guard)
    (root := tmp_path / "repository").mkdir()
    monkeypatch.chdir(root)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    Path("runs").mkdir()
    Path("runs/best.pt").write_text("precious")
    Path(".gitignore").write_text("runs/")
    asks = "import os, shutil; os.system('git rev-parse HEAD'); shutil.rmtree('runs')\n"
    Path("train.py").write_text(asks + "assert not os.path.exists('new.py')\n" + SAVES)
    for words in ("init -q", "add -A", "commit -qm first", "commit -qm second --allow-empty"):
        subprocess.run([*git, *words.split()], check=True)
    first = subprocess.check_output(["git", "rev-parse", "HEAD~1"], text=True)
    Path("train.py").write_text("raise SystemExit('this is the worktree')")
    Path("new.py").touch()
    result = measure(run, ["train.py"], "env.revision=HEAD~1", f"workload.guard={guard}")
    assert first in result.path.with_name("log.txt").read_text()
    assert Path("runs/best.pt").read_text() == "precious" and "revision_unused" not in kinds(result)


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGKILL])
def test_nothing_is_left_when_the_sweep_is_stopped(cli, project, tmp_path, number):
    (temp := tmp_path / "temp").mkdir()
    cli.options["cwd"] = project
    cli.options["env"] |= {"TMPDIR": str(temp)}
    Path("train.py").write_text(SAVES + "    print('STEP', flush=True); time.sleep(0.01)\n")
    words = ["+sweep.n=1,2", f"hydra.sweep.dir={tmp_path}/out", "-m", "--", "train.py", "{n}"]
    sweep = cli.start(*words)
    wait_for(lambda: sum("STEP" in log.read_text() for log in tmp_path.glob("out/*/log.txt")) == 2)
    family = psutil.Process(sweep.pid).children(recursive=True)
    sweep.send_signal(number)
    sweep.communicate()
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    assert not list(temp.iterdir())


def test_with_no_guard_available_it_refuses_and_says_why(command, monkeypatch):
    monkeypatch.setattr("mlbench.launch.runs.why_unavailable", lambda *_: "not here")
    Path("train.py").write_text("open('ran', 'w')")
    done = command("--", "train.py")
    assert done.returncode == 2 and "overlay: not here; confine: not here" in done.stderr
    assert "workload.guard=none" in done.stderr and not Path("ran").exists()
