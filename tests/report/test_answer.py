"""The closing sentences, from records whose baseline takes 10 ms and holds 8 MiB."""

import json

import pytest
from report_support import point, record_file, save, saved_results, timing

from mlbench.report.answer import answer
from mlbench.results.rows import read_folder

OLD = point({"v": "old"})


@pytest.fixture(autouse=True)
def _exact_intervals(monkeypatch):
    """So that sets which agree give an interval of no width."""
    monkeypatch.setattr("mlbench.results.stats.PRIOR_OFFSET", 1e-12)


@pytest.fixture
def said(tmp_path):
    return lambda *points: " ".join(answer(saved_results(tmp_path, *points)))


def edited(folder, index, change):
    record = json.loads(record_file(folder, index).read_text())
    change(record)
    record_file(folder, index).write_text(json.dumps(record))
    return " ".join(answer(read_folder(folder)[0]))


def along(places, ratios, memory=None, spread=0.0, **fixed):
    return [
        point({"n": n} | fixed, [r * (1 - spread), r, r * (1 + spread)], size)
        for n, r, size in zip(places, ratios, memory or [1] * len(places), strict=True)
    ]


def compiled(keys, ratio, seconds):
    record = point(keys, [ratio] * 3)
    record["labels"]["compile"], record["startup"]["compile_s"] = True, seconds
    return record


def test_a_faster_row_with_another_baseline_leaves_no_fastest(tmp_path):
    save(tmp_path, OLD, point({"v": "new"}, [0.5] * 3), point({"v": "tiny"}, [0.1] * 3))
    text = edited(tmp_path, 2, lambda record: record.update(baseline=None))
    assert text.startswith("v=new is faster: 0.500×") and "fastest" not in text


def test_ratios_against_two_baselines_name_the_largest_gain(tmp_path):
    save(tmp_path, OLD, point({"v": "slow"}, [0.5] * 3), point({"v": "quick"}, [0.8] * 3))
    text = edited(tmp_path, 2, lambda record: record["baseline"].update(id="another"))
    assert text.startswith("v=slow is faster: 0.500×") and "fastest" not in text


def test_an_unclear_row_with_a_lower_ratio_leaves_no_fastest(said):
    text = said(OLD, point({"v": "new"}, [0.8] * 3), point({"v": "wild"}, [0.2, 0.5, 1.3]))
    assert text.startswith("v=new is faster:") and "Too close to it to rank: v=wild." in text


def test_ratios_outrank_times_from_other_rounds(tmp_path):
    def on_a_quick_machine(record):
        record["timing"], record["baseline"]["timing"] = timing([4.0] * 3), timing([5.0] * 3)

    save(tmp_path, OLD, point({"v": "a"}, [0.5] * 3), point({"v": "b"}, [0.8] * 3))
    text = edited(tmp_path, 2, on_a_quick_machine)
    assert text.startswith("v=a is fastest") and "The table has fewer ms for v=b" in text


def test_unequal_work_opens_with_throughput_and_calls_no_point_slower(said):
    small = point({"batch": 8}) | {"counts": {"samples": 8}}
    large = point({"batch": 32}, [2] * 3, memory=3) | {"counts": {"samples": 32}}
    assert said(small, large) == (
        "Best throughput of the points that fit: batch=32, at 1,600 samples/s: 2.000× that of the "
        "baseline (batch=8), 95% interval 2.000–2.000, 3.00× the memory."
    )


@pytest.mark.parametrize("sizes", [(1e-6, 4e-6), (1e-6, 1), (1, 1e-6)])
def test_a_few_bytes_give_no_memory_ratio(said, sizes):
    text = said(point({"v": "old"}, memory=sizes[0]), point({"v": "new"}, [0.5] * 3, sizes[1]))
    assert "is fastest" in text and "memory" not in text


def test_a_line_in_time_and_a_knee_in_memory(said):
    assert said(*along([0, 5, 10, 20], [1, 2, 3, 5], memory=[1, 11, 16, 26])) == (
        "Each +1 in n adds about 2.0 ms of step time from 0 to 20. Peak memory is not a line in "
        "n: each +1 adds about 16 MiB from 0 to 5, and adds about 8.0 MiB from 5 to 20."
    )


def test_a_trend_follows_the_ratios_when_the_machine_changed_speed(tmp_path):
    def on_a_slow_machine(record):
        record["timing"], record["baseline"]["timing"] = timing([90.0] * 3), timing([30.0] * 3)

    save(tmp_path, *along([0, 1, 2], [1, 2, 3]))
    text = edited(tmp_path, 2, on_a_slow_machine)
    assert text == "Each +1 in n adds about 10 ms of step time from 0 to 2."


def test_times_that_were_not_paired_give_no_trend(tmp_path):
    save(tmp_path, *along([0, 1, 2], [1, 2, 3]))
    assert "Each" not in edited(tmp_path, 2, lambda record: record.update(baseline=None))


@pytest.mark.parametrize(("spread", "is_line"), [(0.0, False), (0.06, True)])
def test_a_bend_is_claimed_only_beyond_the_intervals(said, spread, is_line):
    text = said(point({"n": 0}), *along([1, 2], [2.2, 3], spread=spread))
    assert ("Each +1 in n adds about 10 ms (" in text) == is_line
    assert ("not a line" in text) != is_line


