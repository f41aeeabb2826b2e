"""Figures of the whole run: its peak, its samples, what a step holds, and the end of an epoch."""

from pathlib import Path
from textwrap import dedent

import pytest
from clocked import START
from conftest import column, custom, kinds

from mlbench.core.protocol import Card, TimeSlice
from mlbench.report.gate import FAILED, PASSED, UNDECIDED, Limits, gate
from mlbench.report.table import table

STEP_MS = 47  # of a plain turn in clocked.START
TURN = "loss_of(batch).backward(); optimizer.step()"


@pytest.fixture
def script(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script(source, *overrides, values=None):
        Path("train.py").write_text(START + dedent(source))
        swept = [f"+sweep.value={values}"] if values else []
        command = "workload.command=[train.py" + ",'{value}'" * bool(values) + "]"
        return run("workload=script", command, "measure.sets=1", *swept, *overrides)

    return script


def test_a_classs_peak_has_the_work_of_a_late_step(run):
    [result] = run(*custom("LatePeak"), "measure.sets=1", "measure.steps=150")
    assert result.values["peak_mib"] == pytest.approx(40, abs=0.1)
    assert "late_peak" in kinds(result)


def test_a_late_peak_over_the_cap_does_not_fit(run):
    late = [*custom("LatePeak"), "+sweep.mib=600", "measure.steps=150", "measure.memory_gib=0.5"]
    assert column(run(*late, "measure.sets=1"), "status") == ["oom"]


def test_memory_that_fills_up_is_read_at_the_same_step_on_both_sides(run):
    results = run(*custom("Filling"), "+sweep.ms=1,2", "measure.seconds=0.1", "measure.steps=30")
    assert results[1].values["memory_ratio"] == 1 and results[1].values["peak_mib"] > 3


def test_both_sides_run_the_same_step_numbers(simulate, fake):
    fake.build_s = 1  # so that the probes' workers go on, with the steps that each has made
    fake.step_ms = lambda worker: worker.sweep["ms"] * (1 if worker.steps < 60 else 2)
    record = simulate("+sweep.ms=50,125").results[1].record
    numbers = [
        [(one.first_step, one.steps) for each in timing.sets for one in each.rounds]
        for timing in (record.timing, record.paired_timing)
    ]
    assert numbers[0] == numbers[1]


def test_a_gpus_slice_has_a_lead_in_however_long_its_step(simulate, fake):
    fake.cards = [Card("A card", "0", 2**34)]
    simulate("device=cuda", "+sweep.ms=900")
    assert {command.lead_in for _, command in fake.log if isinstance(command, TimeSlice)} == {1}


def test_samples_are_those_of_the_timed_steps(script):
    [result] = script(
        f"""
        for batch in loader(size=400):
            {TURN}
        for batch in loader(size=64_000, batch=64):
            {TURN}
        """,
        "measure.steps=200",
        "measure.warmup=1",
    )
    rounds = result.record.timing.sets[0].rounds
    # The steps are numbered from the script's second batch.
    sizes = [8 if r.first_step + i < 49 else 64 for r in rounds for i in range(r.steps)]
    assert result.record.counts["samples"] == pytest.approx(sum(sizes) / len(sizes))
    assert result.values["epoch_s"] == pytest.approx(STEP_MS)
    assert "late_peak" not in kinds(result)


def test_an_epochs_end_beyond_the_budget_is_timed_and_its_memory_is_seen(script):
    results = script(
        f"""
        training = loader(size=8000)
        while True:
            for index, batch in enumerate(training):
                {TURN}
                if index == len(training) - 1:
                    spend(47_000 * int(sys.argv[1]))
                    torch.ones(int(sys.argv[1]) * 50 * 2**18)
        """,
        "measure.sets=2",
        values="0,1",
    )
    assert column(results, "epoch_s") == pytest.approx([STEP_MS, 2 * STEP_MS])
    row = results[1].values
    assert (row["epoch_end_ms"], row["forward_ms"], row["ratio"]) == pytest.approx((47, 32, 2))
    assert row["peak_mib"] == pytest.approx(50, abs=0.1)
    assert gate(results, [], Limits(1.05, None))[0] == FAILED


def test_ends_that_the_rounds_meet_are_weighed_by_the_true_length(script):
    source = f"""
        while True:
            for batch in loader(size=800):
                {TURN}
            for batch in loader(size=80):
                with torch.no_grad():
                    loss_of(batch)
    """
    [result] = script(source, "measure.steps=130")
    row = result.values
    assert (row["step_ms"], row["forward_ms"]) == pytest.approx((STEP_MS + 4.1, 32))


def test_what_follows_a_scripts_only_epoch_is_its_end(script):
    [result] = script(f"for batch in loader(size=8000):\n    {TURN}\nspend(47_000)\n")
    assert result.values["epoch_s"] == pytest.approx(2 * STEP_MS, rel=0.01)


@pytest.mark.slow
def test_an_end_that_cannot_be_reached_is_said_and_never_passes_the_gate(script):
    source = f"""
        while True:
            for index, batch in enumerate(loader()):
                {TURN}
            assert index == 499 or sys.argv[1] == "0"
    """
    results = script(source, "measure.sets=2", values="0,1")
    assert results[1].values["epoch_s"] is None and "unseen" in kinds(results[1])
    assert "AssertionError" in results[1].values["epoch_s_reason"]
    assert gate(results, [], Limits(1.05, None))[0] == UNDECIDED
    results[1].record.warnings.clear()
    assert gate(results, [], Limits(1.05, None))[0] == PASSED


def test_steps_of_unlike_work_get_their_counts_and_no_verdict(script):
    source = """
        maker = Slow([torch.nn.Parameter(torch.ones(1))])
        while True:
            for _ in range(int(sys.argv[1])):
                loss_of(torch.ones(8, 3)).backward()
                optimizer.step()
            maker.step()
    """
    results = script(source, values="5,20")
    assert column(results, "step_updates") == [6, 21] and results[1].values["verdict"] is None
    [said] = [line for line in table(results).failures if "no verdict" in line]
    assert "updates 20 + 1" in said and "updates 5 + 1" in said and "workload.step" in said
    assert gate(results, [], Limits(100, None))[0] == UNDECIDED
