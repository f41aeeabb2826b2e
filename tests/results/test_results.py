import json
import shutil
import subprocess
import sys
import warnings

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from places import FIXTURES
from report_support import point, save, saved_results

import mlbench
from mlbench.core.config import flatten
from mlbench.core.errors import UserError
from mlbench.report.formats import csv
from mlbench.report.table import table
from mlbench.report.text import by_sweep
from mlbench.results.rows import read, read_folder

# Written by the first release. Never regenerate it: every later release must open it.
VERSION_1 = FIXTURES / "format_v1"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "sweep")


def record_file(folder, row):
    return folder / pd.read_csv(VERSION_1 / "summary.csv").point[row] / "result.json"


def test_the_long_table_holds_every_round():
    rounds, rows = mlbench.load_timings(VERSION_1), mlbench.load(VERSION_1)
    assert len(rounds) == rows.rounds.sum()
    slower = rounds[rounds.point == rows.point[1]]
    assert slower.step_ms.mean() == pytest.approx(rows.step_ms[1], rel=0.01)
    assert (slower.step_ms / slower.baseline_step_ms).median() == pytest.approx(1.5, abs=0.02)


def test_a_record_stands_alone_and_keeps_its_types(tmp_path):
    whole = mlbench.load(VERSION_1)
    for row in (1, 3):
        alone = mlbench.load(shutil.copy(record_file(VERSION_1, row), tmp_path / "sent.json"))
        assert alone.dtypes.to_dict().items() <= whole.dtypes.to_dict().items()
        assert alone.ratio.equals(whole.ratio[[row]].reset_index(drop=True))


def test_several_sweeps_and_all_of_outputs(tmp_path, monkeypatch):
    shutil.copytree(VERSION_1, tmp_path / "outputs/old")
    save(tmp_path / "outputs/new", point({"more": 1}))
    monkeypatch.chdir(tmp_path)
    rows = mlbench.load()
    assert list(rows.sweep) == ["new"] + ["format_v1"] * 5 and rows.machine.notna().all()
    assert str(rows.more.dtype) == "Int64" and rows.more.isna().sum() == 5
    assert rows.equals(mlbench.load(["outputs/new", "outputs/old"], "outputs/new"))


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format_version": 1}', "\0" * 9])
def test_a_damaged_record_is_named_and_left_out(sweep, text):
    (file := record_file(sweep, 1)).write_text(text)
    with pytest.warns(UserWarning, match=file.parent.name):
        assert len(mlbench.load(sweep)) == 4


def test_a_newer_format_says_to_upgrade(sweep):
    (file := record_file(sweep, 1)).write_text('{"format_version": 99}')
    with pytest.warns(UserWarning, match="Upgrade mlbench"):
        mlbench.load(sweep)
    with pytest.raises(UserError, match="Upgrade mlbench"):
        mlbench.load(file)


def test_a_record_saved_by_an_editor_reads_the_same(sweep):
    file = record_file(sweep, 1)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert mlbench.load(sweep).equals(mlbench.load(VERSION_1))


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data(), st.sampled_from([None, "text", -1, 0, 2.5, [], [1], {}, True]))
def test_no_edit_of_one_field_crashes_a_reader(tmp_path, data, value):
    [file] = VERSION_1.glob("*ms=30*/result.json")
    record = node = json.loads(file.read_text())
    *parents, last = data.draw(st.sampled_from([key for key, _ in flatten(record)])).split(".", 2)
    for part in parents:
        node = node.get(part, {})
    node[last] = value
    (tmp_path / "result.json").write_text(json.dumps(record))
    try:
        with warnings.catch_warnings(action="ignore"):
            results, _ = read(tmp_path)
    except UserError as error:
        assert "result.json" in str(error)
    else:
        assert len(csv(results).splitlines()) == 2 and table(results).columns


def test_names_that_collide_keep_their_own_columns(tmp_path):
    record = point({"ratio": 7, "threads": 9, "loss": 1}, phases=["step"])
    record["labels"]["device.threads"] = 1
    record["facts"] = {"status": "mine", "loss": 0.5}
    row = mlbench.load(save(tmp_path, record)).iloc[0]
    assert (row.ratio, row["sweep.ratio"], row["fact.status"], row.status) == (1, 7, "mine", "ok")
    assert (row.threads, row["device.threads"], row.loss, row["fact.loss"]) == (9, 1, 1, 0.5)
    assert (row["phase.step_ms"], row.step_ms) == (2.5, 10)


def test_every_reason_has_a_column(tmp_path):
    reasons = {"loss": "it was nan", "drift": "no output", "examine": "no memory"}
    record = point({}) | {"facts": {"loss": None}, "reasons": reasons}
    row = mlbench.load(save(tmp_path, record)).iloc[0]
    assert {name: row[f"{name}_reason"] for name in reasons} == reasons


def test_a_copy_counts_once_unless_any_of_its_timings_differ(sweep):
    assert len(mlbench.load(sweep, VERSION_1)) == 5
    record = json.loads((file := record_file(sweep, 1)).read_text())
    record["timing"]["sets"][-1]["rounds"][-1]["step_ms"] += 1
    file.write_text(json.dumps(record))
    assert len(mlbench.load(sweep, VERSION_1)) == 6


def test_a_sweeps_folder_is_read_without_the_sweeps_inside_it(tmp_path):
    assert read_folder(tmp_path) == ([], [])
    save(tmp_path / "inner", point({"n": 2}))
    assert [result.labels["n"] for result in saved_results(tmp_path, point({"n": 1}))] == [1]


def test_sweeps_that_were_read_together_part_without_the_disk(tmp_path):
    save(tmp_path / "a", point({"loss": 1}))
    save(tmp_path / "b", point({}) | {"facts": {"loss": 0.5}})
    results, _ = read(tmp_path)
    shutil.rmtree(tmp_path / "b")
    [alone] = by_sweep(results)["b"]
    assert alone.values["loss"] == 0.5 and "loss" not in alone.labels
    assert results[1].values["fact.loss"] == 0.5 and results[1].labels["loss"] is None


def test_rounds_that_cannot_be_listed_cost_no_other_record(tmp_path):
    odd = point({"n": 2})
    odd["config"]["device"]["type"] = "abacus"
    with pytest.warns(UserWarning, match=r"is intact.*abacus"):
        assert set(mlbench.load_timings(save(tmp_path, point({"n": 1}), odd)).n) == {1}


def test_loading_imports_no_torch():
    program = (
        f"import mlbench, sys; mlbench.load({str(VERSION_1)!r}); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
