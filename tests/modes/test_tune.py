"""`tune` from the request to the report, on fake workers and a fake clock."""

import contextlib
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import FAKE, Listener
from fake_workers import MIB, FakeWorker

import mlbench
from mlbench.core import protocol
from mlbench.core.errors import UserError
from mlbench.core.protocol import Columns, Failure
from mlbench.modes.tune import Tune
from mlbench.modes.tune.space import Space
from mlbench.modes.tune.state import tuning_in
from mlbench.plan.grid import Grid
from mlbench.plan.request import ConfigFiles, Request
from mlbench.results.frames import frame
from mlbench.run import session

SPACE = ["+sweep.batch=range(1,251)", "+sweep.lean=false,true", "measure.memory_gib=1"]
SMALL = ["+sweep.batch=1,2,4,8,200", "+sweep.lean=false,true", "measure.memory_gib=1"]


def size_of(sweep):
    return sweep.get("batch", sweep.get("n", 1))


def mib(sweep):
    """Under 1 GiB, 127 fit, or 255 if it is lean."""
    return 4 + size_of(sweep) * (4 if sweep.get("lean") else 8)


class Worker(FakeWorker):
    """It counts its batch, and has an output that `drift` compares."""

    def ask(self, command, poll_s=0, extra_s=0):
        planted = self.server
        if isinstance(command, protocol.Configure):
            sweep = command.config["sweep"]
            config = command.config | {"sweep": sweep | {"mib": mib(sweep)}}
            command = type(command)(**vars(command) | {"config": config})
        if isinstance(command, protocol.MeasureDrift):
            path = Path(command.path)
            if command.is_baseline:
                path.write_text(str(size_of(self.sweep)))
                return Columns({"drift_rel": 0.0})
            return planted.drift(self.sweep, int(path.read_text()))
        reply = super().ask(command)
        if isinstance(command, protocol.RunProbe):
            reply.counts, reply.has_output = planted.counts(self.sweep), planted.has_output
        planted.while_waiting()
        return reply


@pytest.fixture
def tune(fake, tmp_path, monkeypatch):
    monkeypatch.setattr("fake_workers.FakeWorker", Worker)
    fake.counts = lambda sweep: {"samples": size_of(sweep)}
    fake.has_output, fake.drift = True, lambda sweep, size: Columns({"drift_rel": 0.0})
    fake.step_ms = lambda worker: (20 + size_of(worker.sweep) / 4) * lean_factor(worker)

    def tune(*overrides):
        listener = Listener()
        request = Request([*FAKE, "measure.seconds=1", *overrides], output=tmp_path / "out")
        outcome = session.run(Tune(request), listener, fake)
        rows, table = frame(outcome.results), Tune.table(outcome.results)
        marked = {name: list(rows[rows[name]].itertuples()) for name in ("best", "largest")}
        return SimpleNamespace(
            **vars(outcome),
            **{name: found[0] if found else None for name, found in marked.items()},
            rows=rows,
            answer="\n".join([*table.answer, *table.to_paste]),
        )

    return tune


def lean_factor(worker):
    return 1.1 if worker.sweep.get("lean") else 1


def probed(fake):
    """The settings that were started as a trial or as its baseline, in order."""
    probes = [worker for worker, command in fake.log if isinstance(command, protocol.RunProbe)]
    return [(size_of(worker.sweep), worker.sweep.get("lean")) for worker in probes]


def test_it_finds_a_peak_and_the_exact_largest_on_a_machine_that_slows_down(tune, fake, command):
    def planted_ms(size):
        return 20 + size / 2 + max(0, size - 40) * 2

    fake.step_ms = lambda w: planted_ms(w.sweep["batch"]) * lean_factor(w) * (1 + fake.now / 15)
    found = tune(*SPACE)
    size = found.best.batch
    assert not found.best.lean and size / planted_ms(size) > 0.97 * 40 / planted_ms(40)
    assert (found.largest.batch, found.largest.lean) == (127, False)
    assert found.answered and len(found.rows) <= 25 and not fake.alive()
    planted = size / planted_ms(size) * planted_ms(1)
    assert found.best.throughput_ratio == pytest.approx(planted, rel=0.01)
    assert "batch=127. batch=128 does not fit." in found.answer
    paste = f"Overrides to paste: +sweep.batch={size} +sweep.lean=false"
    assert found.answer.endswith(paste)

    loaded = mlbench.load(found.folder)
    assert loaded.best.dtype == loaded.largest.dtype == "boolean"
    assert list(loaded[loaded.best].point) == [found.best.point]
    assert paste in command("report", found.folder, "--format", "text").stdout

    before = len(probed(fake))
    assert tune(*SPACE).answer == found.answer and len(probed(fake)) == before


def test_the_reported_ratio_is_from_the_second_look_and_a_lucky_winner_loses(tune, fake):
    def step_ms(worker):
        is_first_look = probed(fake).count((4, False)) == 1
        return 10 if worker.sweep["batch"] == 4 and is_first_look else 30

    fake.step_ms = step_ms
    found = tune("+sweep.batch=1,4,8", "+sweep.lean=false")
    assert (found.best.batch, found.best.throughput_ratio) == (8, pytest.approx(8))
    assert re.search(r"2\.00+× the throughput of the runner-up \(batch=4\)", found.answer)
    assert "Ties with it" not in found.answer


