import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
from conftest import custom
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlbench
from mlbench.errors import UserError
from mlbench.point import flatten
from mlbench.report.formats import csv
from mlbench.report.table import table
from mlbench.results import read

# Written by the first release. Never regenerate it: every later release must open it.
VERSION_1 = Path(__file__).parent / "data/format_v1"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "sweep")


def record_file(folder, row):
    return folder / mlbench.load(VERSION_1).point[row] / "result.json"


def test_format_version_1_loads_whole():
    rows, saved = mlbench.load(VERSION_1), pd.read_csv(VERSION_1 / "summary.csv")
    assert list(rows.status) == ["ok", "ok", "skipped", "error", "oom"]
    assert set(saved.columns) <= set(rows.columns)
    for column in saved.select_dtypes("number").dropna(axis=1, how="all"):
        assert rows[column].astype(float).tolist() == pytest.approx(saved[column], nan_ok=True)
    assert rows.ratio[1] == pytest.approx(1.5, abs=0.02) and rows.drift_max[1] == 10


def test_the_long_table_holds_every_round():
    rounds, rows = mlbench.load_timings(VERSION_1), mlbench.load(VERSION_1)
    assert len(rounds) == rows.rounds.sum()
    slower = rounds[rounds.point == rows.point[1]]
    assert slower.step_ms.median() == pytest.approx(rows.step_ms[1])
    assert (slower.step_ms / slower.baseline_step_ms).median() == pytest.approx(1.5, abs=0.02)


def test_a_record_stands_alone_and_keeps_its_types(tmp_path):
    whole = mlbench.load(VERSION_1)
    for row in (1, 3):
        alone = mlbench.load(shutil.copy(record_file(VERSION_1, row), tmp_path / "sent.json"))
        assert alone.dtypes.to_dict().items() <= whole.dtypes.to_dict().items()
        assert alone.ratio.equals(whole.ratio[[row]].reset_index(drop=True))


def test_several_sweeps_and_all_of_outputs(run, tmp_path, monkeypatch):
    shutil.copytree(VERSION_1, tmp_path / "outputs/old")
    run(*custom("Holds"), "+sweep.more=1", output=tmp_path / "outputs/new")
    monkeypatch.chdir(tmp_path)
    rows = mlbench.load()
    assert list(rows.sweep) == ["format_v1"] * 5 + ["new"] and rows.machine.notna().all()
    assert str(rows.more.dtype) == "Int64" and rows.more.isna().sum() == 5
    assert rows.equals(mlbench.load(["outputs/new", "outputs/old"], "outputs/new"))


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format_version": 1}', "\0" * 9])
def test_a_damaged_record_is_named_and_left_out(sweep, text):
    (file := record_file(sweep, 1)).write_text(text)
    with pytest.warns(UserWarning, match=file.parent.name):
        assert len(mlbench.load(sweep)) == 4


def test_a_newer_format_says_to_upgrade(sweep):
    (file := record_file(sweep, 1)).write_text('{"format_version": 2}')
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


def test_names_that_collide_keep_their_own_columns(run):
    keys = ["+sweep.ratio=7", "+sweep.threads=9", "+sweep.loss=1"]
    [result] = run(*custom("Collides"), *keys)
    row = mlbench.load(result.path).iloc[0]
    assert (row.ratio, row["sweep.ratio"], row["fact.status"], row.status) == (1, 7, "mine", "ok")
    assert (row.threads, row["device.threads"], row.loss, row["fact.loss"]) == (9, 1, 1, 0.5)
    assert row["phase.step_ms"] < row.step_ms


def test_loading_imports_no_torch():
    program = (
        f"import mlbench, sys; mlbench.load({str(VERSION_1)!r}); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
