"""Stored rows belong to the code that ran."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from conftest import ONCE, column
from places import FIXTURES

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.protocol import SourceFile, TimeSlice
from mlbench.run.pickled_code import pack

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


def test_format_1_rows_are_reused_with_a_note_unless_their_file_changed(command, project):
    arguments = [*MINE, "+sweep.n=1", "hydra.run.dir=out"]
    command(*arguments)
    [path] = project.glob("out/*/result.json")
    record = json.loads(path.read_text())
    del record["imports"]
    record |= {"format_version": 1, "source": hashlib.sha256(FILES["mine.py"].encode()).hexdigest()}
    path.write_text(json.dumps(record))
    done = command(*arguments)
    assert done.returncode == 0 and "not checked" in " ".join(done.stderr.split())
    assert json.loads(path.read_text()) == record
    (project / "mine.py").write_text(FILES["mine.py"] + "# edited\n")
    assert "has changed" in command(*arguments).stderr


def test_a_released_folder_of_a_built_in_workload_resumes_without_measuring(command, tmp_path):
    folder = shutil.copytree(FIXTURES / "format_v1_bptt", tmp_path / "old")
    before = {path: path.read_bytes() for path in folder.glob("*/result.json")}
    assert command("resume", folder).returncode == 0
    assert {path: path.read_bytes() for path in folder.glob("*/result.json")} == before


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


def test_the_same_cell_has_the_same_digests_wherever_it_is_typed():
    first, again = pack(cell(CELL)), pack(cell(f"\n# a comment\nother = 1\n{CELL}", "<cell 9>"))
    assert (first.digest, first.data_digest) == (again.digest, again.data_digest)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("256", "512"),
        ("[1, 2]", "[2, 1]"),
        ('"b"', '"c"'),
        ("make(5)", "make(80)"),
        ("int = 4", "int = 5"),
        ("inplace=False", "inplace=True"),
        ("scale=2", "scale=3"),
        ("shift=0", "shift=1"),
        ("[8]", "[9]"),
        ("helper, 3", "helper, 4"),
        ("2 * ms", "2 + ms"),
        ("torch.ones(3)", "torch.ones(4)"),
    ],
)
def test_a_change_to_anything_that_a_cell_uses_changes_its_digest(old, new):
    assert pack(cell(CELL)).digest != pack(cell(CELL.replace(old, new))).digest


def test_a_cell_resumes_is_measured_again_for_new_data_and_is_refused_for_new_code(here):
    def compare(source):
        mlbench.compare(cell(source), output="out", overrides=ONCE, quiet=True)
        return [path.read_bytes() for path in Path("out").glob("*/result.json")]

    first = compare(CELL)
    assert compare(CELL) == first
    assert compare(CELL.replace("torch.ones", "torch.zeros")) != first
    with pytest.raises(UserError, match="The source of Step has changed"):
        compare(CELL.replace("256", "512"))
