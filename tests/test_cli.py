import json
import re
import subprocess

import pandas as pd
import pytest
from conftest import QUICK, custom

import mlbench
from mlbench.report.terminal import print_table


def test_steps_of_20_and_30_ms(cli, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    done = cli(*custom("Spin"), "-m", "+sweep.ms=20,30", "measure.seconds=5")
    assert done.returncode == 0, done.stderr
    [folder] = (tmp_path / "outputs").iterdir()
    rows = mlbench.load(folder)
    assert list(rows.ms) == [20, 30] and list(rows.verdict) == ["baseline", "slower"]
    assert rows.ratio[1] == pytest.approx(1.5, abs=0.02)
    assert (rows.second_ms / rows.first_ms).tolist() == pytest.approx([3, 3], rel=0.1)
    assert (rows.samples_per_s * rows.step_ms).tolist() == pytest.approx([1000, 1000])
    assert pd.read_csv(folder / "summary.csv").ratio.tolist() == pytest.approx(rows.ratio.tolist())
    assert (folder / "report.html").is_file()
    record = json.loads((folder / rows.point[1] / "result.json").read_text())
    assert record["environment"]["git_commit"] == commit
    assert "\x1b" not in done.stdout + done.stderr and "slower" in done.stdout


def test_pitfall_07_every_spread_is_named(run, capsys):
    results = run(*custom("Spin"), "+sweep.ms=1,2")
    print_table(results)
    table = " ".join(capsys.readouterr().out.split())
    assert "±" not in table and "95% interval over 3 sets of fresh processes" in table
    record, values = results[1].record, results[1].values
    assert record["interval"]["level"] == 0.95 and values["sets"] == len(record["timing"]["sets"])
    assert values["step_q1_ms"] <= values["step_ms"] <= values["step_q3_ms"]


def test_pitfall_17_each_side_has_its_own_equal_model(run):
    twin, offset = run(*custom("Linear"), "+sweep.offset=0.0,0.0,0.25")[1:]
    assert twin.values["drift_max"] == 0 and offset.values["drift_max"] == pytest.approx(0.25)
    orders = ("precision=fp32,bf16", "precision=bf16,fp32")
    one, other = (run(*custom("Linear"), order)[1].values["drift_max"] for order in orders)
    assert one == other > 0


def test_another_task_gets_no_drift(run):
    _, result = run(*custom("Linear"), "+sweep.rows=4,8")
    assert "drift_max" not in result.values and "rows" in result.values["drift_reason"]


def test_a_class_that_ignores_its_precision_is_reported(run):
    fp32, bf16 = run(*custom("IgnoresPrecision"), "precision=fp32,bf16")
    assert (
        fp32.values["status"] == "ok" and "never called precision.autocast" in bf16.values["reason"]
    )


def test_unequal_work_is_compared_by_throughput(run, capsys):
    results = run(*custom("Spin"), "+sweep.ms=4,6", "+sweep.samples=1,3")
    assert results[3].values["throughput_ratio"] == pytest.approx(3 / results[3].values["ratio"])
    assert (results[3].values["verdict"], results[3].values["throughput_verdict"]) == (
        "slower",
        "faster",
    )
    print_table(results)
    closing = capsys.readouterr().out.split("Best throughput")[1]
    assert closing.startswith(" of the points that fit: ms=4 samples=3")


@pytest.mark.parametrize(
    "tags", ["'[bold]x','\x1b[2J'", f"{'deep/' * 40}a,{'deep/' * 40}b", f"{'x' * 150},y"]
)
def test_the_table_fits_100_columns_and_keeps_text_as_text(run, capsys, tags):
    results = run(*custom("Holds"), f"+sweep.tag={tags}", "measure.sets=1")
    print_table(results)
    table = capsys.readouterr().out
    assert max(map(len, table.splitlines())) <= 100 and "\x1b" not in table
    assert len(re.findall(r"^\S+ .* (?:baseline|unclear) .*32\.0", table, re.MULTILINE)) == 2
    assert ("[bold]x" in table) == ("[bold]x" in tags)


def test_a_refusal_is_short_and_leaves_nothing(cli, tmp_path):
    done = cli("workload.data=absent.json", *QUICK)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert not list((tmp_path / "outputs").iterdir())


def test_workers_can_be_spawned_where_forking_is_unsafe(cli, tmp_path):
    cli.options["env"]["MLBENCH_SPAWN"] = "1"
    done = cli(*custom("Holds"), *QUICK, "measure.sets=1", "hydra.run.dir=out")
    assert done.returncode == 0, done.stderr
    assert mlbench.load(tmp_path / "out").peak_mib[0] == pytest.approx(32, abs=0.1)


def test_check(cli, tmp_path):
    done = cli("check", "device=cpu", "device.threads=1", "measure.seconds=1")
    assert done.returncode == 0, done.stderr
    assert "against itself" in done.stdout and "Today this machine resolves" in done.stdout
    assert re.search(r"fp32 +[\d,.]+ GFLOP/s", done.stdout) and not list(tmp_path.iterdir())
