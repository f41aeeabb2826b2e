import pytest
from report_support import point, saved_results

from mlbench.results.advice import advise
from mlbench.results.metrics import metrics
from mlbench.results.schema import GpuState


@pytest.fixture
def quiet(tmp_path):
    """A record with nothing to warn of: 4 sets of 4 rounds, at 20 ms against 10 ms."""
    slow = point({"ms": 20}, [2] * 4, rounds=4, phases=())
    record = saved_results(tmp_path, point({"ms": 10}), slow)[1].record
    record.environment.threads = 2
    return record


def said(record):
    return {advice.kind: advice.text for advice in advise(record)}


def test_a_clean_record_gets_no_warning(quiet):
    assert said(quiet) == {}


def test_a_warm_up_shorter_than_the_probe_needed_is_flagged(quiet):
    quiet.startup.probe_steps_ms = [20.0] * 20 + [10.0] * 12
    assert "measure.warmup=22" in said(quiet)["unsettled"]


def test_a_step_that_is_still_speeding_up_is_flagged(tmp_path):
    falling = point({"ms": 20}, [2] * 4, rounds=9, phases=())
    record = saved_results(tmp_path, point({"ms": 10}), falling)[1].record
    for one in record.timing.sets:
        for index, timed in enumerate(one.rounds):
            timed.step_ms = 30 * 1.5 ** (-index / 8)
    assert "1.50× as long as its last ones. Try measure.warmup=72." in said(record)["unsettled"]


def test_recompiling_is_flagged(quiet):
    quiet.timing.sets[2].recompiled = 3
    assert "3 new graphs" in said(quiet)["recompiled"]


def test_one_set_gives_no_interval(quiet):
    del quiet.timing.sets[1:], quiet.baseline.timing.sets[1:]
    assert "4 in 1 set, which is no interval" in said(quiet)["few_rounds"]


def test_loose_pairing_is_flagged(quiet):
    quiet.timing.pairing = "loose"
    assert "this point (8 MiB)" in said(quiet)["loose"]


def test_phases_that_leave_a_gap_are_flagged(quiet):
    quiet.timing.sets[0].rounds[0].phases_ms = {"forward": 19.0}
    assert said(quiet) == {}
    quiet.timing.sets[0].rounds[0].phases_ms = {"forward": 15.0}
    assert "add up to 75%" in said(quiet)["phases"]


def test_a_periodic_phase_that_never_ran_is_flagged(quiet):
    quiet.timing.every = {"log": 50}
    assert "'log' did not run within 50" in said(quiet)["periodic"]


def test_growing_memory_is_flagged(quiet):
    quiet.memory.growth_bytes = 2**20
    assert "grows by 1 MiB" in said(quiet)["growth"]


def test_more_threads_than_the_quota_matter_only_on_the_host(quiet):
    quiet.environment.threads, quiet.environment.cpu_quota = 16, 2.5
    assert "device.threads=2." in said(quiet)["quota"]
    quiet.config["device"]["type"] = "cuda"
    assert said(quiet) == {}


def test_half_precision_without_hardware(quiet):
    quiet.environment.cpu_has = {"bf16": False, "fp16": True}
    quiet.config["precision"]["autocast"] = "fp16"
    assert said(quiet) == {}
    quiet.config["optimizer"] = {"computes_in": "bf16"}
    assert "not the update rule's own cost" in said(quiet)["slow_half"]
    quiet.config["precision"]["autocast"] = "bf16"
    assert "no bf16 hardware" in said(quiet)["slow_half"]


def test_other_users_and_throttling_on_the_gpu(quiet):
    quiet.timing.sets[0].gpu = GpuState(other_processes=None, throttled=None)
    assert said(quiet) == {}
    quiet.timing.sets[1].gpu = GpuState(other_processes=2, throttled=["heat"])
    assert "2 other processes" in said(quiet)["gpu_shared"]
    assert "(heat) in 1 of 2 sets" in said(quiet)["gpu_throttled"]


def test_the_share_of_the_peak_follows_the_card(quiet):
    quiet.flops.flops = 30.3e12 * 0.02 / 2
    quiet.environment.gpu = "NVIDIA L4"
    assert metrics(quiet)["utilization_pct"] == pytest.approx(50) and said(quiet) == {}
    quiet.flops.flops *= 3
    assert "150%" in said(quiet)["over_peak"]
    quiet.environment.gpu = "NVIDIA L40"
    assert "utilization_pct" not in metrics(quiet) and "L40" in metrics(quiet)["utilization_reason"]
