"""Several ranks as the parent plans and polices them, on fake workers."""

import os
import sys
from types import SimpleNamespace

import pytest
from conftest import FAKE, column
from fake_workers import GIB, FakeWorker

from mlbench.api import make_request
from mlbench.core import protocol
from mlbench.core.errors import UserError
from mlbench.core.point import Point
from mlbench.core.protocol import Card, Rank, Slice
from mlbench.engine import capacity, nvml
from mlbench.launch.ranks import hang, merged
from mlbench.modes.estimate import Estimate
from mlbench.modes.sweep import Sweep
from mlbench.modes.tune.space import Space
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.results.schema import GpuState
from mlbench.run import machines, session
from mlbench.run.cluster import Needs, with_needs
from mlbench.run.progress import Progress
from mlbench.worker import ranks

BRIEF = ["measure.sets=2", "measure.steps=2"]


@pytest.fixture
def takes_parallel(monkeypatch):
    ask = FakeWorker.ask

    def described(worker, command, *arguments):
        if isinstance(command, protocol.DescribeClass):
            return protocol.ClassInfo(["device", "parallel"], [], True)
        return ask(worker, command, *arguments)

    monkeypatch.setattr(FakeWorker, "ask", described)


def shapes(results):
    return [(r.record.config["device"]["count"], r.record.config["parallel"]) for r in results]


def baselines(results):
    at = {result.record.id: index for index, result in enumerate(results)}
    return [r.record.baseline and at[r.record.baseline.id] for r in results]


def point_with(*overrides):
    grid = Grid(Request([*FAKE, *overrides]))
    return Point(*grid.compose(grid.cells[0]), keys=[])


@pytest.mark.usefixtures("takes_parallel")
def test_one_rank_is_one_point_and_the_baseline_of_the_rest(simulate):
    results = simulate("device.count=1,2,4", "parallel=fsdp,ddp", *BRIEF).results
    assert shapes(results) == [(1, "ddp"), (2, "fsdp"), (2, "ddp"), (4, "fsdp"), (4, "ddp")]
    assert baselines(results) == [None, 0, 0, 0, 0]


def test_a_missing_baseline_is_added_for_each_setting(simulate):
    results = simulate("device.count=2", "+sweep.ms=10,20", *BRIEF).results
    assert shapes(results) == [(1, "ddp"), (2, "ddp")] * 2
    assert baselines(results) == [None, 0, None, 2]


def test_the_users_baseline_wins(simulate):
    results = simulate("device.count=2,4", "+baseline.count=4", *BRIEF).results
    assert shapes(results) == [(2, "ddp"), (4, "ddp")] and baselines(results) == [1, None]


def test_a_step_ends_with_the_slowest_rank(simulate, fake):
    fake.step_ms = lambda worker: [10, 30, 20][worker.rank["index"]]
    results = simulate("device.count=3", *BRIEF).results
    assert column(results, "step_ms") == pytest.approx([10, 30]) and not fake.alive()


def test_periodic_work_on_one_rank_is_not_counted_again_as_the_others_wait():
    saving, waiting = Slice(10, 5, {}, {"save": [100]}, cpu_s=1), Slice(10, 15, {}, {}, cpu_s=2)
    assert merged([waiting, saving]) == Slice(10, 5, {}, {"save": [100]}, cpu_s=3)


def test_more_ranks_than_gpus_is_skipped(simulate, fake):
    fake.cards = [Card("card", f"uuid{index}", GIB) for index in range(3)]
    fake.fail_when(lambda worker, command: isinstance(command, protocol.RunProbe))
    results = simulate("device.count=2,3", "device.index=1", *BRIEF).results
    assert column(results, "status") == ["error", "error", "skipped"]
    assert results[2].values["reason"] == (
        "3 ranks need 3 cuda devices from device.index=1, and this machine has 3"
    )


def test_locks_and_footprints_cover_every_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3")
    point = point_with("device=cuda", "device.index=1", "device.count=2")
    assert machines._device_names(point) == ["cuda:5", "cuda:3"]
    card = GIB + point.device_kind.context_bytes
    footprint = capacity.footprint(point, protocol.DeviceMemory(GIB, 0, 0), 100, ranks=2)
    assert footprint == {"host": 200, "cuda:1": card, "cuda:2": card}


