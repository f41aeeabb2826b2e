import contextlib
import json
import re
import subprocess

import pandas as pd
import pytest
from conftest import ONCE, QUICK, custom

import mlbench


def test_a_sweep_from_the_command_line_to_its_table_and_files(cli, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    done = cli(*custom("Spin"), "-m", "+sweep.ms=2,3", "measure.seconds=0.5")
    assert done.returncode == 0, done.stderr
    [folder] = (tmp_path / "outputs").iterdir()
    rows = mlbench.load(folder)
    assert list(rows.ms) == [2, 3] and list(rows.verdict == "baseline") == [True, False]
    assert (rows.step_ms >= rows.ms).all() and (rows.second_ms >= 0.75 * rows.ms).all()
    assert (rows.samples_per_s * rows.step_ms).tolist() == pytest.approx([1000, 1000])
    assert pd.read_csv(folder / "summary.csv").ratio.tolist() == pytest.approx(rows.ratio.tolist())
    assert (folder / "report.html").is_file()
    record = json.loads((folder / rows.point[1] / "result.json").read_text())
    assert record["environment"]["git_commit"] == commit
    assert "\x1b" not in done.stdout + done.stderr and rows.verdict[1] in done.stdout


def test_each_side_has_its_own_equal_model(run):
    twin, offset = run(*custom("Linear"), "+sweep.offset=0.0,0.0,0.25", *ONCE)[1:]
    assert twin.values["drift_max"] == 0 and offset.values["drift_max"] == pytest.approx(0.25)
    orders = ("precision=fp32,bf16", "precision=bf16,fp32")
    one, other = (run(*custom("Linear"), order, *ONCE)[1].values["drift_max"] for order in orders)
    assert one == other > 0


def test_another_task_gets_no_drift(run):
    _, result = run(*custom("Linear"), "+sweep.rows=4,8", *ONCE)
    assert "drift_max" not in result.values and "rows" in result.values["drift_reason"]


def test_a_class_that_ignores_its_precision_is_reported(run):
    fp32, bf16 = run(*custom("IgnoresPrecision"), "precision=fp32,bf16", *ONCE)
    assert (
        fp32.values["status"] == "ok" and "never called precision.autocast" in bf16.values["reason"]
    )


def test_a_refusal_is_short_and_leaves_nothing(command, tmp_path):
    done = command("workload.data=absent.json", *QUICK)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert not list((tmp_path / "outputs").iterdir())


@pytest.mark.slow
def test_workers_can_be_spawned_where_forking_is_unsafe(cli, tmp_path):
    cli.options["env"]["MLBENCH_SPAWN"] = "1"
    # The cap is less than torch's import takes, which is no part of the point.
    done = cli(*custom("Holds"), *ONCE, "measure.memory_gib=0.125", "hydra.run.dir=out")
    assert done.returncode == 0 and "more than their tensors" not in done.stdout, done.stderr
    assert mlbench.load(tmp_path / "out").peak_mib[0] == pytest.approx(32, abs=0.1)


@pytest.mark.slow
def test_check_says_what_the_machine_resolves(command, tmp_path, server, monkeypatch):
    monkeypatch.setattr("mlbench.modes.check.Launcher", lambda: contextlib.nullcontext(server))
    # On a machine that seems busy, no line can fail by the clock.
    monkeypatch.setattr("mlbench.results.metrics.UNDER_LOAD", 0)
    done = command("check", "device=cpu", "device.threads=1", "measure.seconds=0.1")
    assert done.returncode == 0, done.stderr
    assert "against itself" in done.stdout and "Today this machine resolves" in done.stdout
    assert re.search(r"fp32 +[\d,.]+ GFLOP/s", done.stdout)
    for name in ("peak memory", "FLOPs", "out of memory", "precisions"):
        assert re.search(f"^passed +{name} ", done.stdout, re.MULTILINE), done.stdout
    assert len(re.findall("^(passed|undecided) +(ratio|phases) ", done.stdout, re.MULTILINE)) == 2
    assert "this device lacks tf32" in done.stdout
    (saved,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert f"attach outputs/{saved.name}" in done.stdout
    content = json.loads(saved.read_text())
    assert len(content["answers"]) == 6 and content["records"][0]["environment"]["versions"]
