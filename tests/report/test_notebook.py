import re
import shutil

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
from conftest import FAKE
from nbclient import NotebookClient
from places import FIXTURES, ROOT
from report_support import point, save

import mlbench
from mlbench.modes.estimate import Estimate
from mlbench.plan.request import Request
from mlbench.run import session
from mlbench.run.progress import Progress

NOTEBOOK = ROOT / "notebooks" / "results.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def read():
    return nbformat.read(NOTEBOOK, as_version=4)


@pytest.fixture
def outputs(tmp_path):
    return tmp_path / "outputs"


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Runs the unedited cells without a kernel, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    plt.switch_backend("agg")

    def run():
        variables = {}
        for cell in code_cells(read()):
            exec(cell.source, variables)
        return variables

    with plt.rc_context():
        yield run
    plt.close("all")
    pd.reset_option("^display")


def labelled(record, **labels):
    return record | {"labels": record["labels"] | labels}


def only_pivot(variables, metric):
    (study,) = variables["studies"].values()
    return variables["pivot"](study, metric)


def test_it_is_saved_with_its_outputs_and_no_absolute_path():
    shown = [output for cell in code_cells(read()) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in shown)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in shown)
    texts = [output.get("text") or output.data["text/plain"] for output in shown]
    assert not re.search(r"(?<![\w.])/\w+/", "".join(texts))


@pytest.mark.slow
def test_with_no_outputs_it_runs_depth_by_precision(tmp_path, outputs):
    notebook = read()
    for cell in code_cells(notebook):
        cell.source = cell.source.replace("0,5,10,15,20", "0,5")  # to keep the test short
        cell.source = cell.source.replace("measure.seconds=1", "measure.seconds=0.1")
    (folder := tmp_path / "notebooks").mkdir()
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()

    points = mlbench.load(outputs)
    assert set(points["status"]) == {"ok"}
    ran = set(zip(points["precision"], points["n_latent"], strict=True))
    assert ran >= {("fp32", 0), ("fp32", 5), ("bf16", 0), ("bf16", 5)}
    assert "image/png" in code_cells(notebook)[-1].outputs[0].data


def test_sweeps_stay_apart_and_are_said_to_be_unpaired(run_cells, outputs, capsys):
    for name, tag, ratio in [("a", "before", 2), ("b", "after", 3), ("c", "after", 4)]:
        points = point({"depth": 10}), point({"depth": 2}, [ratio] * 3)
        save(outputs / name, *(labelled(one, tag=tag) for one in points))
    variables = run_cells()

    times = only_pivot(variables, "step_ms")
    assert list(times.columns) == [("before", "a"), ("after", "b"), ("after", "c")]
    assert list(times.index) == ["2", "10"]
    assert times.to_numpy().tolist() == [["20", "30", "40"], ["10", "10", "10"]]
    assert re.fullmatch(r"2.00 \(.*\) vs depth=10", only_pivot(variables, "ratio").iloc[0, 0])
    lines = [line for line in plt.gcf().axes[0].lines if line.get_linestyle() == "-"]
    assert [round(line.get_ydata()[0]) for line in lines] == [20, 30, 40]
    assert "Times from different sweeps were not paired" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("points", "cells"),
    [
        ([point({})], {"custom": "10"}),
        ([point({}, busy=range(7))], {"custom": "10*"}),
        ([point({}, status="error", reason="it broke")], {"custom": "error"}),
        ([point({"n": 1}, status="oom"), point({"n": 2})], {"1": "oom", "2": "10"}),
        ([point({"w": None}), point({"w": 1}, [2] * 3)], {"null": "10", "1": "20"}),
        ([point({"kind": "$a^$"}), point({"kind": [1]}, [2] * 3)], {"$a^$": "10", "[1]": "20"}),
    ],
    ids=["one point", "busy", "all failed", "failed baseline", "null", "no number"],
)
def test_each_point_has_its_cell(run_cells, outputs, points, cells):
    save(outputs / "a", *points)
    assert only_pivot(run_cells(), "step_ms")["a"].to_dict() == cells


def test_points_with_the_same_labels_are_not_pooled(run_cells, outputs):
    save(outputs / "a", point({}), point({}, [2] * 3))
    assert only_pivot(run_cells(), "step_ms").to_numpy().tolist() == [["10", "20"]]


def test_each_workload_and_class_is_its_own_study(run_cells, outputs):
    for folder in FIXTURES.glob("format_v1*"):
        shutil.copytree(folder, outputs / folder.name)
    save(outputs / "new", point({}))
    sizes = {title: len(study) for title, study in run_cells()["studies"].items()}
    assert sizes == {"steps.Spin": 5, "steps.Step": 1, "bptt": 2, "optimizers": 2}
    assert len(plt.get_fignums()) == 4


def test_an_estimate_is_left_out_of_the_pivots(run_cells, outputs, fake):
    save(outputs / "a", point({}))
    session.run(Estimate(Request(FAKE, output=outputs / "predicted")), Progress(), fake)
    assert only_pivot(run_cells(), "step_ms").to_numpy().tolist() == [["10"]]
