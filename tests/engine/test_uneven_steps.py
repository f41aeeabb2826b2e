"""Steps that are slow now and then, that wait for a loader, or that have no steady time."""

import math
import random

import pytest
from conftest import column, custom, kinds

import mlbench
from mlbench.core.protocol import TimeSlice
from mlbench.report.gate import UNDECIDED, Limits, gate


def against_steady(simulate, fake, step_ms, *overrides):
    """The row of a step that takes `step_ms(n)` on its n-th call, against a steady 25 ms."""
    fake.step_ms = lambda worker: step_ms(worker.steps) if worker.sweep["odd"] else 25
    return simulate("+sweep.odd=false,true", *overrides).results[1]


@pytest.mark.parametrize("period", [2, 3, 7, 10, 25, 100])
@pytest.mark.parametrize("phase", [0, 1])
def test_regular_slow_steps_count_for_their_share(simulate, fake, period, phase):
    row = against_steady(simulate, fake, lambda n: 20 + 18 * period * (n % period == phase)).values
    assert (row["step_ms"], row["ratio"]) == pytest.approx((38, 1.52), rel=0.01)
    assert row["verdict"] == "slower" and (period == 2 or row["step_median_ms"] == 20)


@pytest.mark.parametrize("ms", [300, 600, 1200])
def test_every_tenth_of_a_long_step_is_met_at_the_default_budget(simulate, fake, ms):
    fake.step_ms = lambda worker: ms * (1 + 4 * worker.sweep["odd"] * (worker.steps % 10 == 0))
    row = simulate("+sweep.odd=false,true").results[1].values
    assert row["ratio_low"] - 1e-6 < 1.4 < row["ratio_high"] + 1e-6


def test_two_periods_at_once(simulate, fake):
    def step_ms(n):
        return 20 + 50 * (n % 10 == 0) + 1000 * (n % 100 == 0)

    assert against_steady(simulate, fake, step_ms).values["step_ms"] == pytest.approx(35, rel=0.02)


def test_a_slow_step_that_was_seen_once_leaves_the_interval_wide(simulate, fake):
    def step_ms(n):
        return 20 + 1800 * (n % 100 == 0)

    row = against_steady(simulate, fake, step_ms, "measure.seconds=5").values
    assert 100 < row["longest_run"] < 200
    assert row["ratio_low"] < 1.52 < row["ratio_high"] and row["verdict"] not in ("faster", "same")


@pytest.mark.parametrize("draw", ["slow steps", "varied batches"])
def test_seeded_draws_that_repeat_in_every_process_are_covered(simulate, fake, draw):
    rows = []
    for seed in range(8):
        rng = random.Random(seed)
        if draw == "slow steps":
            times = [200 if rng.random() < 0.1 else 20 for _ in range(5000)]
        else:
            times = [rng.uniform(16, 60) for _ in range(5000)]
        rows.append(against_steady(simulate, fake, times.__getitem__, f"seed={seed}").values)
    assert sum(row["ratio_low"] < 1.52 < row["ratio_high"] for row in rows) >= 7
    assert sum(abs(row["step_ms"] / 38 - 1) < 0.1 for row in rows) >= 7


def test_a_latency_workload_keeps_its_median_and_its_tail_sees_every_call(simulate, fake):
    result = against_steady(simulate, fake, lambda n: 2 + 18 * (n % 10 == 0), "+sweep.latency=true")
    row = result.values
    assert (row["step_ms"], row["step_p95_ms"], row["step_max_ms"]) == (2, 20, 20)
    assert (row["ratio"], row["step_mean_ms"]) == pytest.approx((2 / 25, 3.8), rel=0.01)
    assert "slow_calls" in kinds(result)


