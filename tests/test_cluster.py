import json
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
from conftest import QUICK, custom
from test_faults import gone, wait_for

import mlbench
from mlbench import cluster
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request

pytest.importorskip("submitit")
LOCAL = ["hydra/launcher=submitit_local", "hydra.sweep.dir=out", "-m"]


def test_each_local_job_times_its_own_copy_of_the_baseline(cli, tmp_path):
    done = cli(*custom("Spin"), "+sweep.ms=20,30", "measure.seconds=3", *LOCAL)
    assert done.returncode == 0, done.stderr
    rows = mlbench.load(tmp_path / "out")
    assert (
        rows.ratio[1] == pytest.approx(1.5, abs=0.05) and (tmp_path / "out/summary.csv").is_file()
    )
    own, other = (
        json.loads((tmp_path / "out" / p / "result.json").read_text()) for p in rows.point
    )
    pids = [{s["pid"] for s in t["sets"]} for t in (own["timing"], other["baseline"]["timing"])]
    assert not pids[0] & pids[1]


def job_of(process):
    """The job's task, once it has started its own workers' server."""
    for child in psutil.Process(process.pid).children(recursive=True):
        if "submitit.core._submit" in child.cmdline() and child.children():
            return child


def test_a_lost_job_is_a_row_and_can_be_resumed(cli, tmp_path):
    process = cli.start(*custom("Spin"), *QUICK, "+sweep.ms=2,4", *LOCAL)
    wait_for(lambda: job_of(process))
    job_of(process).kill()
    process.communicate(timeout=120)
    rows = mlbench.load(tmp_path / "out")
    assert process.returncode == 1 and list(rows.status) == ["interrupted", "ok"]
    assert "lost" in rows.reason[0]
    assert cli("resume", "out").returncode == 0
    assert list(mlbench.load(tmp_path / "out").status) == ["ok", "ok"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_local_job_ends_with_its_sweep(cli, number):
    process = cli.start(*custom("Faulty"), "+sweep.fault=hang", *LOCAL)
    wait_for(lambda: job_of(process))
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    wait_for(lambda: all(gone(child.pid) for child in family), 15)
    process.communicate()


def test_what_sbatch_refuses_is_said_plainly(cli, tmp_path):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'invalid partition: nowhere' >&2\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    cli.options["env"]["PATH"] = f"{tmp_path}:{sys.exec_prefix}/bin:/usr/bin:/bin"
    done = cli(
        *custom("Spin"), "hydra/launcher=submitit_slurm", "hydra.launcher.partition=nowhere", "-m"
    )
    assert done.returncode == 2 and "invalid partition" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("setting", "device"),
    [("gpus_per_node=1", "cuda"), ("gres=gpu:1", "cuda"), ("mem_gb=8", "cpu")],
)
def test_auto_is_the_device_that_the_jobs_ask_for(setting, device):
    grid = Grid(Request(["hydra/launcher=submitit_slurm", f"hydra.launcher.{setting}"]))
    assert cluster.device_of_jobs(grid) == device


def test_a_slurm_job_has_ended_once_it_leaves_the_queue(tmp_path, monkeypatch):
    def ended_when_squeue(does):
        (tmp_path / "squeue").write_text(f"#!/bin/sh\n{does}\n")
        (tmp_path / "squeue").chmod(0o755)
        return [queue.has_ended(job) for job in jobs]

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cluster, "_QUEUE_POLL_S", -1)
    queue = cluster._Queue(local=False)
    # Without accounting submitit never sees an end. Job 9 is on a cluster that squeue omits.
    jobs = [SimpleNamespace(job_id=name, done=lambda: False) for name in ("7_0", "7_1", "9")]
    assert ended_when_squeue("echo 7_0; echo 7_1") == [False, False, False]
    assert ended_when_squeue("exit 1") == [False, False, False]
    assert ended_when_squeue("echo 7_1") == [True, False, False]
