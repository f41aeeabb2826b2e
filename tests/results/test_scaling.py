"""The columns and sentences of several ranks, on records whose every number is known."""

import pytest
from report_support import point, saved_results

from mlbench.report import charts
from mlbench.report.table import table
from mlbench.results.advice import advise
from mlbench.results.deciding import seconds_to_decide
from mlbench.results.metrics import peak_flops

H100 = "NVIDIA H100 80GB HBM3"


def ranked(count, parallel="ddp", ratio=1.0, batch_size=8, gpu=None, spread=0.01, **how):
    """One rank's step handles `batch_size` samples and 1 GFLOP, in 10 ms times `ratio`."""
    ratios = [ratio * (1 + spread * i * (count > 1)) for i in (-1, 0, 1)]
    record = point({"batch_size": batch_size}, ratios, **how)
    record["labels"] |= {"device.count": count, "parallel": parallel}
    record["config"]["parallel"] = parallel
    record["config"]["device"] |= {"count": count, "type": "cuda" if gpu else "cpu"}
    record["environment"]["gpu"] = gpu
    if record["status"] == "ok":
        record |= {"counts": {"samples": batch_size}, "flops": {"flops": 1e9}}
    return record


def out_of_memory(count, parallel="ddp"):
    return ranked(count, parallel, status="oom", reason="it needs 9 GiB")


def headers(content):
    return [column.header for run in content.columns for column in run]


def test_rates_are_summed_and_the_efficiency_is_per_rank(tmp_path):
    one, four = (r.values for r in saved_results(tmp_path, ranked(1), ranked(4, ratio=1.25)))
    assert (one["samples_per_s"], one["scaling_efficiency"]) == (pytest.approx(800), 1)
    assert four["samples_per_s"] == pytest.approx(4 * 8 / 0.0125)
    assert (four["flops"], four["flops_per_s"]) == pytest.approx((4e9, 4e9 / 0.0125))
    assert four["throughput_ratio"] == pytest.approx(3.2, rel=1e-3)
    assert four["scaling_efficiency"] == pytest.approx(0.8, rel=1e-3)
    assert four["scaling_efficiency_low"] == pytest.approx(1 / four["ratio_high"])
    assert four["scaling_efficiency_high"] == pytest.approx(1 / four["ratio_low"])
    assert (four["verdict"], four["throughput_verdict"]) == ("slower", "faster")


def test_utilization_is_that_of_one_card(tmp_path):
    results = saved_results(tmp_path, ranked(1, gpu=H100), ranked(2, gpu=H100))
    expected = 100 * 1e11 / peak_flops(H100, "fp32")
    assert [r.values["utilization_pct"] for r in results] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("baseline", "throughput"), [(ranked(2), 2), (ranked(1, batch_size=16), 2), (ranked(4), 1)]
)
def test_another_baseline_gives_a_throughput_and_no_efficiency(tmp_path, baseline, throughput):
    results = saved_results(tmp_path, baseline, ranked(4, "fsdp"))
    values = results[1].values
    assert values["throughput_ratio"] == pytest.approx(throughput, rel=0.01)
    assert values["scaling_efficiency"] is values["scaling_efficiency_low"] is None
    assert "same point on one rank" in " ".join(table(results).failures)


def test_a_sweep_without_ranks_says_nothing_of_them(tmp_path):
    results = saved_results(tmp_path, point({"a": 1}), point({"a": 2}, (2, 2, 2)))
    assert not any("scaling" in name for result in results for name in result.values)
    assert "rank" not in repr(table(results).heading + table(results).legend)
    assert charts.scaling(results) is None


def test_the_answer_is_by_throughput_and_names_what_sharding_saves(tmp_path):
    points = ranked(1), ranked(2, ratio=1.25), ranked(2, "fsdp", 4, memory=0.5)
    results = saved_results(tmp_path, *points)
    content = table(results)
    gain, loss, sharding = content.answer
    assert gain.startswith("More ranks raise the throughput: count=2 parallel=ddp gives 1.60")
    assert gain.endswith("a scaling efficiency of 80% (78%–82%).")
    assert loss.startswith("More ranks lower the throughput: count=2 parallel=fsdp gives 0.500×")
    assert sharding == (
        "Sharding lowers the peak: 4 MiB on a rank of count=2 parallel=fsdp, "
        "against 8 MiB on one rank alone."
    )
    assert "scaling efficiency" in headers(content)
    assert any(line.startswith("batch_size is per rank") for line in content.heading)
    labels = [label.get_text() for label in charts.scaling(results).axes[0].texts]
    assert any("parallel=fsdp: 0.500×" in label for label in labels)


@pytest.mark.parametrize("gpu", [None, H100])
def test_only_ranks_on_a_cpu_are_said_to_prove_nothing(tmp_path, gpu):
    legend = table(saved_results(tmp_path, ranked(1, gpu=gpu), ranked(2, gpu=gpu))).legend
    assert any("nothing about how GPUs scale" in line for line in legend) == (gpu is None)


def test_sharding_makes_it_fit(tmp_path):
    results = saved_results(tmp_path, out_of_memory(1), out_of_memory(2), ranked(2, "fsdp"))
    assert results[2].values["scaling_efficiency"] is None
    assert "oom: it needs 9 GiB" in results[2].values["scaling_efficiency_reason"]
    assert table(results).answer[:2] == [
        "One rank runs out of memory, but it fits with count=2 parallel=fsdp (8 MiB on a rank).",
        "Out of memory on one rank, and still so on more: count=2 parallel=ddp.",
    ]


def test_where_nothing_fits_and_nothing_was_sharded_it_suggests_sharding(tmp_path):
    results = saved_results(tmp_path, out_of_memory(1), out_of_memory(2))
    assert "parallel=fsdp" in table(results).answer[0]


def test_without_counts_there_is_no_efficiency(tmp_path):
    results = saved_results(tmp_path, *(ranked(n, ratio=n) | {"counts": {}} for n in (1, 2)))
    assert "not counted" in results[1].values["scaling_efficiency_reason"]
    assert "only step times are compared" in table(results).answer[0]


def test_the_budget_that_would_decide_is_for_the_throughput(tmp_path):
    """A step of twice the time is plainly slower, but its throughput is as open as a twin's."""
    doubled = saved_results(tmp_path / "a", ranked(1), ranked(2, ratio=2, spread=0.05))[1]
    twin = saved_results(tmp_path / "b", ranked(2), ranked(2, "fsdp", spread=0.05))[1]
    assert doubled.values["throughput_verdict"] == twin.values["verdict"] == "unclear"
    assert seconds_to_decide(doubled) == seconds_to_decide(twin) > 40


def test_more_ranks_than_cores_get_a_warning(tmp_path):
    results = saved_results(tmp_path, ranked(1), ranked(2), ranked(4))
    crowded = ["crowded" in {advice.kind for advice in advise(r.record)} for r in results]
    assert crowded == [False, False, True]
