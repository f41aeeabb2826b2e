"""Where a budget's seconds go, and what a larger one adds, on fake workers."""

import json
import random
import re

import pytest
from conftest import column

from mlbench.core.protocol import Build, Configure, RunProbe
from mlbench.report.answer import answer
from mlbench.report.table import table


def builds(fake, ms):
    asked = [command for worker, command in fake.log if worker.sweep.get("ms") == ms]
    return sum(isinstance(command, Build | RunProbe) for command in asked)


def noisy(fake, noise):
    rng = random.Random(0)
    fake.step_ms = lambda worker: worker.sweep["ms"] * (1 + noise * rng.random())


@pytest.mark.parametrize("steps", ["300,300", "400,1200", "1500,1500", "400,600,800,1000,1200"])
def test_most_of_a_default_sweep_is_timed_steps_and_the_record_says_so(simulate, fake, steps):
    fake.build_s = 0.25
    results = simulate(f"+sweep.ms={steps}", "measure.interval=0").results
    assert sum(column(results, "spent_s")) == pytest.approx(fake.now)
    assert sum(column(results, "timed_s")) > 0.6 * (fake.now + 6)  # with the import of torch
    assert fake.now < 1.25 * 20 * len(results)


def test_a_costly_build_is_paid_twice_and_its_interval_allows_for_the_offset(simulate, fake):
    fake.build_s = 10
    row = simulate("+sweep.ms=300,450").results[1].values
    assert builds(fake, 300) == builds(fake, 450) == row["sets"] == 2
    assert row["ratio_high"] / row["ratio"] == pytest.approx(1.0328, abs=0.001)  # 4.30 × 1.5% ÷ 2


def test_a_probe_that_does_not_fit_beside_a_kept_worker_is_run_alone(simulate, fake):
    fake.build_s = 1
    fake.fail_when(
        lambda _, command: isinstance(command, RunProbe) and len(fake.alive()) > 1, "oom"
    )
    assert column(simulate("+sweep.ms=10,20").results, "status") == ["ok", "ok"]
    assert not fake.alive()


def test_a_sets_workers_all_start_before_any_is_asked_to_build(simulate, fake):
    alive = []
    fake.before = lambda _, command: (
        isinstance(command, Configure) and alive.append(len(fake.alive()))
    )
    simulate("+sweep.ms=1,2,3", "measure.sets=2", "measure.steps=1")
    assert alive == [1, 1, 1] + [3] * 6


def test_a_larger_budget_adds_rounds_and_the_advice_decides(simulate, fake):
    noisy(fake, 0.2)
    first = simulate("+sweep.ms=200,200", "measure.seconds=5").results
    said = " ".join(answer(first) + [result.values["warnings"] or "" for result in first])
    [advice] = re.findall(r"measure\.seconds=\d+", said)
    before = fake.now
    outcome = simulate("+sweep.ms=200,200", advice)
    for old, new in zip(first, outcome.results, strict=True):
        assert new.record.timing.sets[: old.values["sets"]] == old.record.timing.sets
        assert new.values["rounds"] > old.values["rounds"] and new.record.timing.additions == 1
    assert sum(column(outcome.results, "spent_s")) == pytest.approx(fake.now)
    assert fake.now - before < 2 * int(advice.partition("=")[2])
    assert outcome.results[1].values["verdict"] == "same"
    assert "measure." not in " ".join(answer(outcome.results))
    assert not list(outcome.folder.rglob("*.replaced-*"))
    headers = [column.header for run in table(outcome.results).columns for column in run]
    assert "99% interval" in headers and "95% interval" not in headers


def test_nothing_is_added_for_the_same_budget_or_to_a_narrow_interval(simulate, fake):
    simulate("+sweep.ms=20,30")
    for seconds in (20, 5, 100):
        assert "2 of 2" in simulate("+sweep.ms=20,30", f"measure.seconds={seconds}").said
    assert (
        "get more time"
        in simulate("+sweep.ms=20,30", "measure.seconds=21", "measure.interval=0").said
    )


def test_rounds_from_another_version_are_not_mixed(simulate, fake):
    noisy(fake, 0.5)
    [result] = simulate("+sweep.ms=200", "measure.seconds=5").results
    record = json.loads(result.path.read_text())
    record["environment"]["versions"]["torch"] = "1.0"
    result.path.write_text(json.dumps(record))
    [result] = simulate("+sweep.ms=200", "measure.seconds=10").results
    assert result.record.timing.additions == 0 and list(result.path.parent.glob("*.replaced-*"))
