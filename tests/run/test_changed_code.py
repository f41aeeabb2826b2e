"""Stored rows belong to the code that ran."""

import shutil
from pathlib import Path

import pytest
from conftest import ONCE, column
from places import FIXTURES

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.protocol import SourceFile, TimeSlice

FILES = {
    "mine.py": "import helper\nclass Step:\n    def __init__(self, n): pass\n"
    "    def step(self): import late\n",
    "helper.py": "",
    "late.py": "",
    "unused.py": "",
}
MINE = ["workload=custom", "workload._target_=mine.Step", *ONCE]


@pytest.fixture
def project(tmp_path, here):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_an_edit_to_any_imported_file_is_refused_and_nothing_is_touched(run, project):
    [result] = run(*MINE, "+sweep.n=1", output=project / "out")
    assert {file.path for file in result.record.imports.values()} == FILES.keys() - {"unused.py"}
    before = {path: path.read_bytes() for path in project.glob("out/**/*.json")}
    for name in ("mine.py", "helper.py", "late.py"):
        (project / name).write_text(FILES[name] + "# edited\n")
        with pytest.raises(UserError, match=rf"source of mine.Step has changed \({name}\)"):
            run(*MINE, "+sweep.n=2", output=project / "out")
        (project / name).write_text(FILES[name])
    assert {path: path.read_bytes() for path in project.glob("out/**/*.json")} == before
    (project / "unused.py").write_text("# edited\n")
    assert column(run(*MINE, "+sweep.n=1,2", output=project / "out"), "status") == ["ok", "ok"]


def test_a_project_that_was_moved_still_resumes(run, project, tmp_path_factory, monkeypatch):
    [before] = run(*MINE, "+sweep.n=1", output=project / "out")
    moved = shutil.copytree(project, tmp_path_factory.mktemp("moved") / "project")
    monkeypatch.chdir(moved)
    (project / "late.py").unlink()
    [after] = run(*MINE, "+sweep.n=1", output=moved / "out")
    assert after.record == before.record


def test_an_edit_during_a_sweep_fails_the_points_that_would_run_it(simulate, fake):
    original = {"w": SourceFile("w.py", "old")}
    fake.imports = original

    def edit_in_the_second_group(worker, command):
        if isinstance(command, TimeSlice) and worker.sweep == {"ms": 8}:
            fake.imports = {"w": SourceFile("w.py", "new")}

    fake.before = edit_in_the_second_group
    results = simulate("+sweep.ms=range(1,9)", "measure.sets=3").results
    assert column(results, "status") == ["ok"] * 5 + ["error"] * 3
    assert "w.py changed during the sweep" in results[-1].values["reason"]
    fake.imports = original
    fake.heal()
    assert simulate("+sweep.ms=range(1,9)", "measure.sets=3").answered


@pytest.mark.parametrize("name", ["format_v1_bptt", "format_v2_tune"])
def test_another_releases_folder_is_not_resumed_and_stays_as_it_is(command, tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "old")
    before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
    for done in (command("resume", folder), command(*MINE, f"hydra.run.dir={folder}")):
        assert done.returncode == 2 and "written by mlbench 0.1.0" in done.stderr
        assert "in a new folder: python -m mlbench " in done.stderr
    assert {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()} == before


CELL = """
import dataclasses, functools, torch, numpy
CONFIG = {"width": 256, "layers": [1, 2], "tags": {"a", "b"}}
WEIGHTS, ARRAY = torch.ones(3), numpy.ones(3)

@dataclasses.dataclass
class Options:
    depth: int = 4

OPTIONS, LAYER = Options(), torch.nn.ReLU(inplace=False)

def helper(scale=2, *, shift=0):
    return [CONFIG for _ in range(scale)]

def make(ms):
    class Step:
        size = [8]
        bound = functools.partial(helper, 3)
        @property
        def twice(self): return 2 * ms
        def step(self): return helper(), OPTIONS, LAYER, WEIGHTS, ARRAY, Step
    return Step

cls = make(5)
"""


def cell(source, name="<cell 1>"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), namespace)
    return namespace["cls"]


def test_one_class_resumes_and_one_that_was_defined_anew_is_measured_again(here):
    def compare(cls):
        mlbench.compare(cls, output="out", overrides=ONCE, quiet=True)
        return [path.read_bytes() for path in Path("out").glob("*/result.json")]

    cls = cell(CELL)
    first = compare(cls)
    assert compare(cls) == first
    cls.size.append(9)
    assert compare(cls) != first
    compare(cell(CELL.replace("256", "512")))
    assert len(list(Path("out").glob("*/result.replaced-*"))) == 2
