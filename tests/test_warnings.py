import copy
import subprocess
import sys

import pytest
from conftest import custom, kinds

from mlbench import advice
from mlbench.engine import host
from mlbench.figures import figures


@pytest.fixture
def quiet(run):
    """A real record, with its times and load replaced by clean ones."""
    record = run(*custom("Spin"), "+sweep.ms=1,2", "measure.sets=4")[1].record
    record["environment"] |= {"cpus": 2, "threads": 2, "cpu_quota": None}
    for timing, ms in ((record["timing"], 2.0), (record["baseline"]["timing"], 1.0)):
        for one in timing["sets"]:
            for timed in one["rounds"]:
                timed |= {"step_ms": ms, "phases_ms": {"all": ms}, "load": 0.02}
    return record


def said(record):
    return {warning["kind"]: warning["text"] for warning in advice.advise(record)}


def test_a_clean_run_shows_none(run, quiet):
    assert said(quiet) == {}
    assert kinds(run(*custom("Untidy"), "+sweep.fault=none", "measure.sets=5")[0]) == set()


def test_pitfall_11_a_slow_start_is_outlasted_or_flagged(run):
    [settled] = run(*custom("SlowStart"), "measure.seconds=8")
    assert settled.values["step_ms"] == pytest.approx(4, rel=0.25)
    [hasty] = run(*custom("SlowStart"), "measure.warmup=1", "measure.steps=20", "measure.sets=5")
    assert "unsettled" in kinds(hasty) and "measure.warmup=" in hasty.values["warnings"]


def test_a_warm_up_shorter_than_the_probe_needed_is_flagged(quiet):
    quiet["startup"]["probe_steps_ms"] = [2.0] * 20 + [1.0] * 12
    assert "measure.warmup=22" in said(quiet)["unsettled"]


def test_pitfall_12_recompiling_while_timed_is_flagged(run):
    fixed, growing = run(
        *custom("Compiled"), "+sweep.grows=0,1", "measure.steps=1", "measure.sets=1"
    )
    assert "recompiled" not in kinds(fixed) and "recompiled" in kinds(growing)


def test_pitfall_13_every_run_compiles_cold_and_outside_the_step(run):
    for _ in range(2):
        [result] = run(*custom("Caches"), "measure.sets=1")
        assert result.record["startup"]["compile_cache"] == "cold"
        assert result.values["compile_s"] >= 0.5 and result.values["step_ms"] < 50


def test_too_few_rounds(run):
    _, result = run(*custom("Spin"), "+sweep.ms=1,2", "measure.sets=2")
    assert "few_rounds" in kinds(result)
    assert (result.values["ratio_low"], result.values["verdict"]) == (None, "unclear")


def test_a_gap_between_phases_and_a_leak(run):
    gap, leak = run(*custom("Untidy"), "+sweep.fault=gap,leak")
    assert "phases" in kinds(gap) and "growth" not in kinds(gap)
    assert "grows by 1 MiB" in leak.values["warnings"]


@pytest.mark.skipif(len(host.cpus()) > 8, reason="too many cores to fill")
def test_a_real_neighbour_is_seen(run):
    spinning = [sys.executable, "-c", "while True: pass"]
    neighbours = [subprocess.Popen(spinning) for _ in range(2 * len(host.cpus()))]
    try:
        [result] = run(*custom("Spin"), "+sweep.ms=50")
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()
    assert result.values["under_load"] and "Other processes' load" in result.values["warnings"]


def test_a_ratio_that_depends_on_load(quiet):
    even = copy.deepcopy(quiet)
    for record, own in ((quiet, 3.0), (even, 4.0)):
        for timing, ms in ((record["timing"], own), (record["baseline"]["timing"], 2.0)):
            for one in timing["sets"]:
                for timed in one["rounds"][1:3]:
                    timed |= {"step_ms": ms, "phases_ms": {}, "load": 1.0}
    assert "is 2 in quiet rounds and 1.5 in busy" in said(quiet)["load_dependent"]
    assert set(said(even)) == {"load"} and "50% of the rounds" in said(even)["load"]


def test_more_threads_than_the_quota(quiet):
    quiet["environment"] |= {"threads": 16, "cpu_quota": 2.5}
    assert "device.threads=2." in said(quiet)["quota"]


def test_half_precision_without_hardware(quiet):
    quiet["environment"]["cpu_has"] = {"bf16": False, "fp16": True}
    quiet["config"]["precision"]["autocast"] = "fp16"
    assert said(quiet) == {}
    quiet["config"]["optimizer"] = {"computes_in": "bf16"}
    assert "not the update rule's own cost" in said(quiet)["slow_half"]
    quiet["config"]["precision"]["autocast"] = "bf16"
    assert "no bf16 hardware" in said(quiet)["slow_half"]


def test_other_users_and_throttling_on_the_gpu(quiet):
    quiet["timing"]["sets"][0]["gpu"] = {"other_processes": None, "throttled": None}
    assert said(quiet) == {}
    quiet["timing"]["sets"][1]["gpu"] = {"other_processes": 2, "throttled": ["heat"]}
    assert "2 other processes" in said(quiet)["gpu_shared"]
    assert "(heat) in 1 of 2 sets" in said(quiet)["gpu_throttled"]


def test_pitfall_24_the_share_of_the_peak_follows_the_card(quiet):
    quiet["flops"] = {"flops": 30.3e12 * 0.002 / 2}
    quiet["environment"]["gpu"] = "NVIDIA L4"
    assert figures(quiet)["utilization_pct"] == pytest.approx(50) and said(quiet) == {}
    quiet["flops"]["flops"] *= 3
    assert "150%" in said(quiet)["over_peak"]
    quiet["environment"]["gpu"] = "NVIDIA L40"
    assert "utilization_pct" not in figures(quiet) and "L40" in figures(quiet)["utilization_reason"]
