"""Long steps on a CPU are stopped and continued many times, and must still read true."""

import contextlib
import os
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from conftest import column, custom, gone, slow, wait_for

from mlbench.engine import short_turns
from mlbench.launch import host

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


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGKILL])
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


class Runner:
    pid, threads = 0, 2

    def __init__(self, left_s):
        self.left_s = left_s


@pytest.fixture
def side_by_side(fake, monkeypatch):
    """Runs slices of these lengths on the fake clock. Gives when each ended, and the turns."""
    waited = [0.0]

    def run(lengths_s, is_busy=lambda now: False):
        def pass_time(seconds):
            fake.neighbour_cores = 2 * is_busy(fake.now)
            fake.pass_time(seconds)

        def take_turn(runner, seconds, core):
            waited[0] += seconds / 2 * is_busy(fake.now)
            runner.left_s -= seconds / (4 if is_busy(fake.now) else 1)
            pass_time(seconds)
            ends[runner] = fake.now
            return runner.left_s < 1e-9

        monkeypatch.setattr(short_turns, "time", SimpleNamespace(sleep=pass_time))
        monkeypatch.setattr(host, "core_wait_s", lambda pid: waited[0])
        monkeypatch.setattr(host, "cpus", lambda: [0, 1])
        turns, ends = short_turns.ShortTurns(), {}
        turns.run({Runner(seconds): seconds for seconds in lengths_s}, take_turn)
        return list(ends.values()), turns

    return run


def test_a_short_and_a_long_slice_span_the_same_time(side_by_side):
    ends, turns = side_by_side([0.4, 1.2])
    assert ends == pytest.approx([1.6, 1.6], abs=0.1) and turns.held_s == 0


def test_a_burst_is_waited_out(side_by_side):
    ends, turns = side_by_side([0.5, 0.5], is_busy=lambda now: 0.3 < now < 2.3)
    assert turns.held_s == pytest.approx(2, abs=0.1) and max(ends) == pytest.approx(3, abs=0.1)


def test_a_machine_that_is_always_busy_is_waited_for_once(side_by_side):
    _, turns = side_by_side([0.5, 0.5], is_busy=lambda now: True)
    assert turns.held_s == pytest.approx(4, abs=0.1)
