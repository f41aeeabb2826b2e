"""Each frame's errors and "5 of 200", from saved records to the table, the page and Python."""

import json
import shutil

import pytest
import torch
from places import FIXTURES
from report_support import point, saved_results

import mlbench
from mlbench.report.page import _frames
from mlbench.report.table import table
from mlbench.results.rows import read_folder
from mlbench.workloads.vla_infer import ActionDrift

STYLES = {"compared_steps": {"shown": False}, "gripper_mismatch": {"out_of": "compared_steps"}}
FORMAT_1 = FIXTURES / "format_v1_bptt"


def planted():
    """Two frames of 100 steps. In the second, the joint is off by 2 and the gripper 5 times."""
    actions = torch.zeros(2, 100, 2)
    actions[1, :, 0], actions[1, :5, 1] = 2, 1
    return ActionDrift(2, [-1], 0.5).compare(actions, torch.zeros(2, 100, 2), [0, 160])


def cells(results, header):
    columns = [column for run in table(results).columns for column in run]
    return next(column.cells for column in columns if column.header == header)


@pytest.fixture
def results(tmp_path):
    compared = point({"num_steps": 4}, drift=planted()) | {"column_styles": STYLES}
    return saved_results(tmp_path / "sweep", point({"num_steps": 10}), compared)


def test_the_table_gives_the_mismatches_with_their_total(results):
    assert cells(results, "gripper mismatch")[1] == "5 of 200"


def test_the_page_gives_each_frame(results):
    (shown,) = _frames(results)
    rows = [dict(zip(shown["headers"], row, strict=True)) for row in shown["rows"]]
    found = [(row["frame"], float(row["joint mae"]), row["gripper mismatch"]) for row in rows]
    assert found == [("0", 0, "0 of 100"), ("160", 2, "5 of 100")]


def test_python_gives_each_frame(results, tmp_path):
    errors = mlbench.load_frame_errors(tmp_path)
    columns = ["num_steps", "frame", "joint_mae", "gripper_mismatch", "compared_steps"]
    assert errors[columns].to_numpy().tolist() == [[4, 0, 0, 0, 100], [4, 160, 2, 5, 100]]


def test_a_workload_without_frames_gives_no_rows():
    assert mlbench.load_frame_errors(FORMAT_1).empty


@pytest.mark.parametrize(
    ("target", "warned"), [("mlbench.workloads.vla_infer.VLAInfer", 1), ("mine.Policy", 0)]
)
def test_format_1_errors_are_said_to_share_one_noise(tmp_path, target, warned):
    folder = shutil.copytree(FORMAT_1, tmp_path / "old")
    for file in folder.glob("*/result.json"):
        record = json.loads(file.read_text())
        record["config"]["workload"]["_target_"], record["drift"] = target, planted()
        for frame in record["drift"]["per_frame"]:
            del frame["compared_steps"]
        file.write_text(json.dumps(record))

    results, _ = read_folder(folder)
    assert sum("one draw of noise" in line for line in table(results).warnings) == warned
    assert mlbench.load(folder)["warnings"].str.contains("one draw of noise").sum() == warned
    assert "5 of 200" in cells(results, "gripper mismatch")
    if warned:
        assert set(mlbench.load_frame_errors(folder)["compared_steps"]) == {100}
