"""The order of work and the rounds, on fake workers."""

import pytest
from conftest import column, kinds
from fake_workers import GIB

from mlbench.core.protocol import Build, TimeSlice
from mlbench.launch import host

COUNTS = ["measure.sets=3", "measure.steps=4"]


def test_known_steps_give_their_ratio_and_no_warning(simulate):
    results = simulate("+sweep.ms=20,30").results
    assert column(results, "step_ms") == pytest.approx([20, 30])
    assert column(results, "ratio") == pytest.approx([1, 1.5])
    assert column(results, "verdict") == ["baseline", "slower"]
    assert kinds(results[1]) == set() and results[1].record.timing.stopped_by == "interval"


def test_a_machine_that_slows_steadily_falls_on_all_alike(simulate, fake):
    fake.step_ms = lambda worker: worker.sweep["ms"] * 1.3**fake.now
    _, twin, planted = simulate("+sweep.ms=10,10,11", "measure.sets=8", "measure.steps=4").results
    assert twin.values["ratio"] == pytest.approx(1, abs=0.005)
    assert planted.values["ratio"] == pytest.approx(1.1, abs=0.005)


def test_each_round_gives_every_worker_one_turn_in_changing_order(simulate, fake):
    simulate("+sweep.ms=10,11,12", "measure.sets=8", "measure.interval=0")
    turns = [worker.sweep["ms"] for worker, command in fake.log if isinstance(command, TimeSlice)]
    rounds = [tuple(turns[i : i + 3]) for i in range(0, len(turns), 3)]
    assert all(sorted(order) == [10, 11, 12] for order in rounds) and len(set(rounds)) == 6


def test_at_most_five_points_are_alive_beside_their_baseline(simulate, fake):
    alive = []
    fake.before = lambda worker, command: alive.append(len(fake.alive()))
    results = simulate("+sweep.ms=range(10,21)", *COUNTS).results
    assert max(alive) == 6 and not fake.alive()
    assert column(results, "ratio") == pytest.approx([ms / 10 for ms in range(10, 21)])


def test_a_slow_point_does_not_take_the_rounds_of_quick_ones(simulate):
    _, quick, slow = simulate("+sweep.ms=10,20,30000", "measure.interval=0").results
    assert quick.values["rounds"] > 10 * slow.values["rounds"] and slow.values["sets"] == 2


def test_a_pair_that_does_not_fit_is_timed_loosely_and_says_so(simulate):
    _, result = simulate("+sweep.mib=4000", "+sweep.ms=4,8", *COUNTS).results
    assert (result.values["pairing"], result.values["ratio"]) == ("loose", pytest.approx(2))
    assert "loose" in kinds(result)


def test_a_point_that_fits_alone_is_never_oom(simulate, fake):
    fake.fail_when(lambda _, command: isinstance(command, Build) and len(fake.alive()) > 1, "oom")
    results = simulate("+sweep.ms=1,2,3", *COUNTS).results
    assert column(results, "status") == ["ok"] * 3 and column(results, "pairing") == ["loose"] * 3


def test_the_default_cap_comes_from_what_is_free(simulate, fake):
    fake.memory = host.Memory(GIB // 2, 8 * GIB)
    healthy, large = simulate("+sweep.mib=8,600", *COUNTS).results
    assert column([healthy, large], "status") == ["ok", "oom"]
    assert large.record.oom.free_bytes == GIB // 2 and large.record.oom.retry
    assert "Other processes held" in large.values["reason"]


@pytest.mark.parametrize("when", [object, TimeSlice], ids=["in the probe", "in mid-round"])
def test_without_their_baseline_the_others_keep_their_times(simulate, fake, when):
    fake.fail_when(lambda worker, command: worker.sweep == {"ms": 5} and isinstance(command, when))
    outcome = simulate("+sweep.ms=5,10", *COUNTS)
    baseline, other = outcome.results
    assert column([baseline, other], "status") == ["error", "ok"] and not outcome.answered
    assert (other.values["step_ms"], other.values["sets"]) == (10, 3)
    assert "ratio" not in other.values and "baseline" in other.values["ratio_reason"]


def test_a_slow_start_is_outlasted_or_flagged(simulate, fake):
    fake.step_ms = lambda worker: 12 if worker.steps <= 20 else 4
    [settled] = simulate().results
    assert settled.values["step_ms"] == pytest.approx(4) and kinds(settled) == set()
    hurry = ["measure.warmup=1", "measure.steps=20", "measure.sets=5"]
    [hasty] = simulate(*hurry, output="hasty").results
    assert "unsettled" in kinds(hasty) and "measure.warmup=" in hasty.values["warnings"]


def test_one_set_gives_no_interval(simulate):
    _, result = simulate("+sweep.ms=1,2", "measure.sets=1").results
    assert "few_rounds" in kinds(result)
    assert (result.values["ratio_low"], result.values["verdict"]) == (None, "unclear")


def test_a_neighbours_load_is_recorded(simulate, fake):
    fake.neighbour_cores = len(host.cpus())
    [result] = simulate(*COUNTS).results
    assert result.values["load_cores"] == pytest.approx(fake.neighbour_cores)
    assert result.values["under_load"] and "load" in kinds(result)


def test_an_interrupt_keeps_the_sets_timed_so_far(simulate, fake):
    def before(worker, command):
        if len({w for w, asked in fake.log if isinstance(asked, TimeSlice)}) == 3:
            raise KeyboardInterrupt

    fake.before = before
    outcome = simulate("measure.sets=5", "measure.steps=2")
    [result] = outcome.results
    assert outcome.interrupt and not fake.alive()
    assert result.values["reason"] == "stopped after 2 sets, at about 10 ms a step"


def test_a_bug_in_a_warning_does_not_cost_the_timings(simulate, monkeypatch):
    monkeypatch.setattr("mlbench.results.advice.advise", lambda record: 1 / 0)
    [result] = simulate(*COUNTS).results
    assert result.values["step_ms"] == 10 and "ZeroDivisionError" in result.values["warnings"]
