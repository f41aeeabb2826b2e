from pathlib import Path

import nbformat
from nbclient import NotebookClient

import mlbench

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "results.ipynb"


def test_the_notebook_is_saved_without_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_notebook_makes_its_own_sweeps_and_shows_every_plot(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    points = mlbench.load(tmp_path / "outputs")
    assert list(points["status"]) == ["ok"] * 6
    assert len(list(tmp_path.glob("outputs/*/report.html"))) == 2
    plots = [cell for cell in notebook.cells if cell.source.startswith("plots.")]
    assert [["image/png" in shown.data for shown in cell.outputs] for cell in plots] == [[True]] * 5
    (pivot,) = (cell for cell in notebook.cells if ".pivot(" in cell.source)
    assert "NaN" not in pivot.outputs[0].data["text/plain"]
