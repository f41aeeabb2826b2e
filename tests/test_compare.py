import subprocess
import sys

import pytest
import subjects
import torch
from conftest import ONCE

import mlbench
from mlbench.core.errors import UserError

# Two classes of one name, as when a notebook's cell is edited and run again.
PROGRAM = """
import time, mlbench, torch

def version(offset):
    class Step:
        def __init__(self, rows): self.x = torch.randn(rows)
        def step(self): time.sleep(0.002)
        def output(self): return self.x + offset
    return Step

old, new = version(0), version(0.5)
options = dict(rows=3, overrides=["measure.sets=1", "measure.seconds=0.1"], quiet=True)
first = mlbench.compare([new, old], baseline=old, **options)
assert list(first.verdict == "baseline") == [False, True], first
assert abs(first.drift_max[0] - 0.5) < 1e-6
"""


@pytest.mark.slow
def test_classes_from_python_c(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_keyword_lists_are_axes(here, tmp_path):
    rows = mlbench.compare(
        subjects.Linear,
        rows=[4, 8],
        precision=["bf16", "fp32"],
        baseline={"precision": "fp32"},
        output=tmp_path,
        overrides=ONCE,
    )
    assert list(rows.rows) == [4, 4, 8, 8] and list(rows.drift_max > 0) == [True, False] * 2
    assert rows.equals(mlbench.load(tmp_path))


@pytest.mark.parametrize(
    ("workloads", "keywords", "message"),
    [
        (subjects.Spin(), {}, "takes classes"),
        ([], {}, "no class"),
        (subjects.Spin, {"ms": []}, "no values"),
        (subjects.Spin, {"ms": [torch.float16]}, "holds a dtype"),
        (subjects.Spin, {"precision": "half"}, "no precision named"),
        (subjects.Spin, {"baseline": "fp32"}, "Give columns"),
    ],
)
def test_bad_input(workloads, keywords, message):
    with pytest.raises(UserError, match=message):
        mlbench.compare(workloads, **keywords)
