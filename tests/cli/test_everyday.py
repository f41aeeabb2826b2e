"""What a user types, and what the terminal then says."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ONCE

from mlbench.cli import progress
from mlbench.cli.parser import parse
from mlbench.plan.grid import Grid
from mlbench.plan.request import ConfigFiles, Request
from mlbench.run.machines import Machines

STEP = """\
import time
now = 0.0
time.perf_counter = lambda: now
class Step:
    def step(self):
        global now
        now += 0.010
"""


def grid(line, **files):
    return Grid(Request(parse(line.split()).overrides, multirun=False, files=ConfigFiles(**files)))


@pytest.mark.parametrize("key", ["batch", "+batch", "sweep.batch", "+sweep.batch"])
def test_a_name_in_braces_is_a_sweep_key_and_a_list_is_a_sweep(key):
    made = grid(f"{key}=16,64 model=a -- train.py {{batch}} {{model}}")
    swept = [made.compose(cell)[0]["sweep"] for cell in made.cells]
    assert swept == [{"batch": 16, "model": "a"}, {"batch": 64, "model": "a"}]


def test_a_class_implies_the_custom_workload():
    made = grid("workload._target_=mine.Step")
    assert made.configs[0]["workload"] == {"_target_": "mine.Step"} and not made.configs[0]["sweep"]


@pytest.mark.parametrize("above", ["---\n", "# Mine.\n" * 99, "\ufeff"])
def test_a_config_file_loads_as_it_was_saved(tmp_path, above):
    (tmp_path / "workload").mkdir()
    text = 'workload: {_target_: mine.Step}\nmeasure: {seconds: "2.5"}\n'
    (tmp_path / "workload/mine.yaml").write_text(f"{above}# @package _global_\n{text}")
    assert grid("workload=mine", dir=str(tmp_path)).configs[0]["measure"]["seconds"] == 2.5


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("workload._target_=a.B sweep.batch=8", "write +sweep.batch="),
        ("batch_size=8 -- train.py", "no {batch_size}, so batch_size would have no effect"),
        ("seed=1 torchrun --nproc-per-node 2 -m mine", "put -- before it: seed=1 -- torchrun"),
        ("mine --lr 3", "put -- before that command"),
        ("measure.profile='true'", "because of its quotes"),
        ("-- missing.py", "There is no file missing.py"),
        ("gate -- train.py", "gate takes the one revision"),
        ("--max-ratio 1.1", "use `python -m mlbench gate`"),
    ],
)
def test_a_mistake_in_the_words_is_named_without_torch(command, monkeypatch, line, said):
    monkeypatch.setattr(Machines, "of", None)
    done = command(*line.split())
    assert done.returncode == 2 and said in done.stderr


def test_help_fits_a_screen_and_starts_with_the_questions(command):
    lines = command("--help").stdout.splitlines()
    assert len(lines) <= 24 and all("?" in line for line in lines[:5])


def test_a_point_that_cannot_run_is_told_once(command):
    Path("mine.py").write_text("class Step:\n    def step(self):\n        open('typo')\n")
    done = command("workload._target_=mine.Step", *ONCE)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("No such file") == 1 and "mlbench resume" not in done.stderr


def test_the_gate_judges_and_explains_only_what_fails(command):
    Path("mine.py").write_text(STEP)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-qb", "main"], ["add", "mine.py"], [*who, "commit", "-qm", "Start"]):
        subprocess.run(["git", *words], check=True)
    Path("mine.py").write_text(STEP.replace("0.010", "0.015"))
    keys = [
        "workload._target_=mine.Step",
        "measure.sets=2",
        "measure.steps=4",
        "measure.seconds=.1",
    ]

    def is_explained():
        return 'explanation":{' in "".join(
            path.read_text().replace(" ", "") for path in latest().glob("*/result.json")
        )

    def latest():
        return max(Path("outputs").iterdir(), key=os.path.getmtime)

    passed = command("gate", "main", "--max-ratio", "2", *keys)
    assert passed.returncode == 0 and not is_explained(), passed.stderr
    failed = command("gate", "main", "--format", "md", *keys)
    assert failed.returncode == 1 and is_explained()
    assert failed.stdout.startswith("**Failed:** revision=worktree: ratio 1.50")
    assert "python -m mlbench gate main --format md workload" in failed.stdout
    assert ", torch 2." in failed.stdout
    assert str(latest()) in command("report").stderr


def test_a_log_is_never_silent_for_long(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SILENCE_S", 0.01)
    with progress.TerminalProgress() as shown:
        shown.update("building", None)
        deadline = time.monotonic() + 60
        while "building" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