def test_noise_is_no_trend(said):
    text = said(point({"n": 0}), *along([1, 2], [1.05, 1.1], spread=0.1))
    assert text.startswith("No point is shown") and "adds about" not in text


def test_a_curve_gets_no_slope(said):
    text = said(*along([1, 2, 3, 4, 5], [1, 4, 9, 16, 25]))
    assert "Slower: n=2 (4.00×)" in text and "adds about" not in text


def test_a_fractional_key_goes_by_its_own_stride(said):
    text = said(*along([0.0, 0.1, 0.2], [1, 0.8, 0.6]))
    assert "Each +0.1 in n saves about 2.0 ms of step time from 0.0 to 0.2." in text


def test_each_series_has_its_own_trend(said):
    text = said(*along([1, 2, 3], [1, 2, 3], v="a"), *along([1, 2, 3], [2, 4, 6], v="b"))
    assert "With v=a, each +1 in n adds about 10 ms" in text
    assert "With v=b, each +1 in n adds about 20 ms" in text


def test_compiling_pays_for_itself(said):
    assert said(point({}), compiled({}, 0.8, 30.0)).endswith(
        "Compiling took 30.0 s and saves 2.0 ms a step, "
        "so it has paid for itself after about 15,000 steps."
    )


def test_compiling_gets_no_credit_for_another_key(said):
    new = point({"v": "new"}, [0.5] * 3)
    assert "paid" not in said(OLD, compiled({"v": "new"}, 0.4, 30.0))
    assert "paid" not in said(OLD, new, compiled({"v": "new"}, 0.6, 30.0))
    assert "after about 30,000 steps" in said(OLD, new, compiled({"v": "new"}, 0.4, 30.0))


def test_compiling_pays_for_itself_when_it_is_the_baseline(said):
    text = said(compiled({}, 1, 30.0), point({}, [1.5] * 3))
    assert "saves 5.0 ms a step, so it has paid for itself after about 6,000 steps." in text


def test_a_wide_range_does_not_hide_a_bend_at_its_start(said):
    text = said(*along([1, 2, 4, 1024], [1, 3, 2, 200]))
    assert "Slower: n=2 (3.00×)" in text and "adds about" not in text


def test_series_that_agree_share_a_sentence(said):
    series = [along([1, 2, 3], [k, 2 * k, 3 * k], [1, 2, 3], v=f"x{k}") for k in (1, 2, 3)]
    assert said(*(own for points in series for own in points)) == (
        "With v=x1, each +1 in n adds about 10 ms of step time from 1 to 3. "
        "With v=x2, each +1 in n adds about 20 ms of step time from 1 to 3. "
        "With v=x3, each +1 in n adds about 30 ms of step time from 1 to 3. "
        "Each +1 in n adds about 8.0 MiB of peak memory from 1 to 3."
    )


def test_of_many_series_the_ends_are_told_and_the_rest_counted(said):
    series = [along([1, 2, 3], [k, 2 * k, 3 * k], v=f"x{k}") for k in range(1, 6)]
    assert said(*(own for points in series for own in points)) == (
        "With v=x1, each +1 in n adds about 10 ms of step time from 1 to 3. "
        "With v=x5, each +1 in n adds about 50 ms of step time from 1 to 3. "
        "The table has 3 more such series."
    )


def test_a_longer_key_without_a_trend_yields_to_one_that_has_one(said):
    points = [own for idle in range(4) for own in along([1, 2, 3], [1, 2, 3], idle=idle)]
    assert "Each +1 in n adds about 10 ms of step time from 1 to 3." in said(*points)


def test_throughput_ratios_outrank_rates_from_other_rounds(tmp_path):
    def on_a_quick_machine(record):
        record["timing"], record["baseline"]["timing"] = timing([5.0] * 3), timing([2.0] * 3)

    sizes = {8: 1, 32: 2, 24: 2.5}
    save(tmp_path, *(point({"b": b}, [r] * 3) | {"counts": {"rows": b}} for b, r in sizes.items()))
    text = edited(tmp_path, 2, on_a_quick_machine)
    assert "that fit: b=32, at 1,600 rows/s" in text and "has more rows/s for b=24" in text


def test_a_loss_has_its_total_and_one_that_rounds_away_is_left_out(said):
    styles = {"cosine": {"ideal": 1}, "misses": {"out_of": "tries"}, "tries": {"shown": False}}
    new = point({"v": "new"}, [0.5] * 3, drift={"misses": 5, "tries": 200})
    text = said(OLD, new | {"facts": {"cosine": 0.99999}, "column_styles": styles})
    assert text.endswith("1.00× the memory, misses 5 of 200.")


def test_a_compared_phase_comes_before_the_whole_step(said):
    points = [point({"v": "old"}), point({"v": "new"}, [0.5] * 3)]
    for own in points:
        own["config"]["rules"]["compare_phases"] = ["backward"]
    assert said(*points).startswith(
        "The backward phase alone is faster for v=new (0.500×). "
        "For the whole step: v=new is fastest"
    )


def test_a_hopeless_budget_is_not_suggested(said):
    text = said(OLD, point({"v": "new"}, [0.2, 1.0, 5.0]))
    assert "quieter machine" in text and "measure.seconds=" not in text
