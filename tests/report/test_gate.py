import json

import pytest
from report_support import point, save

from mlbench.cli.report import main
from mlbench.core.errors import UserError
from mlbench.report.gate import Limits, gate

BASE = point({"v": "old"})
TIME, MEMORY = ("--max-ratio", "1.05"), ("--max-memory-ratio", "1.05")
STEADY, SLOW = [1.0, 1.01, 0.99], [1.2, 1.21, 1.19]
NOISY = [1.0, 1.2, 1.4]  # a ratio of 1.20, from 0.93 to 1.54


def new(*args, **keywords):
    return point({"v": "new"}, *args, **keywords)


@pytest.fixture
def run(tmp_path, capsys):
    def run(points, *options):
        code = main([str(save(tmp_path / "sweep", *points)), *options])
        return code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("other", "options", "code", "said"),
    [
        (new(STEADY), TIME, 0, "passed: v=new: ratio 1.00"),
        (new(SLOW), TIME, 1, "failed: v=new: ratio 1.200 (95% interval 1.176–1.225) is above 1.05"),
        (new(SLOW), ("--max-ratio", "1.17"), 1, "above 1.17"),
        (new(SLOW), ("--max-ratio", "1.18"), 3, "straddles 1.18"),
        (new(SLOW), ("--max-ratio", "1.22"), 3, "straddles 1.22"),
        (new(SLOW), ("--max-ratio", "1.23"), 0, "within 1.23"),
        (new([1, 1, 1]), ("--max-ratio", "1"), 3, "straddles 1"),
        (new([0.5, 0.5, 0.5]), ("--max-ratio", "0.8"), 0, "within 0.8"),
        (new(NOISY), TIME, 3, "undecided: v=new: ratio 1.20"),
        (new([3]), TIME, 3, "has no interval"),
        (new([0, 0, 0]), TIME, 3, "no ratio: the step is too short"),
        (new(memory=1.25), MEMORY, 1, "failed: v=new: memory ratio 1.250 is above 1.05"),
        (new(memory=1.25), ("--max-memory-ratio", "1.25"), 0, "within 1.25"),
        (new(memory=1.25), TIME, 0, "passed"),
        (new(SLOW), MEMORY, 0, "passed"),
        (new([3]), MEMORY, 0, "passed"),
        (new(NOISY, memory=2), TIME + MEMORY, 1, "memory ratio 2.000"),
    ],
)
def test_a_measured_point(run, other, options, code, said):
    result, out = run([BASE, other], *options)
    assert result == code
    assert said in out.splitlines()[-1]


@pytest.mark.parametrize("options", [TIME, MEMORY])
@pytest.mark.parametrize("status", ["error", "timeout", "interrupted", "oom"])
def test_a_point_without_metrics_never_passes(run, status, options):
    code, out = run([BASE, new(), point({"v": "x"}, status=status, reason="why")], *options)
    assert (code, out.splitlines()[-1]) == (3, f"undecided: v=x: {status}: why")


def test_a_skipped_point_does_not_count(run):
    skipped = point({"v": "x"}, status="skipped", reason="no GPU")
    assert run([BASE, skipped], *TIME)[0] == 3  # nothing is left to compare
    assert run([BASE, skipped, new()], *TIME)[0] == 0


@pytest.mark.parametrize("options", [TIME, MEMORY])
def test_nothing_to_compare_with(run, options):
    code, out = run([BASE], *options)
    assert (code, "no point was compared" in out) == (3, True)
    code, out = run([point({"v": "old"}, status="skipped", reason="no GPU"), new()], *options)
    assert (code, "the baseline has no times (skipped: no GPU)" in out) == (3, True)


def test_a_baseline_without_tensors_has_no_memory_ratio(run):
    code, out = run([point({"v": "old"}, memory=0), new()], *MEMORY)
    assert (code, "holds no tensor" in out) == (3, True)


def test_a_certain_failure_outweighs_a_doubt(run):
    code, out = run([BASE, new(SLOW), point({"v": "x"}, NOISY)], *TIME)
    assert (code, [line.split(":")[0] for line in out.splitlines()]) == (1, ["undecided", "failed"])


def test_damaged_and_missing_records_never_pass(tmp_path, capsys):
    folder = save(tmp_path / "a", BASE, new(), point({"v": "x"}))
    save(tmp_path / "b", BASE, new())
    assert main([str(tmp_path), *TIME]) == 0
    for path in sorted(folder.glob("*/result.json"), reverse=True):
        path.write_text("{")
        assert main([str(folder), *TIME]) == 3
        assert f"{path} is damaged" in capsys.readouterr().out
    for path in folder.glob("*/result.json"):
        path.unlink()
    assert main([str(folder), *TIME]) == main([str(tmp_path), *TIME]) == 3


def test_each_sweep_is_judged_against_its_own_baseline(tmp_path, capsys):
    save(tmp_path / "a", BASE, new())
    save(tmp_path / "b", BASE, new(SLOW))
    assert main([str(tmp_path), *TIME]) == 1
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].startswith("failed: b: v=new")
    assert "not paired" in err
    assert not list(tmp_path.rglob("*.html"))


def test_the_findings_stay_out_of_a_printed_table(run):
    code, out = run([BASE, new(SLOW)], *TIME, "--format", "json")
    assert (code, [row["verdict"] for row in json.loads(out)]) == (1, ["baseline", "slower"])


@pytest.mark.parametrize("limit", ["0", "-1", "nan", "inf", "5%", "1,05", ""])
def test_a_limit_is_a_positive_number(run, limit):
    with pytest.raises(UserError, match="not a ratio above 0"):
        run([BASE, new()], "--max-ratio", limit)


def test_a_wrong_path_is_bad_input(tmp_path):
    for path in (tmp_path, tmp_path / "absent", ""):
        with pytest.raises(UserError):
            main([str(path), *TIME])


@pytest.mark.parametrize(("ratio", "samples", "code"), [(0.8, 16, 1), (1.5, 64, 0)])
def test_steps_of_other_sizes_are_judged_for_each_sample(run, ratio, samples, code):
    points = [
        BASE | {"counts": {"samples": 32}},
        new([ratio] * 3) | {"counts": {"samples": samples}},
    ]
    result, out = run(points, *TIME)
    assert result == code and f"for equal samples {ratio * 32 / samples:.3f}" in out


@pytest.mark.parametrize("kind", ["unsettled", "recompiled", "undrained", "revision_unused"])
def test_a_doubt_about_either_side_never_passes(run, kind):
    doubted = {"warnings": [{"kind": kind, "text": "A doubt."}]}
    assert run([BASE | doubted, new()], *TIME)[0] == 3
    assert run([BASE, new() | doubted], *TIME)[0] == 3
    assert run([BASE, new(SLOW) | doubted], *TIME)[0] == 1


def test_a_latency_workload_is_judged_by_its_mean(simulate, fake):
    fake.step_ms = lambda worker: 10 + 50 * worker.sweep["tail"] * (worker.steps % 10 == 0)
    results = simulate("+sweep.tail=0,1", "+sweep.latency=true").results
    code, [line] = gate(results, [], Limits(1.05, None))
    assert results[1].values["ratio"] == 1 and code == 1 and "of the means 1.50" in line
