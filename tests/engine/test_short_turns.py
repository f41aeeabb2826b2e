"""Long steps on a CPU are stopped and continued many times, and must still read true."""

import contextlib
import os
import signal
import sys
import time

import psutil
import pytest
from conftest import column, custom, gone, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has short turns")
COUNTS = ["measure.sets=1", "measure.steps=3", "measure.warmup=1"]


def test_a_step_is_interrupted_only_while_it_computes(run):
    results = run(*custom("Timed"), "+sweep.sleep_ms=0,150", *COUNTS)
    assert min(column(results, "interruptions")) > 3
    # A hidden sleep would read short, and a pause that was counted would double the step.
    spin_ms, both_ms = (min(r.step_ms for r in one.record.timing.sets[0].rounds) for one in results)
    assert 150 <= spin_ms < 220 and 298 <= both_ms < 370
    assert column(results, "cores") == [len(os.sched_getaffinity(0))] * 2


def test_a_slow_first_step_does_not_cancel_the_warm_up(run):
    [result] = run(*custom("SlowFirst"), "measure.sets=1", "measure.seconds=5")
    assert len(result.record.startup.probe_steps_ms) > 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_stays_stopped_after_ctrl_z_and_an_end(cli, number):
    process = cli.start(*custom("Timed"), "+sweep.sleep_ms=0,1", "device=cpu", "-m")
    parent = psutil.Process(process.pid)

    def stopped_workers():
        family = parent.children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(one.status() == "stopped" for one in family) > 1 and family

    family = wait_for(stopped_workers)
    parent.suspend()
    time.sleep(0.5)
    parent.send_signal(number)
    parent.resume()
    process.communicate(timeout=120)
    wait_for(lambda: all(gone(one.pid) for one in family))
