import os
import shutil
import subprocess
import sys

import pytest
from conftest import ONCE
from places import ROOT

import mlbench


@pytest.fixture(autouse=True)
def examples(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)


def test_two_versions_of_a_class_in_the_same_rounds(command, tmp_path):
    targets = "workload._target_=step_class.Train,step_class.Fused"
    done = command("workload=custom", targets, *ONCE, "-m")
    assert done.returncode == 0, done.stderr
    rows = mlbench.load(tmp_path / "outputs")
    assert list(rows._target_) == ["step_class.Train", "step_class.Fused"]
    assert list(rows.drift_max) == [0, 0] and rows.baseline[1] == "_target_=step_class.Train"
    assert rows.optimizer_ms.gt(0).all()


@pytest.mark.slow
def test_the_one_line_route_from_a_script_without_a_main_guard(tmp_path):
    example = tmp_path / "one_line.py"
    example.write_text(example.read_text().replace("seconds=2", "seconds=0.1"))  # to keep it short
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "one_line.py"], cwd=tmp_path, env=environment, check=True)
    rows = mlbench.load(tmp_path / "outputs")
    assert list(rows.status) == ["ok"] * 4 and list(rows.state_multiple) == [2, 1, 2, 1]


def test_a_users_own_config_folder(command, tmp_path):
    done = command("--config-dir", "conf", "experiment=mlp_widths", *ONCE)
    assert done.returncode == 0, done.stderr
    rows = mlbench.load(tmp_path / "outputs")
    assert list(rows.params) == [267 * width + 10 for width in (256, 512, 1024)]
    assert list(rows.verdict == "baseline") == [False, True, False]
    assert "mlp_infer" in command("--help", "--config-dir", "conf").stdout
