import psutil
import pytest
from conftest import ONCE, custom

from mlbench.launch import host
from mlbench.launch.launcher import Launch

GIB = 2**30


def peaks(results, column="peak_mib"):
    return [result.values[column] for result in results]


@pytest.mark.parametrize(("more", "expected"), [("256,64", [288, 96]), ("64,256", [96, 288])])
def test_an_earlier_peak_does_not_hide_a_later_one(run, more, expected):
    results = run(*custom("Holds"), f"+sweep.more={more}", *ONCE, "measure.sets=2")
    assert peaks(results) == pytest.approx(expected, abs=0.1)
    pids = [one.pid for result in results for one in result.record.timing.sets]
    assert len(set(pids)) == 4


def test_fused_adamw_holds_four_copies_wherever_it_clears_its_gradients(run):
    results = run(*custom("FusedAdamW"), "+sweep.clears=before,after", *ONCE)
    assert peaks(results) == pytest.approx([64, 64], abs=0.1)
    assert peaks(results, "params") == [2048 * 2048] * 2


def test_neither_drift_nor_being_the_baseline_adds_memory(run):
    with_drift = run(*custom("HoldsWithOutput"), "+sweep.tag=a,b", *ONCE)
    assert peaks(with_drift, "drift_max") == [0, 0]
    assert peaks(with_drift) == peaks(run(*custom("Holds"), *ONCE)) * 2


def test_a_first_step_sets_only_the_startup_peak(run):
    [result] = run(*custom("Holds"), "+sweep.first=64", *ONCE)
    assert result.values["peak_mib"] == pytest.approx(32, abs=0.1)
    assert result.values["startup_peak_mib"] == pytest.approx(96, abs=0.1)


def test_a_passing_tensor_counts_and_an_unknown_figure_is_null(run):
    without, with_it = run(*custom("Holds"), "+sweep.more=0,64", *ONCE)
    assert with_it.values["peak_mib"] - without.values["peak_mib"] == pytest.approx(64, abs=0.01)
    assert with_it.values["memory_ratio"] == pytest.approx(3, abs=0.01)
    assert with_it.values["reserved_mib"] is None and with_it.record.memory.reserved_method
    assert with_it.values.get("params") is None and with_it.values["params_reason"]


def test_no_memory_hook_is_active_in_a_timed_step(run):
    [result] = run(*custom("Watched"))
    assert result.values["worker"] == result.record.timing.sets[0].pid
    assert result.values["profiled"] is False
    memory = result.record.memory
    assert "profiler" in memory.method and "resident" in memory.process_method


def test_what_a_worker_inherits_is_not_counted_as_its_own(run, server):
    [result] = run(*custom("Holds"), *ONCE)
    with server.start(Launch(None, {})) as idle:
        inherited_mib = psutil.Process(idle.pid).memory_info().rss / 2**20
    assert 32 <= result.values["process_mib"] < 32 + inherited_mib / 2


@pytest.mark.parametrize("offset", [0, 1])
def test_periodic_work_counts_in_memory_and_for_its_share_of_the_time(run, offset):
    [result] = run(*custom("Periodic"), "+sweep.every=10", f"+sweep.offset={offset}")
    assert result.values["peak_mib"] == pytest.approx(8, abs=0.1)
    assert result.record.timing.every == {"rare": 10}
    assert result.values["rare_ms"] >= 4 and result.values["step_ms"] >= 8  # no spin ends early


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job",
            {
                "job/memory.max": GIB,
                "job/memory.current": GIB // 2,
                "job/memory.stat": f"inactive_file {GIB // 4}",
                "job/cpu.max": "max 100000",
                "cpu.max": "150000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": GIB // 2,
                "memory/memory.stat": f"total_inactive_file {GIB // 4}",
                "cpu,cpuacct/cpu.cfs_quota_us": 150000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(host, "_cgroups", host._cgroups.__wrapped__)
    assert host.memory() == (3 * GIB // 4, GIB)
    assert host.cpu_quota() == 1.5
