import signal

import psutil
import pytest
from conftest import ONCE, column, custom, gone, slow, wait_for

import mlbench
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import Request
from mlbench.run import session
from mlbench.run.progress import Progress


def test_every_fault_is_a_row_shown_when_it_happens(server, tmp_path):
    class Watcher(Progress):
        def finished(self, title, record):
            waiting[title] = list(mlbench.load(tmp_path).status).count("interrupted")

    waiting = {}
    faults = ["+sweep.fault=none,raise,kill,large", "measure.memory_gib=0.4"]
    request = Request([*custom("Faulty"), *ONCE, *faults], output=tmp_path)
    outcome = session.run(Sweep(request), Watcher(), server)
    assert column(outcome.results, "status") == ["ok", "error", "error", "oom"]
    assert waiting == {"fault=raise": 3, "fault=kill": 2, "fault=large": 1, "fault=none": 0}
    assert "subjects.py" in outcome.results[1].record.traceback and not outcome.answered


def test_each_way_to_die_names_its_cause(run):
    faults = {"constructor": "planted", "segfault": "SIGSEGV", "exit": "7", "mid_round": "SIGKILL"}
    faults["kill"] = "SIGKILL"
    healthy, *failed, skipped, last = run(
        *custom("Faulty"), f"+sweep.fault=none,{','.join(faults)},skip,none"
    )
    for result, cause in zip(failed, faults.values(), strict=True):
        assert result.values["status"] == "error" and cause in result.values["reason"]
        assert "step_ms" not in result.values
    assert (skipped.values["status"], skipped.values["reason"]) == ("skipped", "not here")
    assert healthy.values["sets"] == 3 and last.values["ratio_low"] > 0


def test_an_import_that_raises_is_a_row(command, tmp_path):
    (tmp_path / "broken.py").write_text("import a_package_that_is_absent\n")
    targets = "workload._target_=broken.Train,subjects.Spin"
    done = command("workload=custom", targets, *ONCE, "hydra.sweep.dir=out", "-m")
    rows = mlbench.load(tmp_path / "out")
    assert done.returncode == 1 and list(rows.status) == ["error", "ok"]
    assert "a_package_that_is_absent" in rows.reason[0]
    assert "a_package_that_is_absent" in done.stdout and "broken.py" in done.stderr


def test_a_timeout_ends_the_worker_and_its_children(run, tmp_path):
    marker = tmp_path / "pids"
    [result] = run(
        *custom("Faulty"), "+sweep.fault=hang", f"+sweep.marker={marker}", "measure.timeout=3"
    )
    assert result.values["status"] == "timeout" and "measure.timeout=" in result.values["reason"]
    wait_for(lambda: all(gone(int(pid)) for pid in marker.read_text().split()))


def test_an_oom_row_keeps_its_size_and_has_no_figures(run):
    small, large = run(*custom("Holds"), "+sweep.more=8,900", "measure.memory_gib=0.5", *ONCE)
    assert (small.values["status"], large.values["status"]) == ("ok", "oom")
    assert large.labels["more"] == 900 and large.record.timing is None
    assert not {"step_ms", "ratio", "peak_mib"} & large.values.keys()
    assert large.record.oom.free_bytes > 0 and not large.record.oom.retry


def test_only_a_failed_allocation_is_out_of_memory(run):
    impossible, other = run(*custom("Faulty"), "+sweep.fault=impossible,raise")
    assert (impossible.values["status"], other.values["status"]) == ("oom", "error")
    assert not impossible.record.oom.retry


def test_a_workloads_output_goes_to_its_log(run, capfd):
    [result] = run(*custom("Faulty"), "+sweep.fault=chatty")
    assert result.values["status"] == "ok"
    log = (result.path.parent / "log.txt").read_text()
    assert "noise on stdout" in log and "noise on stderr" in log
    assert "noise" not in "".join(capfd.readouterr())


WAITS = """
import os, time
class Step:
    def __init__(self, n):
        if n == 6 and not os.path.exists("go"):
            open("waiting", "w").close()
            time.sleep(600)
    def step(self): pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGTERM), slow(signal.SIGKILL)])
def test_a_stopped_sweep_keeps_its_records_and_resumes(cli, command, tmp_path, number):
    (tmp_path / "waits.py").write_text(WAITS)
    grid = ["workload=custom", "workload._target_=waits.Step", "+sweep.n=range(7)", *ONCE]
    process = cli.start(*grid, "hydra.sweep.dir=out", "-m")
    wait_for((tmp_path / "waiting").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    table, said = process.communicate(timeout=120)
    wait_for(lambda: all(gone(child.pid) for child in family))
    rows = mlbench.load(tmp_path / "out")
    assert list(rows.status) == ["ok"] * 4 + ["interrupted"] * 3
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert "interrupted" in table and "python -m mlbench resume out" in said
    files = [tmp_path / "out" / point / "result.json" for point in rows.point[:4]]
    before = [file.read_bytes() for file in files]
    (tmp_path / "go").touch()
    assert command("resume", "out").returncode == 0
    rows = mlbench.load(tmp_path / "out")
    assert list(rows.status) == ["ok"] * 7 and rows.ratio.notna().all()
    assert [file.read_bytes() for file in files] == before
