import re

import pytest
from report_support import point, print_table, save, saved_results

from mlbench.cli.report import main

BASE = point({"v": "old"})
SHAPE = "the output's shape differs from the baseline's"


@pytest.fixture
def printed(tmp_path, capsys):
    def printed(*points):
        print_table(saved_results(tmp_path, *points))
        return capsys.readouterr().out

    return printed


def one_line(text):
    return " ".join(text.split())


def faster(**parts):
    return point({"v": "new"}, [0.5] * 3) | parts


def test_every_spread_is_named(printed):
    table = one_line(printed(BASE, point({"v": "new"}, [0.495, 0.5, 0.505])))
    assert "±" not in table and "95% interval over 3 sets of fresh processes" in table
    assert "0.500 0.489–0.511 faster" in table


def test_unequal_work_is_compared_by_throughput(printed):
    small = point({"samples": 1}) | {"counts": {"samples": 1}}
    large = point({"samples": 3}, [1.5] * 3) | {"counts": {"samples": 3}}
    table = one_line(printed(small, large))
    assert "200 2.000 1.968–2.032 faster" in table
    assert "slower" not in table and "No room for step ratio." in table
    assert "Best throughput of the points that fit: samples=3, at 200 samples/s" in table


@pytest.mark.parametrize(
    "tags", [("[bold]x", "\x1b[2J"), (f"{'deep/' * 40}a", f"{'deep/' * 40}b"), ("x" * 150, "y")]
)
def test_the_table_fits_100_columns_and_keeps_text_as_text(printed, tags):
    table = printed(*(point({"tag": tag}, [1], memory=4) for tag in tags))
    assert max(map(len, table.splitlines())) <= 100 and "\x1b" not in table
    assert len(re.findall(r"^\S+ .* (?:baseline|unclear) .*32\.0", table, re.MULTILINE)) == 2
    assert ("[bold]x" in table) == ("[bold]x" in tags)


@pytest.mark.parametrize("version", [1, 2])
def test_a_changed_output_shape_is_shown(printed, version):
    new = faster(drift={"drift_max": None}, reasons={"drift": SHAPE})
    if version == 1:
        new = faster(format_version=1, drift={"drift_max": None, "drift_reason": SHAPE})
    assert one_line(printed(BASE, new)).count(f"v=new: no drift: {SHAPE}") == 1


@pytest.mark.parametrize("version", [1, 2])
def test_another_task_is_not_expected_to_have_drift(printed, version):
    reason = "its rows differs from the baseline's"
    new = faster(reasons={"drift": reason}, other_task=True)
    if version == 1:
        new = faster(format_version=1, drift={"drift_reason": reason})
    assert "no drift" not in printed(BASE, new)


def test_one_unknown_measure_of_drift_is_explained(printed):
    new = faster(drift={"gap": None}, reasons={"gap": "it was nan"})
    assert "v=new: no gap: it was nan" in printed(BASE, new)


def test_a_column_shows_whatever_its_name_ends_with(printed):
    new = faster(facts={"stop_reason": "eos", "loss_step": 4321}, drift={"wrong_steps": 7})
    table = printed(BASE, new)
    assert "eos" in table and "4,321" in table and "wrong_steps 7" in table


def test_a_workload_declares_what_is_hidden_and_what_is_ideal(printed):
    styles = {"secret": {"shown": False}, "agreement": {"ideal": 1}, "overlap": {"ideal": 1}}
    facts = {"secret": 4321, "agreement": 0.0, "overlap": 1.0}
    table = one_line(printed(BASE, faster(facts=facts, column_styles=styles)))
    assert "4,321" not in table and table.endswith("1.00× the memory, agreement 0.")


def test_load_marks_the_rates_of_counts_and_no_fact(printed):
    busy = point({"v": "old"}, busy=range(7)) | {"counts": {"rows": 7}, "facts": {"hz_per_s": 123}}
    table = printed(busy)
    assert "700*" in table and "123" in table and "123*" not in table


def test_a_column_of_one_value_becomes_a_note(printed):
    facts = {"facts": {"cosine": 1.0}}
    table = printed(BASE | facts, faster(**facts), point({"v": "big"}, status="oom", reason="full"))
    assert table.count("cosine") == 1
    assert "The same in every measured row: memory ratio 1.00; cosine 1.00" in table


def test_one_block_keeps_the_losses_and_report_shows_the_rest(printed, tmp_path, capsys):
    old, new = ({f"long_fact{i}": 7000 + i + j for i in range(20)} for j in (0, 100))
    styles = {"long_fact19": {"ideal": 7019}}
    points = BASE | {"facts": old}, faster(facts=new, column_styles=styles)
    table = printed(*points)
    assert len(re.findall(r"^new ", table, re.MULTILINE)) == 1
    assert re.search(r"^new .* 7,119", table, re.MULTILINE) and "7,118" not in table
    assert "long fact18. To see every column" in one_line(table)

    assert main([str(save(tmp_path, *points)), "--format", "text"]) == 0
    full = capsys.readouterr().out
    assert all(f"{value:,}" in full for value in new.values())
    assert max(map(len, (table + full).splitlines())) <= 100


def test_a_count_is_shown_with_its_total(printed):
    styles = {"misses": {"out_of": "tries"}, "tries": {"shown": False}}
    table = printed(BASE, faster(drift={"misses": 5, "tries": 200}, column_styles=styles))
    assert re.search(r"^new .* 5 of 200", table, re.MULTILINE) and "tries" not in table


def test_a_compared_phase_keeps_its_time_when_room_is_short(printed):
    points = [point({"v": v * 35}, [ratio] * 3) for v, ratio in (("a", 1), ("b", 0.5))]
    for own in points:
        own["config"]["rules"]["compare_phases"] = ["backward"]
    table = printed(*points)
    assert re.search(r"^b+ .* 2\.50\b", table, re.MULTILINE)
    assert "0.500 0.492–0.508 faster" in one_line(table) and "No room for step ratio" in table


def test_a_streams_waits_and_drift_get_room_before_the_whole_steps_rate(tmp_path, capsys):
    points = [
        point({"v": v * 24}, [ratio] * 3, drift={"drift_rel": drift}) | {"counts": {"tokens": n}}
        for v, ratio, drift, n in (("a", 1, 0, 2), ("b", 0.5, 0.25, 2), ("c", 2, 0, 8))
    ]
    for own in points:
        rules = own["config"]["rules"]
        rules["streams"] = {"token": {"unit": "tokens", "rate": "decode_per_s"}}
        rules["columns"] = ["first_token_ms", "token_ms"]
        for timed in (timed for one in own["timing"]["sets"] for timed in one["rounds"]):
            timed["streams_ms"] = {"token": [[0.8 * timed["step_ms"], 0.2 * timed["step_ms"]]]}
    larger_batch = saved_results(tmp_path / "larger", points[2])
    print_table([*saved_results(tmp_path / "smaller", *points[:2]), *larger_batch])
    table = capsys.readouterr().out
    assert re.search(r"^b+ .* 4\.00 +1\.00 +0\.250$", table, re.MULTILINE), table
    assert "No room for tokens /s" in table
