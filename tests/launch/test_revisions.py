"""env.revision: each side runs its own files, and the user's repository stays as it was."""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
from conftest import ONCE, column, kinds, slow

import mlbench
from mlbench.core.errors import UserError
from mlbench.core.protocol import DescribeClass
from mlbench.launch.launcher import Launch, Launcher
from mlbench.launch.scratch import clear_abandoned
from mlbench.plan.grammar import parse
from mlbench.report.gate import PASSED, UNDECIDED, Limits, gate
from mlbench.report.table import table
from mlbench.worker.sides import SideView

BENCH = """
import importlib.util, pathlib
{setup}

class Step:
    def step(self):
        importlib.import_module("torch").ones(1)

    def facts(self):
        return {{"seen": {seen}}}
"""
TRAINS = """
model = torch.nn.Linear(WIDTH, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters())
while True:
    optimizer.step()
"""
TARGET = ["workload=custom", "workload._target_=bench.Step", *ONCE]
BOTH = [*TARGET, "env.revision=main,worktree"]
REST = {"model": None, "rules": {}, "measure": {"timeout": 600}}


def git(*words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def commit(files):
    write(files)
    git("add", "-A")
    git("commit", "-qm", "a change")
    return git("rev-parse", "HEAD")


def bench(setup, seen):
    return {"bench.py": BENCH.format(setup=setup, seen=seen)}


def contents(folder):
    files = [file for file in folder.rglob("*") if "__pycache__" not in file.parts]
    return {file: file.read_bytes() for file in files if file.is_file()}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git("init", "-qb", "main", str(tmp_path / "repository"))
    monkeypatch.chdir(tmp_path / "repository")
    return Path.cwd()


@pytest.fixture
def side():
    """The side of a revision, with no worker."""

    def side(revision="main", target="bench.Step"):
        config = {"workload": {"_target_": target}, "env": {"revision": revision}} | REST
        return launcher.launch_of(config).side

    with Launcher() as launcher:
        yield side


@pytest.mark.parametrize("key", ["env.revision", "+baseline.revision"])
def test_revisions_stay_text(key):
    names = ["1234567", "12e4567", "0012345", "1.10", "HEAD~1", "a/b^2", "main@{1}", "true"]
    assert [one.value for one in parse(f"{key}={','.join(names)}")] == names
    assert [one.value for one in parse(f"{key}='HEAD~1',main")] == ["HEAD~1", "main"]
    assert parse(f"{key}=null")[0].value is None


def test_each_side_has_its_own_modules_and_tracked_files(repository, run):
    seen = """" ".join([
        model.NAME,
        *(pathlib.Path(name).read_text() for name in ("size.txt", "data/x", "y", "../z")),
        *filter(importlib.util.find_spec, ("removed", "added", "untracked")),
    ])"""
    first = commit(
        bench("import model", seen)
        | {"model.py": "NAME = 'old'", "size.txt": "1", "removed.py": "", "data/x": "ignored"}
        | {".gitignore": "data/", ".gitattributes": "model.py export-ignore"}
    )
    git("checkout", "-qb", "feature")
    Path("removed.py").unlink()
    second = commit({"added.py": "", "size.txt": "2"})
    write({"model.py": "NAME = 'new'", "untracked.py": "", "y": "loose", "../z": "beside"})
    for hook in ("post-index-change", "post-checkout"):
        write({f".git/hooks/{hook}": "#!/bin/sh\ntouch hook-ran\n"})
        Path(".git/hooks", hook).chmod(0o755)
    git("config", "core.splitIndex", "true")
    before = contents(repository)

    results = run(*BOTH)

    assert column(results, "seen") == [
        "old 1 ignored loose beside removed",
        "new 2 ignored loose beside added untracked",
    ]
    assert contents(repository) == before
    old, new = (result.record for result in results)
    assert (old.environment.git_commit, old.environment.git_dirty) == (first, False)
    assert (new.environment.git_commit, new.environment.git_dirty) == (second, True)
    assert new.baseline.commit == first
    assert old.imports["model"].path == f"{first}:model.py"
    heading = "\n".join(table(results).heading)
    assert f"revision=main: commit {first[:12]}" in heading
    assert f"revision=worktree: the files as they are, on commit {second[:12]}" in heading
    assert not any("revision_unused" in kinds(result) for result in results)


def test_editable_installs_from_a_linked_worktree(repository, tmp_path):
    """The installs point to the main checkout, which is neither side."""
    names = ["src/by_path/__init__.py", "lib/by_finder/__init__.py", "late/by_hand.py"]
    commit(dict.fromkeys(names, "NAME = 'old'") | {"tools/keep": ""})
    git("worktree", "add", "-qb", "feature", str(tmp_path / "linked"))
    write(dict.fromkeys(names, "NAME = 'the main checkout'"))
    site = repository / "venv/lib/site-packages"
    finder = f"""
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "by_finder":
            return importlib.util.spec_from_file_location(name, {str(repository / names[1])!r})
sys.meta_path.append(Finder)
"""
    write({site / "__editable___finder.py": finder, site / "library.py": "NAME = 'installed'"})
    write({site / "ours.pth": f"{repository / 'src'}\nimport __editable___finder\n"})
    (tmp_path / "alias").symlink_to(tmp_path / "linked")
    os.chdir(tmp_path / "alias")
    write(dict.fromkeys(names, "NAME = 'new'"))
    os.chdir("tools")
    program = f"""
import json, site, sys
from mlbench.core.protocol import Side
from mlbench.worker import sides
site.addsitedir({str(site)!r})
sides.enter(Side(**json.loads(sys.argv[1])))
sys.path.append({str(tmp_path / "alias/late")!r})
import by_path, by_finder, by_hand, library
sides.current.refuse_foreign_imports()
print(by_path.NAME, by_finder.NAME, by_hand.NAME, library.NAME)
"""

    def seen(revision):
        config = {"workload": {}, "env": {"revision": revision}} | REST
        with Launcher() as server:
            side = server.launch_of(config).side
            command = [sys.executable, "-c", program, json.dumps(vars(side))]
            printed = subprocess.check_output(command, text=True)
        assert Path(side.folder).exists() == (revision == "worktree")
        return printed.strip()

    assert seen("main") == "old old old installed"
    assert seen("worktree") == "new new new installed"


def test_importing_the_other_sides_file_is_an_error(repository, run):
    setup = f"""
import sys
spec = importlib.util.spec_from_file_location("model", {str(repository / "model.py")!r})
sys.modules["model"] = importlib.util.module_from_spec(spec)
"""
    commit(bench(setup, "1") | {"model.py": ""})
    with pytest.raises(UserError, match=r"imported .*model.py, which is another side's file"):
        run(*BOTH)


def test_an_installed_copy_of_the_repository_is_an_error(repository, side, tmp_path, monkeypatch):
    commit({"src/copied.py": ""})
    site = tmp_path / "site-packages"
    origin = json.dumps({"url": repository.as_uri(), "dir_info": {}})
    write({site / "copied.py": "", site / "copied-1.dist-info/RECORD": "copied.py,,"})
    write({site / "copied-1.dist-info/direct_url.json": origin})
    monkeypatch.syspath_prepend(site)
    view = SideView(side())
    view.refuse_foreign_imports()
    importlib.import_module("copied")
    with pytest.raises(UserError, match=r"an installed copy of copied.*pip install -e"):
        view.refuse_foreign_imports()
    del sys.modules["copied"]


def test_an_untracked_class_serves_both_sides(repository, run):
    commit({"model.py": "NAME = 'old'"})
    write(bench("import model", "model.NAME") | {"model.py": "NAME = 'newer'"})
    assert column(run(*BOTH), "seen") == ["old", "newer"]
    write(bench("", "1"))
    assert "revision_unused" in kinds(run(*TARGET, "env.revision=main")[0])


def test_a_class_that_one_side_lacks_is_named_with_its_side(repository, run):
    commit({"README": ""})
    commit(bench("", "1"))
    with pytest.raises(UserError, match=f"At env.revision=HEAD~1: .* 'bench' in {repository} "):
        run(*TARGET, "env.revision=HEAD~1,HEAD")


def test_compare_never_sends_todays_class_to_a_commit(repository, here, monkeypatch):
    os.chdir(repository)
    local = "\ndef make():\n    class Local:\n        def step(self): pass\n    return Local\n"
    commit({"compared.py": BENCH.format(setup="", seen="'old'") + local})
    write({"compared.py": BENCH.format(setup="", seen="'newer'") + local})
    monkeypatch.syspath_prepend(repository)
    module = importlib.import_module("compared")
    options = {"overrides": ["env.revision=main,worktree", "device=cpu", *ONCE], "quiet": True}
    assert list(mlbench.compare(module.Step, **options)["seen"]) == ["old", "newer"]
    with pytest.raises(UserError, match=r"compared.py, which differs at commit"):
        mlbench.compare(module.make(), **options)
    del sys.modules["compared"]


SCRIPT = """
import pathlib, sys, torch, model
size = pathlib.Path("size.txt").read_text()
assert (SIDE, size) == (model.SIDE, model.SIZE)
assert not pathlib.Path("last.ckpt").exists(), "an earlier worker left it"
pathlib.Path("last.ckpt").write_text("")
pathlib.Path("data/checkpoint").write_text("overwritten")
layer = torch.nn.Linear(int(size), 1, bias=False)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
while True:
    layer(torch.ones(2, int(size))).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("words", ["'{}/train.py'", slow("-m,train")])
def test_a_script_is_each_sides_own(repository, run, words):
    def version(name, size):
        model = f"SIDE, SIZE = {name!r}, {size!r}"
        return {"train.py": f"SIDE = {name!r}{SCRIPT}", "model.py": model, "size.txt": size}

    commit(version("old", "3") | {".gitignore": "data", "data/checkpoint": "precious"})
    write(version("newer", "5"))
    before = contents(repository)
    command = f"workload.command=[{words.format(repository)}]"
    results = run("workload=script", command, "env.revision=main,worktree", *ONCE)
    assert column(results, "params") == [3, 5], column(results, "reason")
    assert contents(repository) == before


@pytest.mark.slow
def test_a_preloaded_library_from_the_repository_is_imported_anew(repository, monkeypatch):
    commit(
        {"timm/__init__.py": "NAME = 'old'"} | bench("import timm; assert timm.NAME == 'old'", 1)
    )
    write({"timm/__init__.py": "NAME = 'newer'"})
    monkeypatch.syspath_prepend(repository)
    config = {"workload": {"_target_": "bench.Step"}, "env": {"revision": "main"}} | REST
    with Launcher() as server:
        server.preload(Launch(None, {}), ["timm"])
        with server.start(server.launch_of(config)) as worker:
            assert worker.ask(DescribeClass(config, None)).named == []


def test_two_folders_that_share_a_module_get_a_warning(repository, run):
    text = bench("import model", "1")["bench.py"]
    write({"all/__init__.py": "", "all/a/bench.py": text, "all/b/bench.py": text, "model.py": ""})
    write({"all/a/other.py": text})
    targets = "workload._target_=all.a.bench.Step,all.b.bench.Step,all.a.other.Step"
    _, elsewhere, beside = run("workload=custom", targets, *ONCE)
    [said] = [one.text for one in elsewhere.record.warnings if one.kind == "shared_module"]
    assert "both imported model from model.py, so" in said
    assert "env.revision" in said
    assert "shared_module" not in kinds(beside)


def test_submodules_and_lfs_files_are_the_commits(repository, side):
    def pointer(data):
        digest = hashlib.sha256(data.encode()).hexdigest()
        return digest, f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize 3\n"

    git("init", "-q", "inner")
    os.chdir("inner")
    commit({"part.py": "old"})
    os.chdir(repository)
    digest, text = pointer("big")
    write({f".git/lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}": "big"})
    Path("link").symlink_to(repository / "inner/part.py")
    commit({"weights": text, "absent": pointer("far")[1]})
    os.chdir("inner")
    commit({"part.py": "new"})
    os.chdir(repository)
    main = side()
    folder = Path(main.folder)
    found = [(folder / name).read_text() for name in ("inner/part.py", "link", "weights")]
    assert found == ["old", "old", "big"]
    assert not (folder / "absent").exists()
    assert main.notes == ["it lacks absent, which git lfs fetch has not downloaded"]


def test_nothing_is_written_through_a_commits_link(repository, side, tmp_path):
    (tmp_path / "store").mkdir()
    Path("data").symlink_to(tmp_path / "store")
    commit({})
    Path("data").unlink()
    write({"data/kept": ""})
    git("add", "-A")
    write({"data/loose": ""})
    side()
    assert not list((tmp_path / "store").iterdir())


def test_absolute_paths_become_the_sides_own(repository, side):
    commit({"train.py": "", ".gitignore": "data"})
    write({"data/x": ""})
    main = side()
    words = ["{0}/train.py", "--config={0}/train.py", f"{repository}/data/x", "train.py"]
    given = [word.format(repository) for word in words]
    own = SideView(main).with_own_paths(given)
    assert own == [word.format(main.folder) for word in words]
    assert SideView(main).with_users_paths(own) == given


@pytest.mark.parametrize("revision", ["mian", "--all", "main..main", "^main", "main:README"])
def test_a_revision_that_is_no_commit_is_refused(repository, side, revision):
    commit({"README": ""})
    with pytest.raises(UserError, match="names no single commit"):
        side(revision)


def test_outside_a_repository_is_refused(side, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UserError, match="Run mlbench inside a git repository"):
        side("worktree")


def test_only_abandoned_copies_are_cleared(repository, tmp_path, monkeypatch):
    commit({".gitignore": "data", "data/x": "kept"})
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    program = """
from mlbench.launch.launcher import Launcher
launcher = Launcher()
launcher.revisions.side("main", [])
print(flush=True)
input()
"""
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        clear_abandoned()
        [left] = (tmp_path / "temp").iterdir()
        [shell] = psutil.Process(process.pid).children()
        shell.kill()  # as the end of a cluster job does
        process.kill()
    assert left.exists()
    with Launcher():
        assert not left.exists()
    assert Path("data/x").read_text() == "kept"


def gate_of(results):
    return gate(results, [], Limits(None, 100))


def test_any_edit_makes_the_rows_stale_and_the_same_command_measures_again(repository, run):
    reads = bench("", "pathlib.Path('a.json').read_text() + str(pathlib.Path('new').exists())")
    commit(reads | {"a.json": "1"})

    def measure():
        return run(*BOTH, output=repository / "speed")

    first = measure()
    assert gate_of(first)[0] == PASSED and measure()[1].record == first[1].record
    write({"a.json": "2"})
    assert "your files have changed" in gate_of(first)[1][-1]
    assert column(measure(), "seen") == ["1False", "2False"]
    write({"new": ""})
    results = measure()
    assert results[1].values["seen"] == "2True"
    git("commit", "-qam", "moved")
    assert "main has moved" in gate_of(results)[1][-1]
    assert column(measure(), "seen") == ["2True", "2True"]


@pytest.fixture
def generated(repository):
    """A tracked source, and its ignored product, which was built from an edit."""
    source = bench("import product; pathlib.Path('a.json').read_text()", "product.VALUE")
    commit(source | {".gitignore": "product.py", "product.in": "VALUE = 1", "a.json": ""})
    write({"product.in": "VALUE = 2", "product.py": "VALUE = 0"})


def test_a_product_that_both_sides_share_leaves_the_gate_undecided(generated, run):
    code, lines = gate_of(run(*BOTH))
    assert code == UNDECIDED and "product.in" in lines[-1] and "env.build" in lines[-1]
    write({"product.in": "VALUE = 1", "a.json": "a change that is read"})
    assert gate_of(run(*BOTH))[0] == PASSED


@pytest.mark.parametrize("guard", ["overlay", "confine"])
def test_each_side_is_built_in_its_own_copy(generated, repository, run, needs, guard):
    needs(guard)
    write({"train.py": "import product, torch\n" + TRAINS.replace("WIDTH", "product.VALUE")})
    before = contents(repository)
    build = f"env.build='cp -n product.in product.py; touch {repository}/stray; true'"
    if guard == "overlay":  # which shows a script the products at the checkout's own path
        script = ["workload=script", "workload.command=[train.py]", *ONCE]
        results = run(*script, "env.revision=main,worktree", build)
        assert column(results, "params") == [1, 2], column(results, "reason")
    else:
        with mock.patch.object(Launcher, "_guard", lambda *_: guard):
            results = run(*BOTH, build)
        assert column(results, "seen") == [1, 2] and gate_of(results)[0] == PASSED
    assert contents(repository) == before


def test_a_build_that_fails_says_why(generated, run, needs):
    needs("confine")
    with pytest.raises(UserError, match=r"exited with code 3.*no compiler"):
        run(*BOTH, "env.build='echo no compiler; exit 3'")