def test_equal_settings_are_named_as_ties_and_the_overrides_are_quoted(tune):
    found = tune('+sweep.name="a b","$(c)"', "+sweep.batch=4")
    words = shlex.split(found.answer.rpartition("Overrides to paste: ")[2])
    grid = Grid(Request([*FAKE, *words]))
    assert grid.compose(grid.cells[0])[0]["sweep"]["name"] == found.best.name
    assert "Ties with it" in found.answer and found.largest is None


def test_nothing_fits(tune):
    found = tune(*SPACE, "measure.memory_gib=0.001")
    assert found.answer.startswith("Nothing fits.") and found.answered
    assert found.best is None and list(found.rows.status) == ["oom", "oom"]


@pytest.mark.parametrize("status", ["oom", "error"])
def test_a_baseline_that_does_not_run_is_said_and_resuming_repeats_nothing_else(tune, fake, status):
    if status == "error":
        fake.fail_when(lambda w, _: w.sweep.get("batch") == 200 and not w.sweep["lean"])
    found = tune(*SMALL, "+baseline.batch=200")
    assert (found.best.batch, found.best.lean) == (200, True)
    assert "so there is no ratio to it" in found.answer and "the first that ran" in found.answer
    before = len(probed(fake))
    assert tune(*SMALL, "+baseline.batch=200").answer == found.answer
    assert probed(fake)[before:] == [(200, False)] * (status == "error")  # as a sweep retries it


def test_a_baseline_outside_the_space_cannot_win(tune):
    found = tune("+sweep.batch=1,2,4", "+baseline.batch=8")
    assert (found.best.batch, found.largest.batch) == (4, 4)
    assert found.best.throughput_ratio == pytest.approx((4 / 21) / (8 / 22))


def test_drift_is_taken_at_the_same_batch_and_rules_a_setting_out(tune, fake):
    compared = []

    def drift(sweep, size):
        compared.append((sweep["batch"], size))
        return Columns({"drift_max": 0.0, "drift_rel": 0.05 * sweep["lean"]})

    fake.drift = drift
    found = tune(*SMALL, "tune.max_drift=0.02")
    assert (found.best.batch, found.best.lean) == (8, False)
    assert compared and all(own == other for own, other in compared)
    assert "Over tune.max_drift=0.02 in drift_rel: batch=1 lean=true (0.0500)" in found.answer


def test_drift_is_taken_at_a_smaller_batch_where_the_baseline_does_not_fit(tune, fake):
    fake.drift = lambda sweep, size: Columns({"drift_rel": 0.01 * sweep["lean"]})
    found = tune(*SMALL, "tune.max_drift=0.02")
    assert (found.best.batch, found.best.lean) == (200, True)
    assert "drift_rel is 0.0100" in found.answer and "did not fit at its own size" in found.answer


def test_an_unknown_drift_never_passes_even_in_a_folder_that_had_no_limit(tune, fake):
    fake.has_output = False
    assert tune(*SMALL).best.lean
    found = tune(*SMALL, "tune.max_drift=0.5")
    assert not found.best.lean
    assert "the drift is unknown (the workload has no output() to compare" in found.answer


def test_a_latency_workload_gets_its_shortest_step_within_the_drift_limit(tune, fake):
    """`n` is no batch here, so each output is compared with the baseline's own."""
    fake.counts, fake.step_ms = lambda sweep: {"chunks": 1}, lambda worker: 10 * worker.sweep["n"]
    fake.drift = lambda sweep, size: Columns({"joint_mae": (size - sweep["n"]) / 100})
    found = tune("+sweep.n=range(12,0,-1)", "+sweep.latency=true", "tune.max_drift=0.055")
    assert found.best.n == 7 and found.largest is None
    assert "0.583× the step time of the baseline (n=12)" in found.answer


def test_a_batch_is_found_under_any_name_or_can_be_named(tune, fake):
    assert tune("+sweep.n=1,8,64,200", "measure.memory_gib=1").largest.n == 64
    fake.counts = lambda sweep: {}
    unnamed = tune("+sweep.n=1,8,64", "seed=1")
    assert unnamed.best.n == 1 and "add tune.batch=sweep.n" in unnamed.answer
    assert tune("+sweep.n=1,8,64", "seed=2", "tune.batch=n").best.n == 64


def test_it_keeps_to_its_seconds_and_goes_on_where_it_stopped(tune, fake):
    fake.build_s = 1
    found = tune(*SPACE, "tune.seconds=45")
    assert fake.now <= 45 and not found.answered and not fake.alive()
    assert "Unfinished: " in found.answer and "Measured again" in found.answer
    finished = found.rows[found.rows.status != "interrupted"]
    done, before = set(zip(finished.batch, finished.lean, strict=True)), len(probed(fake))
    resumed = tune(*SPACE, "tune.seconds=900")
    assert resumed.answered and (resumed.largest.batch, resumed.largest.lean) == (250, True)
    finalists = [
        r.labels for r in resumed.results if r.record.id in tuning_in(r.manifest).ranking[:4]
    ]
    timed_again = {(1, False), *((one["batch"], one["lean"]) for one in finalists)}
    assert done & set(probed(fake)[before:]) <= timed_again


