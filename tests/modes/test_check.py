"""Each known answer of `check` fails when its fault is planted in a real worker."""

import time

import pytest

from mlbench.core.device_kinds import KINDS
from mlbench.launch import host
from mlbench.modes import check
from mlbench.modes.check import answers
from mlbench.modes.check.answers import (
    Answer,
    flops,
    out_of_memory,
    peak,
    precisions,
    ratio_and_phases,
)
from mlbench.modes.check.sweeps import Sweeps
from mlbench.run.progress import Progress

COUNTS = ["measure.sets=3", "measure.steps=4", "measure.warmup=1", "measure.seconds=1"]


@pytest.fixture
def planted(server, tmp_path, monkeypatch):
    """Sweeps of a class from planted_faults.py, on a machine that seems quiet."""
    monkeypatch.setattr(host, "others_cpu_seconds", lambda: 0.0)

    def planted(name, *overrides):
        target = f"workload._target_=planted_faults.{name}"
        return Sweeps(server, tmp_path, ["device=cpu", target, *COUNTS, *overrides], Progress)

    return planted


def verdicts(answers):
    return [answer.verdict for answer in answers]


@pytest.mark.parametrize(
    ("name", "ratio", "phases"),
    [
        ("Queued", "passed", "passed"),
        ("NeverWaits", "failed", "passed"),
        ("PhasesOnTheHost", "passed", "failed"),
    ],
)
def test_timing_against_a_queue_that_runs_behind(planted, name, ratio, phases):
    answers = ratio_and_phases(planted(name))
    assert verdicts(answers) == [ratio, phases], answers


def test_a_miss_on_a_busy_machine_is_undecided(planted, monkeypatch):
    monkeypatch.setattr(host, "others_cpu_seconds", lambda: 1000 * time.monotonic())
    ratio, _ = ratio_and_phases(planted("NeverWaits"))
    assert ratio.verdict == "undecided" and "busy" in ratio.detail


def test_a_miss_with_no_interval_is_undecided(planted):
    answers = ratio_and_phases(planted("PhasesOnTheHost", "measure.sets=1"))
    assert verdicts(answers) == ["undecided", "undecided"]


@pytest.mark.parametrize(
    ("check", "name", "said"),
    [
        (peak, "PeakIsWhatIsLeft", "16.0 MiB; the truth is 80"),
        (flops, "MultiplyAddAsOne", "3,440,640; the truth is 6,881,280"),
        (out_of_memory, "OomUnrecognised", "ended as error"),
        (out_of_memory, "NextPointBreaks", "after an oom row"),
    ],
)
def test_an_exact_answer_fails_with_its_fault(planted, check, name, said):
    answer = check(planted(name))
    assert answer.verdict == "failed" and said in answer.detail, answer


@pytest.mark.parametrize(
    ("name", "precision", "verdict", "said"),
    [
        ("NoAutocast", "bf16", "failed", "bf16 had float32 weights and a float32 product"),
        ("NoCast", "bf16_weights", "failed", "bf16_weights had float32 weights"),
        ("RoundsFp32", "tf32", "failed", "fp32 lost bits"),
        ("LacksBf16", "bf16", "passed", "fp32 ran in their types; this device lacks bf16"),
    ],
)
def test_a_precision_must_run_in_its_type(planted, monkeypatch, name, precision, verdict, said):
    monkeypatch.setattr(
        answers, "_DTYPES", {key: answers._DTYPES[key] for key in ("fp32", precision)}
    )
    answer = precisions(planted(name))
    assert answer.verdict == verdict and said in answer.detail, answer


def test_a_gpu_gets_a_larger_step(monkeypatch, tmp_path):
    sweeps = Sweeps(None, tmp_path, [], Progress)
    sweeps.kind = KINDS["cuda"]
    monkeypatch.setattr(sweeps, "run", lambda workload, defaults: defaults)
    assert {"+sweep.width=1024", "+sweep.sequences=32"} <= set(check.measure_resolution(sweeps))


@pytest.fixture
def one_failure(monkeypatch):
    """The command with nothing to measure, and one failed answer."""
    for name in ("measure_resolution", "describe_resolution", "measure_rates", "describe_rates"):
        monkeypatch.setattr(check, name, lambda _: [])
    answers = [Answer("FLOPs", "failed", "1; the truth is 2")]
    monkeypatch.setattr("mlbench.modes.check.known_answers", lambda _: answers)
    return answers


def test_only_a_failure_exits_1(command, one_failure, tmp_path):
    done = command("check", "device=cpu", "--output", "new/a.json", "measure.seconds=1")
    assert done.returncode == 1 and "failed     FLOPs" in done.stdout
    assert "the truth is 2" in (tmp_path / "new/a.json").read_text()
    one_failure[0] = Answer("ratio", "undecided", "the machine was busy")
    assert command("check").returncode == 0


def test_a_users_file_is_never_replaced(command, one_failure, tmp_path):
    (tmp_path / "outputs").write_text("mine")
    for output in ("outputs", "outputs/a.json"):
        done = command("check", "--output", output)
        assert done.returncode == 2 and "Name a new file" in done.stderr and not done.stdout
    done = command("check")
    assert done.returncode == 1 and "warning: Cannot save" in done.stderr
    assert (tmp_path / "outputs").read_text() == "mine"


def test_checks_in_one_second_get_a_file_each(here):
    assert len({check.save(None, [], [], [], []) for _ in range(3)}) == 3
