"""Warnings that rest on what a real worker sees. test_advice.py has the rules themselves."""

import subprocess
import sys

import psutil
from conftest import ONCE, custom, kinds, wait_for

from mlbench.launch import host


def test_recompiling_while_timed_is_flagged(run):
    fixed, growing = run(*custom("Compiled"), "+sweep.grows=0,1", *ONCE)
    assert "recompiled" not in kinds(fixed) and "recompiled" in kinds(growing)


def test_every_run_compiles_cold_and_only_in_its_probe(run):
    for _ in range(2):
        [result] = run(*custom("Caches"), *ONCE)
        assert result.record.startup.compile_cache == "cold" and result.values["compile_s"] >= 0.1
        assert (result.path.parent / "log.txt").read_text().count("cache miss") == 1


def test_a_gap_between_phases_and_a_leak(run):
    gap, leak = run(*custom("Untidy"), "+sweep.fault=gap,leak", "measure.seconds=0.01")
    assert "phases" in kinds(gap) and "growth" not in kinds(gap)
    assert "grows by 1 MiB" in leak.values["warnings"]


def test_a_real_neighbours_processor_time_is_seen():
    before = host.others_cpu_seconds()
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        wait_for(lambda: sum(psutil.Process(neighbour.pid).cpu_times()[:2]) > 0.4)
    finally:
        neighbour.kill()
        neighbour.wait()
    assert host.others_cpu_seconds() - before > 0.3