def test_a_trial_that_runs_over_is_ended(tune, fake):
    def step_ms(worker):
        fake.while_waiting()
        return 10 if worker.sweep["batch"] == 1 else 9000

    fake.step_ms = step_ms
    found = tune("+sweep.batch=1,2", "tune.seconds=30")
    assert fake.now <= 30 and not found.answered and not fake.alive()
    assert list(mlbench.load(found.folder).status) == ["ok", "interrupted"]


def test_a_batch_too_slow_to_try_still_leaves_a_winner_that_was_measured_again(tune, fake):
    def step_ms(worker):
        fake.while_waiting()
        return 2900 if worker.sweep["batch"] == 64 else 10

    fake.step_ms = step_ms
    found = tune("+sweep.batch=1,8,64", "tune.seconds=30")
    assert fake.now <= 30 and found.best.batch == 8 and not found.answered
    assert "Measured again" in found.answer and "largest batch is not yet known" in found.answer


def test_a_lower_cap_is_searched_again(tune):
    assert tune("+sweep.batch=range(1,251)", "measure.memory_gib=1").largest.batch == 127
    assert tune("+sweep.batch=range(1,251)", "measure.memory_gib=0.5").largest.batch == 63


def test_a_winner_that_no_longer_fits_gives_way(tune, fake):
    def before(worker, command):
        if worker.sweep.get("batch") == 8 and probed(fake).count((8, None)) > 1:
            raise Failure("oom", "", on_host=True)

    fake.before = before
    found = tune("+sweep.batch=1,2,4,8")
    assert (found.best.batch, found.largest.batch) == (4, 4) and found.answered


def test_a_smaller_batch_that_ran_out_of_memory_is_not_hidden(tune, fake):
    def is_second_look(worker, command):
        return worker.sweep.get("batch") == 4 and probed(fake).count((4, None)) > 1

    fake.fail_when(is_second_look, "oom")
    found = tune("+sweep.batch=1,4,8")
    assert found.largest.batch == 8 and "batch=4 ran out of memory" in found.answer


def test_a_huge_space_is_never_listed():
    keys = [f"+sweep.{key}=range(1,5001)" for key in ("batch", "a", "b")]
    assert Space(Request([*FAKE, *keys])).count == 5000**3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+sweep.batch=4"], "nothing to search"),
        (["+sweep.batch=1,2", "tune.seconds=0"], "tune.seconds is 0"),
        (["+sweep.batch=1,2", "tune.max_drift=-1"], "a number from 0"),
        (["+sweep.batch=1,2", "tune.secnds=1"], "tune.seconds"),
        (["+sweep.batch=1,2", "tune.batch=bach"], "must name one key"),
        (["+sweep.batch=1,2", "measure.memory_gib=1,2"], "not searched"),
        (["+sweep.batch=range(1,1000000000)"], "100,000 values"),
    ],
)
def test_bad_input_is_refused(command, overrides, message):
    done = command("tune", *FAKE, *overrides)
    assert done.returncode == 2 and message in done.stderr
    assert not Path("outputs").exists()


def test_a_sweep_does_not_ignore_tunes_keys_and_no_config_has_them(tmp_path):
    with pytest.raises(UserError, match="python -m mlbench tune"):
        Grid(Request([*FAKE, "tune.seconds=5"]))
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntune: {seconds: 5}\n")
    request = Request([*FAKE, "experiment=mine", "seed=0,1"], files=ConfigFiles(str(tmp_path)))
    assert "tune.seconds has no effect" in Grid(request).warnings[0]
    assert Space(request).tune["seconds"] == 5 and "tune" not in Space(request).configs[0]


def test_the_command_resumes(tune, fake, command, monkeypatch):
    monkeypatch.setattr(session, "Launcher", lambda: contextlib.nullcontext(fake))
    monkeypatch.setattr("mlbench.report.formats.write_summaries", lambda *_: None)
    fake.build_s = 1
    done = command("tune", *FAKE, "+sweep.batch=1,8", "tune.seconds=2", "hydra.sweep.dir=out")
    assert done.returncode == 1 and "resume out" in done.stderr
    done = command("resume", "out", "tune.seconds=100", "measure.seconds=1")
    assert done.returncode == 0 and "Overrides to paste: +sweep.batch=8\n" in done.stdout


def test_a_real_class_from_python(here):
    class Held:
        def __init__(self, rows):
            import torch

            self.held = torch.empty(rows * 100 * MIB, dtype=torch.uint8)
            self.counts = {"samples": 1000**rows}

        def step(self):
            self.held[:1000].zero_()

    quick = ["device=cpu", "measure.sets=1", "measure.steps=5", "measure.seconds=0.01"]
    rows = mlbench.tune(Held, rows=range(1, 5), memory_gib=0.25, overrides=quick, quiet=True)
    assert list(rows[rows.largest].rows) == [2] == list(rows[rows.best].rows)