def test_a_ranks_card_has_the_index_local_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "7,5,3"})
    monkeypatch.setattr(ranks, "faulthandler", SimpleNamespace(register=lambda _, f: os.close(f)))
    config = point_with("device=cuda", "device.index=1", "device.count=2").config
    device = ranks.as_rank(config, Rank(1, 2, str(tmp_path), 1234))["device"]
    assert (device["index"], device["threads"]) == (1, 1)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"]) == ("5,3", "1")


def test_any_cards_trouble_is_the_groups():
    clear, unknown = GpuState(0, []), GpuState(None, None)
    assert nvml.worst_state([clear, clear]) == clear
    assert nvml.worst_state([clear, unknown]) == unknown
    assert nvml.worst_state([unknown, GpuState(2, ["heat"])]) == GpuState(2, ["heat"])


def test_a_hang_with_no_culprit_says_where_each_rank_was():
    stack = (
        "Current thread 0x1 (most recent call first):\n"
        '  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 9 in barrier\n'
        '  File "/project/train.py", line 12 in step\n'
    )
    rank, where = hang({0: stack}, [1])
    assert rank is None
    assert where.endswith("rank 0 stood at train.py, line 12, in step; rank 1 had finished.")
    assert hang({0: stack, 1: ""}, []) == (1, "It does not respond.")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["device.count=0"], "a whole number from 1"),
        (["parallel=zero3"], "one of: ddp, fsdp"),
        (["parallel=fsdp"], "Add device.count=2"),
        (["parallel=fsdp", "device.count=2"], "takes no `parallel` argument"),
    ],
)
def test_what_would_have_no_effect_is_refused(simulate, overrides, message):
    with pytest.raises(UserError, match=message):
        simulate(*overrides)


def test_parallel_stays_a_classs_own_key(simulate):
    def keys(overrides, **keywords):
        return [axis[0].key for axis in make_request(dict, None, 1, None, overrides, keywords).axes]

    assert "sweep.parallel" in keys([], parallel=["ddp", "fsdp"])
    assert "sweep.parallel" in keys(["device.count=2"], parallel=[True, False])
    assert "parallel" in keys(["device.count=2"], parallel=["ddp", "fsdp"])
    results = simulate("+sweep.parallel=1,2", "+baseline.parallel=2", *BRIEF).results
    assert baselines(results) == [1, None] and shapes(results) == [(1, None)] * 2


def test_estimate_and_tune_say_why_they_keep_to_one_rank(fake, tmp_path):
    request = Request([*FAKE, "device.count=1,2"], output=tmp_path / "out")
    one, two = session.run(Estimate(request), Progress(), fake).results
    assert (one.record.status, two.record.status) == ("ok", "skipped")
    assert "several ranks is not predicted" in two.record.reason
    with pytest.raises(UserError, match="tune searches on one device"):
        Space(request)


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ({}, {"gpus_per_node": 4}),
        ({"gpus_per_node": 8}, {"gpus_per_node": 8}),
        ({"gpus_per_task": 1}, {"gpus_per_task": 4}),
        ({"gres": "tmp:9,gpu:a100:1"}, {"gres": "tmp:9,gpu:a100:4"}),
        ({"gres": "gpu"}, {"gres": "gpu:4"}),
        (
            {"additional_parameters": {"gpus-per-node": "h100:1"}},
            {"additional_parameters": {"gpus-per-node": "h100:4"}},
        ),
    ],
)
def test_a_jobs_request_is_raised_in_the_users_own_form(given, asked):
    assert with_needs(given, Needs(gpus=4)) == {"additional_parameters": {}} | asked


def test_each_slurm_job_asks_for_its_own_ranks(fake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\ncat "$1" >> jobs\necho "Submitted batch job $$"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{sys.exec_prefix}/bin:/usr/bin:/bin")
    monkeypatch.setattr("mlbench.run.cluster._wait", lambda *_: None)
    slurm = ["hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1"]
    request = Request([*FAKE, "device.count=1,2,4", *slurm], output=tmp_path / "out")
    session.run(Sweep(request), Progress(), fake)
    lines = (tmp_path / "jobs").read_text().split()
    assert [line for line in lines if line.startswith(("--gpus", "--cpus"))] == [
        "--gpus-per-node=1",
        *("--cpus-per-task=2", "--gpus-per-node=2"),
        *("--cpus-per-task=4", "--gpus-per-node=4"),
    ]