@pytest.mark.parametrize(
    ("workers", "batch_ms", "step_ms"), [(1, 300, 110), (1, 300, 280), (4, 400, 30), (2, 10, 110)]
)
def test_a_step_behind_a_loader_takes_the_loaders_pace(simulate, fake, workers, batch_ms, step_ms):
    ready = {}  # for each process, when each of its batches is there

    def loading(worker):
        if not worker.sweep["loader"]:
            return 100
        times = ready.setdefault(worker, [])
        while len(times) < worker.steps + 2 * workers:  # each prefetches two, one after the other
            earlier = times[-workers] if len(times) >= workers else 0
            times.append(max(earlier, fake.now) + batch_ms / 1000)
        return step_ms + 1000 * max(0, times[worker.steps - 1] - fake.now)

    stopped_at = {}

    def resume(worker, command):
        """While it was stopped, each batch in progress could finish, and no other begin."""
        if isinstance(command, TimeSlice) and worker in stopped_at and worker in ready:
            times, then = ready[worker], stopped_at[worker]
            for lane in range(workers):
                later = [i for i in range(lane, len(times), workers) if times[i] > then]
                for i in later[1:]:
                    times[i] = max(times[i - workers], fake.now) + batch_ms / 1000

    def step(worker):
        ms = loading(worker)
        stopped_at[worker] = fake.now + ms / 1000
        return ms

    fake.helpers, fake.step_ms, fake.before = workers, step, resume
    result = simulate("+sweep.loader=false,true").results[1]
    truth = max(step_ms, batch_ms / workers)
    assert result.values["step_ms"] == pytest.approx(truth, rel=0.05) and kinds(result) == set()


def test_a_budget_too_short_to_drain_a_loader_is_flagged(simulate, fake):
    fake.helpers, fake.build_s = 8, 3
    assert "undrained" in kinds(simulate("+sweep.ms=500").results[0])


@pytest.mark.parametrize("per_call", [0.3, 0.03])
def test_a_step_that_keeps_slowing_gets_no_verdict(simulate, fake, per_call):
    result = against_steady(simulate, fake, lambda n: 10 + per_call * n, "measure.seconds=6")
    assert result.values["verdict"] == "unclear" and "slows as it runs" in result.values["warnings"]
    assert gate([result], [], Limits(100, None))[0] == UNDECIDED


def test_two_steps_that_slow_alike_are_not_called_the_same(simulate, fake):
    fake.step_ms = lambda worker: 10 + 0.1 * worker.steps
    baseline, twin = simulate("+sweep.ms=1,1").results
    assert twin.values["verdict"] == "unclear" and "unsteady" in kinds(baseline) & kinds(twin)


def test_a_machine_that_wanders_is_not_taken_for_a_step_that_slows(simulate, fake):
    rng, level = random.Random(0), [0.0]

    def step_ms(worker):
        level[0] = 0.99 * level[0] + rng.gauss(0, 0.03)
        return 100 * math.exp(level[0] + rng.gauss(0, 0.05))

    fake.step_ms = step_ms
    for seed in range(6):
        for result in simulate("+sweep.ms=1,1", f"seed={seed}").results:
            assert not kinds(result) & {"unsteady", "unsettled"}


def test_a_long_steps_slow_start_is_left_out(simulate, fake):
    row = against_steady(simulate, fake, lambda n: 900 if n <= 4 else 300, "measure.seconds=40")
    assert row.values["step_ms"] == pytest.approx(300)


def test_the_rounds_table_adds_up_to_the_mean(simulate, fake, tmp_path):
    against_steady(simulate, fake, lambda n: 20 + 180 * (n % 10 == 0))
    rounds = mlbench.load_timings(tmp_path / "out").query("odd")
    assert (rounds.step_ms * rounds.steps).sum() / rounds.steps.sum() == pytest.approx(38, rel=0.1)


def test_real_helpers_are_seen_and_a_growing_queue_is_named(run):
    modes = "+sweep.helper=idle,awaited,bounded,unbounded,loader"
    results = run(*custom("Helped"), modes, "measure.sets=2", "measure.steps=20")
    assert [result.record.timing.helpers for result in results] == [0, 1, 1, 1, 2]
    assert ["unsteady" in kinds(result) for result in results] == [False, False, False, True, False]
    assert "queue only grows" in results[3].values["warnings"]
    assert column(results, "verdict")[3] == "unclear"


def test_a_step_that_is_still_warming_up_gets_no_verdict(simulate, fake):
    result = against_steady(simulate, fake, lambda n: 15 + 100 * math.exp(-n / 150))
    assert result.values["verdict"] == "unclear"
    assert "still warming up" in result.values["verdict_reason"]


def test_a_neighbours_bursts_leave_steady_work_steady_and_its_time_right(simulate, fake):
    def step_ms(worker):
        is_busy = fake.now % 5.3 > 2.9
        fake.neighbour_cores, worker.waited = 2 * is_busy, 0.5 * is_busy
        return worker.sweep["ms"] * (8 if is_busy else 1)

    fake.step_ms = step_ms
    for result in simulate("+sweep.ms=60,90").results:
        assert result.values["step_ms"] == pytest.approx(result.labels["ms"], rel=0.01)
        assert not kinds(result) & {"unsteady", "unsettled"}
