import errno
import os
import signal
import time

import psutil
import pytest
from conftest import QUICK, custom

import mlbench
from mlbench import folder
from mlbench.errors import UserError


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_pitfall_03_every_fault_is_a_row_shown_when_it_happens(cli, tmp_path):
    faults = "+sweep.fault=none,raise,kill,hang,large"
    limits = ["measure.timeout=8", "measure.memory_gib=0.4", "hydra.sweep.dir=out"]
    process = cli.start(*custom("Faulty"), *QUICK, faults, *limits, "-m")
    line = next(line for line in process.stderr if "fault=raise" in line)
    assert "planted in the step" in line
    assert "interrupted" in set(mlbench.load(tmp_path / "out").status)  # the sweep is still going
    table, _ = process.communicate()
    assert process.returncode == 1
    rows = mlbench.load(tmp_path / "out")
    assert list(rows.status) == ["ok", "error", "error", "timeout", "oom"]
    assert "SIGKILL" in rows.reason[2] and "SIGKILL" in table
    record = (tmp_path / "out" / rows.point[1] / "result.json").read_text()
    assert "Traceback" in record and "subjects.py" in record


def test_each_way_to_die_names_its_cause(run):
    faults = {"constructor": "planted", "segfault": "SIGSEGV", "exit": "7", "mid_round": "SIGKILL"}
    healthy, *failed, skipped, last = run(
        *custom("Faulty"), f"+sweep.fault=none,{','.join(faults)},skip,none"
    )
    for result, cause in zip(failed, faults.values(), strict=True):
        assert result.values["status"] == "error" and cause in result.values["reason"]
        assert "step_ms" not in result.values
    assert (skipped.values["status"], skipped.values["reason"]) == ("skipped", "not here")
    assert healthy.values["sets"] == 3 and last.values["ratio"] == pytest.approx(1, abs=0.3)


def test_an_import_that_raises_is_a_row(cli, tmp_path):
    (tmp_path / "broken.py").write_text("import a_package_that_is_absent\n")
    targets = "workload._target_=broken.Train,subjects.Spin"
    done = cli("workload=custom", targets, *QUICK, "hydra.sweep.dir=out", "-m")
    rows = mlbench.load(tmp_path / "out")
    assert done.returncode == 1 and list(rows.status) == ["error", "ok"]
    assert "a_package_that_is_absent" in rows.reason[0]


def test_a_timeout_ends_the_worker_and_its_children(run, tmp_path):
    marker = tmp_path / "pids"
    [result] = run(
        *custom("Faulty"), "+sweep.fault=hang", f"+sweep.marker={marker}", "measure.timeout=3"
    )
    assert result.values["status"] == "timeout" and "measure.timeout=" in result.values["reason"]
    wait_for(lambda: all(gone(int(pid)) for pid in marker.read_text().split()), 5)


def test_pitfall_05_an_oom_row_keeps_its_size_and_has_no_figures(run):
    small, large = run(*custom("Holds"), "+sweep.more=8,900", "measure.memory_gib=0.5")
    assert (small.values["status"], large.values["status"]) == ("ok", "oom")
    assert large.labels["more"] == 900 and large.record["timing"] is None
    assert not {"step_ms", "ratio", "peak_mib"} & large.values.keys()
    assert large.record["oom"]["free_bytes"] > 0 and not large.record["oom"]["retry"]


def test_pitfall_26_only_a_failed_allocation_is_out_of_memory(run):
    impossible, other = run(*custom("Faulty"), "+sweep.fault=impossible,raise")
    assert (impossible.values["status"], other.values["status"]) == ("oom", "error")
    assert not impossible.record["oom"]["retry"]


@pytest.mark.parametrize("fault", ["raise", "mid_round"])
def test_without_their_baseline_the_others_keep_their_times(run, fault):
    baseline, other = run(*custom("Faulty"), f"+sweep.fault={fault},none")
    assert (baseline.values["status"], other.values["status"]) == ("error", "ok")
    assert other.values["step_ms"] >= 1 and other.values["sets"] == 3
    assert "ratio" not in other.values and "baseline" in other.values["ratio_reason"]


def test_a_workloads_output_goes_to_its_log(run, capfd):
    [result] = run(*custom("Faulty"), "+sweep.fault=chatty")
    assert result.values["status"] == "ok"
    log = (result.path.parent / "log.txt").read_text()
    assert "noise on stdout" in log and "noise on stderr" in log
    assert "noise" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_pitfall_04_a_stopped_sweep_keeps_its_records_and_resumes(cli, tmp_path, number):
    grid = [*custom("Spin"), *QUICK, "+sweep.ms=1,30,31,32,33,34,35", "hydra.sweep.dir=out", "-m"]
    process = cli.start(*grid)
    next(line for line in process.stderr if "[4/7]" in line)
    wait_for(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 2)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    table, said = process.communicate(timeout=30)
    wait_for(lambda: all(gone(child.pid) for child in family), 10)
    rows = mlbench.load(tmp_path / "out")
    assert list(rows.status) == ["ok"] * 4 + ["interrupted"] * 3
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "interrupted" in table and "python -m mlbench resume out" in said
    files = [tmp_path / "out" / point / "result.json" for point in rows.point[:4]]
    before = [file.read_bytes() for file in files]
    assert cli("resume", "out").returncode == 0
    rows = mlbench.load(tmp_path / "out")
    assert list(rows.status) == ["ok"] * 7 and rows.ratio.notna().all()
    assert [file.read_bytes() for file in files] == before


def test_a_full_disk_leaves_the_old_file_and_no_half_of_a_new_one(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder.write(tmp_path / "result.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        folder.write(tmp_path / "result.json", "new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("result.json", "old")
    ]


def test_a_folder_that_cannot_be_written_is_refused_early(cli, tmp_path):
    (tmp_path / "file").touch()
    done = cli(*custom("Spin"), "hydra.run.dir=file/out")
    assert done.returncode == 2 and "Cannot write" in done.stderr and "Traceback" not in done.stderr
