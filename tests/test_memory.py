import pytest
from conftest import custom

from mlbench.engine import capacity, host

GIB = 2**30


def peaks(results, column="peak_mib"):
    return [result.values[column] for result in results]


@pytest.mark.parametrize(("more", "expected"), [("256,64", [288, 96]), ("64,256", [96, 288])])
def test_pitfall_01_an_earlier_peak_does_not_hide_a_later_one(run, more, expected):
    results = run(*custom("Holds"), f"+sweep.more={more}", "measure.seconds=0.1", "measure.steps=1")
    assert peaks(results) == pytest.approx(expected, abs=0.1)
    pids = [one["pid"] for result in results for one in result.record["timing"]["sets"]]
    assert len(set(pids)) == 6


def test_fused_adamw_holds_four_copies_wherever_it_clears_its_gradients(run):
    results = run(*custom("FusedAdamW"), "+sweep.clears=before,after")
    assert peaks(results) == pytest.approx([64, 64], abs=0.1)
    assert peaks(results, "params") == [2048 * 2048] * 2


def test_pitfall_19_neither_drift_nor_being_the_baseline_adds_memory(run):
    with_drift = run(*custom("HoldsWithOutput"), "+sweep.tag=a,b")
    assert peaks(with_drift, "drift_max") == [0, 0]
    assert peaks(with_drift) == peaks(run(*custom("Holds"))) * 2


def test_pitfall_20_a_first_step_sets_only_the_startup_peak(run):
    [result] = run(*custom("Holds"), "+sweep.first=64")
    assert result.values["peak_mib"] == pytest.approx(32, abs=0.1)
    assert result.values["startup_peak_mib"] == pytest.approx(96, abs=0.1)


def test_pitfall_21_a_passing_tensor_counts_and_an_unknown_figure_is_null(run):
    without, with_it = run(*custom("Holds"), "+sweep.more=0,64")
    assert with_it.values["peak_mib"] - without.values["peak_mib"] == pytest.approx(64, abs=0.01)
    assert with_it.values["memory_ratio"] == pytest.approx(3, abs=0.01)
    assert with_it.values["reserved_mib"] is None and with_it.record["memory"]["reserved_method"]
    assert with_it.values["params"] is None and with_it.values["params_reason"]


def test_pitfall_22_no_memory_hook_is_active_in_a_timed_step(run):
    [result] = run(*custom("Watched"))
    assert result.values["worker"] == result.record["timing"]["sets"][0]["pid"]
    assert result.values["profiled"] is False
    memory = result.record["memory"]
    assert "profiler" in memory["method"] and "resident" in memory["process_method"]


def test_pitfall_27_the_parents_memory_is_not_the_workers(run):
    [before] = run(*custom("Holds"))
    ballast = b"x" * (300 * 2**20)
    [after] = run(*custom("Holds"))
    del ballast
    assert after.values["peak_mib"] == before.values["peak_mib"]
    assert 32 <= after.values["process_mib"] == pytest.approx(before.values["process_mib"], abs=30)


@pytest.mark.parametrize("offset", [0, 1])
def test_periodic_work_counts_in_memory_and_for_its_share_of_the_time(run, offset):
    [result] = run(*custom("Periodic"), "+sweep.every=10", f"+sweep.offset={offset}")
    assert result.values["peak_mib"] == pytest.approx(8, abs=0.1)
    assert result.values["rare_ms"] == pytest.approx(4.5, abs=1.5)
    assert result.values["step_ms"] == pytest.approx(4 + result.values["rare_ms"], abs=1)


def test_a_pair_that_does_not_fit_is_timed_loosely_and_says_so(run, monkeypatch):
    monkeypatch.setattr(capacity, "GROUP_SHARE", 0)
    _, result = run(*custom("Spin"), "+sweep.ms=4,8")
    assert result.values["pairing"] == "loose"
    assert result.values["ratio"] == pytest.approx(2, rel=0.2)
    assert "loose" in [warning["kind"] for warning in result.record["warnings"]]


def test_a_point_that_fits_alone_is_never_oom(run, tmp_path):
    results = run(*custom("SharesMemory"), f"+sweep.marker={tmp_path}/lock", "+sweep.tag=a,b,c")
    assert peaks(results, "status") == ["ok"] * 3
    assert peaks(results, "pairing") == ["loose"] * 3


def test_the_default_cap_comes_from_what_is_free(run, monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: host.Memory(GIB // 2, 8 * GIB))
    healthy, large = run(*custom("Faulty"), "+sweep.fault=none,large")
    assert (healthy.values["status"], large.values["status"]) == ("ok", "oom")
    assert large.record["oom"]["free_bytes"] == GIB // 2 and large.record["oom"]["retry"]
    assert "Other processes held" in large.values["reason"]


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
