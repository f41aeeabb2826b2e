"""Groups of real processes, on gloo."""

import pytest
from conftest import ONCE, column, gone

import mlbench

TWO_ALONE = ["device.count=2", "+baseline.device.count=2"]
TORCHRUN_SCRIPT = """
import os, pathlib, torch, torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group

init_process_group("gloo", init_method="env://")
try:
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    assert (dist.get_rank(), dist.get_world_size()) == (rank, count)
    if rank == 0:
        torch.save(count, "start.pt")
    dist.barrier()
    assert torch.load("start.pt") == count
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(64, 4)
    loader = torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))
    while True:
        for batch in loader:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                torch.save(model.state_dict(), "best.pt")
            if rank == 2:
                raise OSError("a bad shard")
finally:
    destroy_process_group()
"""


def subject(name):
    return ["workload=custom", f"workload._target_=rank_subjects.{name}", *ONCE]


@pytest.fixture(autouse=True)
def in_the_tests_folder(request, monkeypatch):
    monkeypatch.chdir(request.path.parent)


def test_a_class_finds_its_group_and_the_ranks_stay_in_step(run, tmp_path):
    counts = ["device.count=2", "parallel=fsdp", "measure.seconds=0.5", "measure.profile=true"]
    results = one, two = run(*subject("Reducing"), *counts, output=tmp_path)
    assert column(results, "status") == ["ok", "ok"], column(results, "reason")
    assert column(results, "given") == ["ddp", "fsdp"]
    assert one.values["seen"] == "0 0 1 1 127.0.0.1"
    assert two.values["seen"] == "0 0 2 2 127.0.0.1, 1 1 2 2 127.0.0.1"
    assert two.values["addresses"] == "127.0.0.1"
    assert two.record.baseline.id == one.record.id and two.record.counts == {"samples": 8}
    assert one.values["peak_mib"] < 1 and two.values["peak_mib"] == pytest.approx(8, abs=0.1)
    assert two.values["drift_max"] == 1 and two.record.timing.every == {"save": 7}
    assert not two.record.notes
    assert len(list(tmp_path.glob("*/trace.json"))) == 2


def test_what_gloo_frees_is_not_taken_for_growth(run):
    [result] = run(*subject("Temporaries"), *TWO_ALONE, "measure.seconds=1")
    assert result.values["peak_mib"] == pytest.approx(2 + 2 + 4, abs=0.1)  # with DDP's bucket


@pytest.mark.parametrize(
    ("fault", "setting", "status", "reason"),
    [
        ("raises", "seed=0", "error", "rank 1: ValueError: a bad batch (rank_subjects.py"),
        ("dies", "seed=0", "error", "rank 1: the worker was killed by SIGSEGV"),
        ("leaves", "seed=0", "error", "rank 1: ValueError: a late reason"),
        ("hangs", "measure.timeout=3", "timeout", "rank 1: a build or a step took over 3 s"),
        ("grows", "measure.memory_gib=0.25", "oom", "rank 1: needs more than measure.memory_gib"),
    ],
)
def test_a_failed_rank_gives_its_own_reason(run, tmp_path, fault, setting, status, reason):
    pids = tmp_path / "pids"
    pids.mkdir()
    own = [f"+sweep.fault={fault}", f"+sweep.pids={pids}", setting]
    [result] = run(*subject("Faulty"), *own, *TWO_ALONE)
    assert result.values["status"] == status and result.values["reason"].startswith(reason)
    assert ("in hangs" in result.values["reason"]) == (fault == "hangs")
    assert [gone(int(file.name)) for file in pids.iterdir()] == [True, True]


def test_a_classs_own_parallel_is_left_alone(run):
    [plain] = run(*subject("OwnParallel"))
    [swept] = run(*subject("OwnParallel"), "+sweep.parallel=true", *TWO_ALONE)
    assert (plain.values["given"], plain.values["grouped"]) == ("False", False)
    assert (swept.values["given"], swept.values["grouped"]) == ("True", True)
    assert "separate copies" in swept.record.notes[0] and not plain.record.notes


@pytest.mark.slow
def test_a_script_for_torchrun_runs_as_it_is_and_changes_no_file(run, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    (project / "train.py").write_text(TORCHRUN_SCRIPT)
    (project / "best.pt").write_text("mine")
    script = ["workload=script", "workload.command=[train.py]", *ONCE]
    results = run(*script, "device.count=2,3")
    assert column(results, "status") == ["ok", "ok", "error"], column(results, "reason")
    assert results[1].record.counts == {"samples": 4} and not results[1].record.drift
    assert results[2].values["reason"].startswith("rank 2: train.py raised OSError: a bad shard")
    assert sorted(file.name for file in project.iterdir()) == ["best.pt", "train.py"]
    assert "separate copies" not in str(results[1].record.notes)
    assert (project / "best.pt").read_text() == "mine"
    [alone] = run(*script)
    assert "add device.count=1" in alone.values["reason"]


@pytest.mark.slow
def test_two_sweeps_at_once_keep_their_groups_apart(cli, tmp_path):
    met = tmp_path / "met"
    met.mkdir()
    shared = [*subject("Meeting"), *TWO_ALONE, "device=cpu", f"+sweep.folder={met}"]
    sweeps = [cli.start(*shared, f"+sweep.number={n}", "measure.timeout=120") for n in (1, 100)]
    printed = [sweep.communicate(timeout=200) for sweep in sweeps]
    assert [sweep.returncode for sweep in sweeps] == [0, 0], printed
    assert list(mlbench.load(tmp_path / "outputs")["status"]) == ["ok", "ok"]
