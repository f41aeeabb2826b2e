import contextlib
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
from conftest import ONCE, custom, gone, slow, wait_for

import mlbench
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.results.rows import read
from mlbench.run import cluster

pytest.importorskip("submitit")
LOCAL = ["hydra/launcher=submitit_local", "hydra.sweep.dir=out", "-m"]


def job_of(process):
    """The job's task, once it has started its own workers' server."""
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it may have ended since it was listed
            if "submitit.core._submit" in child.cmdline() and child.children():
                return child


@pytest.mark.slow
def test_a_job_times_its_own_baseline_and_a_lost_one_is_a_row_to_resume(cli, command, tmp_path):
    process = cli.start(*custom("Spin"), *ONCE, "+sweep.ms=2,4", *LOCAL)
    wait_for(lambda: job_of(process)).kill()
    process.communicate(timeout=300)
    lost, other = read(tmp_path / "out")[0]
    assert process.returncode == 1 and lost.values["status"] == "interrupted"
    assert "lost" in lost.values["reason"] and (tmp_path / "out/summary.csv").is_file()
    assert other.values["ratio"] > 0 and other.record.baseline.timing.sets
    assert command("resume", "out", "hydra/launcher=basic").returncode == 0
    assert list(mlbench.load(tmp_path / "out").status) == ["ok", "ok"]


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGKILL])
def test_a_local_job_ends_with_its_sweep(cli, number):
    process = cli.start(*custom("Faulty"), "+sweep.fault=hang", *LOCAL)
    wait_for(lambda: job_of(process))
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    wait_for(lambda: all(gone(child.pid) for child in family))
    process.communicate()


@pytest.mark.slow
def test_a_local_job_sees_the_users_gpu_and_sigterm_interrupts_it(cli, tmp_path):
    cli.options["env"]["CUDA_VISIBLE_DEVICES"] = "3"
    marker = tmp_path / "hanging"
    hang = ["+sweep.fault=hang", f"+sweep.marker={marker}", "hydra.launcher.gpus_per_node=1"]
    process = cli.start(*custom("Faulty"), *hang, "device=cpu", *LOCAL)
    wait_for(lambda: marker.exists() and marker.read_text())
    job = job_of(process)
    [server] = [child for child in job.children() if "python" in child.name()]
    assert server.environ()["CUDA_VISIBLE_DEVICES"] == "3"
    for member in [job, *job.children(recursive=True)]:  # as Slurm signals a whole step
        with contextlib.suppress(psutil.NoSuchProcess):
            member.terminate()
    process.communicate(timeout=300)
    [result] = read(tmp_path / "out")[0]
    assert result.values["status"] == "interrupted" and "pre-empted" in result.values["reason"]


def test_what_sbatch_refuses_is_said_plainly(command, tmp_path, monkeypatch):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'invalid partition: nowhere' >&2\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{sys.exec_prefix}/bin:/usr/bin:/bin")
    done = command(
        *custom("Spin"), "hydra/launcher=submitit_slurm", "hydra.launcher.partition=nowhere", "-m"
    )
    assert done.returncode == 2 and "invalid partition" in done.stderr
    [script] = tmp_path.glob("outputs/*/.submitit/.submission_file*")
    assert "--partition=nowhere" in script.read_text() and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("setting", "device"),
    [("gpus_per_node=1", "cuda"), ("gres=gpu:1", "cuda"), ("gres=nogpu:1", "cpu")],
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
