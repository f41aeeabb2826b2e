"""What a second command measures in a used folder, on fake workers."""

import json

import pytest
from conftest import column
from fake_workers import GIB

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.protocol import Build, RunProbe, TimeSlice
from mlbench.launch import host

COUNTS = ["measure.sets=3", "measure.steps=2"]


def contents(results):
    return [result.path.read_bytes() for result in results]


def edit(result, change):
    record = json.loads(result.path.read_text())
    change(record)
    result.path.write_text(json.dumps(record))


def test_points_are_matched_by_config_when_the_grid_changes(simulate, tmp_path):
    first = simulate("+sweep.ms=2,4", *COUNTS).results
    before = contents(first)
    new, *old = simulate("+sweep.ms=6,2,4", *COUNTS, "measure.sets=4").results
    assert contents(old) == before
    assert new.values["baseline"] == "ms=2" and new.values["ratio"] == pytest.approx(3)
    assert len(new.record.baseline.timing.sets) == 4
    [reseeded] = simulate("+sweep.ms=2", "seed=1", *COUNTS).results
    assert reseeded.path not in [result.path for result in first]
    assert len(mlbench.load(tmp_path / "out")) == 4


def test_only_what_failed_is_measured_again(simulate, fake):
    fake.fail_when(lambda worker, _: worker.sweep == {"ms": 4})
    healthy, failed = simulate("+sweep.ms=2,4", *COUNTS).results
    before = contents([healthy])
    assert failed.values["status"] == "error"
    fake.heal()
    healthy, repaired = simulate("+sweep.ms=2,4", *COUNTS).results
    assert contents([healthy]) == before and repaired.values["ratio"] == pytest.approx(2)


def test_a_resume_gives_the_ratios_that_a_failed_baseline_cost(simulate, fake):
    fake.fail_when(lambda worker, _: worker.sweep == {"ms": 5})
    before = contents(simulate("+sweep.ms=5,10", *COUNTS).results[1:])
    still_failing = simulate("+sweep.ms=5,10", *COUNTS)
    assert contents(still_failing.results[1:]) == before and not still_failing.answered
    fake.heal()
    outcome = simulate("+sweep.ms=5,10", *COUNTS)
    assert column(outcome.results, "ratio") == pytest.approx([1, 2]) and outcome.answered


def test_a_baseline_that_dies_in_a_later_group_leaves_the_sweep_unfinished(simulate, fake):
    def dies(worker, command):
        last_was_probed = any(other.sweep == {"ms": 8} for other in fake.workers)
        return worker.sweep == {"ms": 1} and isinstance(command, Build) and last_was_probed

    fake.fail_when(dies)
    outcome = simulate("+sweep.ms=range(1,9)", *COUNTS)
    assert set(column(outcome.results, "status")) == {"ok"} and not outcome.answered
    fake.heal()
    outcome = simulate("+sweep.ms=range(1,9)", *COUNTS)
    assert column(outcome.results, "ratio") == pytest.approx(range(1, 9)) and outcome.answered


def test_no_ratio_is_an_answer_when_the_baseline_is_skipped(simulate, fake):
    fake.fail_when(lambda worker, _: worker.sweep == {"ms": 5}, "skipped")
    assert simulate("+sweep.ms=5,10", *COUNTS).answered
    assert "2 of 2 points are already finished" in simulate("+sweep.ms=5,10", *COUNTS).said


def test_another_baseline_is_obeyed_and_the_earlier_records_are_kept(simulate, tmp_path):
    before = contents(simulate("+sweep.ms=10,20,40", *COUNTS).results)
    outcome = simulate("+sweep.ms=10,20,40", "+baseline.ms=20", *COUNTS)
    assert column(outcome.results, "ratio") == pytest.approx([0.5, 1, 2])
    assert "3 points are measured again" in outcome.said
    kept = [path.read_bytes() for path in sorted(tmp_path.glob("out/*/result.replaced-*"))]
    assert kept == before


def test_an_interrupt_does_not_replace_whole_figures(simulate, fake):
    before = contents(simulate("+sweep.ms=10,20", *COUNTS).results)
    fake.log.clear()

    def before_command(worker, command):
        if sum(isinstance(asked, TimeSlice) for _, asked in fake.log) > 6:
            raise KeyboardInterrupt

    fake.before = before_command
    outcome = simulate("+sweep.ms=10,20", "+baseline.ms=20", *COUNTS)
    assert outcome.interrupt and contents(outcome.results) == before and not outcome.answered


def test_a_profile_or_a_lower_cap_is_a_new_question(simulate):
    assert simulate("+sweep.mib=600", *COUNTS).results[0].record.profile is None
    assert simulate("+sweep.mib=600", "measure.profile=true", *COUNTS).results[0].record.profile
    assert "already finished" in simulate("+sweep.mib=600", "measure.memory_gib=1").said
    [result] = simulate("+sweep.mib=600", "measure.memory_gib=0.5").results
    assert result.values["status"] == "oom"


def test_an_oom_is_tried_again_only_if_its_cause_may_have_gone(simulate, fake):
    def status(*overrides, output):
        fake.log.clear()
        [result] = simulate("+sweep.mib=600", *COUNTS, *overrides, output=output).results
        return result.values["status"], any(isinstance(c, RunProbe) for _, c in fake.log)

    assert status("measure.memory_gib=0.3", output="capped") == ("oom", True)
    assert status("measure.memory_gib=0.3", output="capped") == ("oom", False)
    assert status("measure.memory_gib=2", output="capped") == ("ok", True)
    fake.memory = host.Memory(GIB // 2, 8 * GIB)
    assert status(output="shared") == ("oom", True)
    fake.memory = host.Memory(8 * GIB, 8 * GIB)
    assert status(output="shared") == ("ok", True)


def test_another_version_is_named(simulate):
    first = simulate("+sweep.ms=1", *COUNTS)
    assert "Since this folder" not in first.said
    edit(first.results[0], lambda record: record["environment"]["versions"].update(torch="1.0"))
    assert "torch was 1.0" in simulate("+sweep.ms=1,2", *COUNTS).said


def test_a_damaged_record_is_set_aside_and_a_newer_one_refused(simulate):
    [result] = simulate(*COUNTS).results
    result.path.write_text('{"format_version": 1, "sta')
    [again] = simulate(*COUNTS).results
    [damaged] = again.path.parent.glob("*.damaged-*")
    assert again.values["status"] == "ok" and damaged.read_text().endswith('"sta')
    edit(again, lambda record: record.update(format_version=99))
    with pytest.raises(UserError, match="Upgrade"):
        simulate(*COUNTS)


def test_a_bug_in_the_summaries_does_not_make_a_record_damaged(simulate, monkeypatch):
    before = contents(simulate("+sweep.ms=1,2", *COUNTS).results)
    monkeypatch.setattr("mlbench.results.comparison.ratio", lambda *_: {}["planted"])
    outcome = simulate("+sweep.ms=1,2", *COUNTS)
    assert contents(outcome.results) == before and not list(outcome.folder.rglob("*.damaged-*"))
    assert "planted" in outcome.results[1].values["reason"]


def test_resume_needs_a_sweeps_folder(command):
    done = command("resume", ".")
    assert done.returncode == 2 and "has no sweep.json" in done.stderr
