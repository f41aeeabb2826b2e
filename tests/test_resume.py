import json
import os
import tempfile
from contextlib import ExitStack

import pytest
from conftest import custom
from filelock import FileLock

import mlbench
from mlbench.engine import host
from mlbench.errors import UserError
from mlbench.folder import open_folder


def contents(results):
    return [result.path.read_bytes() for result in results]


def edit(result, change):
    record = json.loads(result.path.read_text())
    change(record)
    result.path.write_text(json.dumps(record))


def test_pitfall_04_points_are_matched_by_config_when_the_grid_changes(run, tmp_path):
    first = run(*custom("Spin"), "+sweep.ms=2,4", output=tmp_path / "out")
    before = contents(first)
    new, *old = run(*custom("Spin"), "+sweep.ms=6,2,4", "measure.sets=4", output=tmp_path / "out")
    assert contents(old) == before
    assert new.values["baseline"] == "ms=2" and new.values["ratio"] == pytest.approx(3, rel=0.2)
    assert len(new.record["baseline"]["timing"]["sets"]) == 4
    [reseeded] = run(*custom("Spin"), "+sweep.ms=2", "seed=1", output=tmp_path / "out")
    assert reseeded.path not in [result.path for result in first]
    assert len(mlbench.load(tmp_path / "out")) == 4


def test_only_what_failed_is_measured_again(run, tmp_path):
    grid = [*custom("Faulty"), "+sweep.fault=none,until_fixed", f"+sweep.marker={tmp_path}/fixed"]
    healthy, failed = run(*grid, output=tmp_path / "out")
    before = contents([healthy])
    assert failed.values["status"] == "error"
    (tmp_path / "fixed").touch()
    healthy, repaired = run(*grid, output=tmp_path / "out")
    assert contents([healthy]) == before and repaired.values["ratio"] == pytest.approx(1, abs=0.3)


def test_an_oom_is_tried_again_only_if_its_cause_may_have_gone(run, tmp_path, monkeypatch):
    def status(*overrides, output):
        [result] = run(
            *custom("Faulty"), "+sweep.fault=large", *overrides, output=tmp_path / output
        )
        return result.values["status"], result.path.read_bytes()

    capped = status("measure.memory_gib=0.3", output="capped")
    assert capped[0] == "oom" and status("measure.memory_gib=0.3", output="capped") == capped
    assert status("measure.memory_gib=2", output="capped")[0] == "ok"
    with monkeypatch.context() as crowded:
        crowded.setattr(host, "memory", lambda: host.Memory(2**29, 2**33))
        assert status(output="shared")[0] == "oom"
    assert status(output="shared")[0] == "ok"


def test_a_changed_source_is_refused_and_nothing_is_touched(cli, tmp_path):
    source = "class Step:\n    def __init__(self, n): pass\n    def step(self): pass\n"
    (tmp_path / "mine.py").write_text(source)
    command = ["workload=custom", "workload._target_=mine.Step", "measure.seconds=0.1"]
    assert cli(*command, "+sweep.n=1", "hydra.run.dir=out").returncode == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.json")}
    (tmp_path / "mine.py").write_text(source + "# edited\n")
    done = cli(*command, "+sweep.n=2", "hydra.run.dir=out")
    assert done.returncode == 2 and "source of mine.Step has changed" in done.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.json")} == before


def test_another_version_is_named(run, tmp_path, capsys):
    [result] = run(*custom("Spin"), "+sweep.ms=1", output=tmp_path / "out")
    assert "Since this folder" not in capsys.readouterr().err
    edit(result, lambda record: record["environment"]["versions"].update(torch="1.0"))
    run(*custom("Spin"), "+sweep.ms=1,2", output=tmp_path / "out")
    assert "torch was 1.0" in " ".join(capsys.readouterr().err.split())


def test_a_damaged_record_is_set_aside_and_a_newer_one_refused(run, tmp_path):
    [result] = run(*custom("Spin"), output=tmp_path / "out")
    result.path.write_text('{"format_version": 1, "sta')
    [again] = run(*custom("Spin"), output=tmp_path / "out")
    assert again.values["status"] == "ok" and len(list(again.path.parent.glob("*.damaged-*"))) == 1
    edit(again, lambda record: record.update(format_version=99))
    with pytest.raises(UserError, match="Upgrade"):
        run(*custom("Spin"), output=tmp_path / "out")


def test_pitfall_04_sweeps_of_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        paths = {stack.enter_context(open_folder(None, [])).path for _ in range(5)}
    assert len(paths) == 5 and {path.parent for path in paths} == {tmp_path / "outputs"}


def test_a_second_writer_is_refused(cli, tmp_path):
    with open_folder(tmp_path / "out", []):
        done = cli(*custom("Spin"), "hydra.run.dir=out")
    assert done.returncode == 2 and "Another sweep is writing" in done.stderr


def test_a_users_own_summary_is_not_overwritten(run, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(UserError, match="not a sweep's"):
        run(*custom("Spin"), output=tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_a_second_sweep_on_one_device_says_so(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run(*custom("Spin"))
    assert "Another mlbench sweep" not in capsys.readouterr().err
    with FileLock(tmp_path / f"mlbench-{os.getuid()}-cpu.lock"):
        [result] = run(*custom("Spin"))
    assert "Another mlbench sweep" in capsys.readouterr().err and result.values["status"] == "ok"


def test_resume_needs_a_sweeps_folder(cli):
    done = cli("resume", ".")
    assert done.returncode == 2 and "has no sweep.json" in done.stderr
