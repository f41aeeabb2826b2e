"""env.python and env.vars: each side runs its own packages, and its record says which."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from conftest import ONCE, column
from packaging.requirements import Requirement

import mlbench
from mlbench.core import protocol
from mlbench.core.errors import UserError
from mlbench.launch.other_python import OtherPython, find_python
from mlbench.plan.grammar import parse
from mlbench.report.table import table

OWN_PACKAGES = Path(sysconfig.get_path("purelib"))
BENCH = """
import importlib.util, sys, torch, msgspec

class Step:
    def step(self):
        with mlbench.phase("sum"):
            return self.output()

    def output(self):
        return torch.tensor([getattr(msgspec, "PLANTED", 1.0)])

    def facts(self):
        return {"prefix": sys.prefix, "has_hydra": bool(importlib.util.find_spec("hydra"))}

import mlbench
"""


def make_environment(folder):
    """An empty venv. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/*/site-packages"))


def plant(packages, name, version, source=""):
    (packages / f"{name}.py").write_text(source)
    about = packages / f"{name}-{version}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (about / "top_level.txt").write_text(name)


def link_with_dependencies(name, packages, extras=("",)):
    distribution = metadata.distribution(name)
    listed = distribution.read_text("RECORD").splitlines()
    for top in {line.partition(",")[0].partition("/")[0] for line in listed}:
        if top not in ("..", "__pycache__") and not (packages / top).exists():
            (packages / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": one}) for one in extras):
            link_with_dependencies(needed.name, packages, ("", *needed.extras))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """An environment with torch, and with another version of msgspec than this one's."""
    folder = tmp_path_factory.mktemp("other")
    packages = make_environment(folder)
    link_with_dependencies("torch", packages)
    plant(packages, "msgspec", "0.1", "PLANTED = 1.25")
    return folder


def test_each_side_runs_and_records_its_own_packages(other, here, run):
    Path("bench.py").write_text(BENCH)
    sweep = ["workload=custom", "workload._target_=bench.Step", f"env.python=null,{other}", *ONCE]
    ours, theirs = results = run(*sweep)
    assert column(results, "prefix") == [sys.prefix, str(other)], column(results, "reason")
    assert column(results, "has_hydra") == [True, False]
    assert theirs.values["drift_max"] == 0.25
    assert theirs.values["sum_ms"] > 0
    assert list(theirs.record.imports) == ["bench"]
    own_version = metadata.version("msgspec")
    assert theirs.record.environment.packages["msgspec"] == "0.1"
    assert theirs.record.baseline.packages["msgspec"] == own_version
    assert theirs.record.environment.versions["transformers"] is None
    assert ours.record.environment.versions["transformers"] == metadata.version("transformers")
    assert f"python={other}: msgspec 0.1" in table(results).heading


def test_compare_sends_a_function_by_value(other, here):
    def build():
        import torch

        return torch.nn.Linear(3, 2), torch.ones(4, 3)

    options = {"overrides": [f"env.python={other}", "device=cpu", *ONCE], "quiet": True}
    [row] = mlbench.compare(mlbench.inference(build), **options).to_dict("records")
    assert (row["status"], row["params"]) == ("ok", 8)


def test_a_script_runs_there(other, here, run):
    Path("train.py").write_text(
        f"import sys, torch\nassert sys.prefix == {str(other)!r}\n"
        "layer = torch.nn.Linear(3, 1)\noptimizer = torch.optim.SGD(layer.parameters())\n"
        "while True:\n    layer(torch.ones(2, 3)).sum().backward()\n    optimizer.step()"
    )
    results = run("workload=script", "workload.command=[train.py]", f"env.python={other}", *ONCE)
    assert column(results, "params") == [4], column(results, "reason")


def test_a_variable_is_set_before_torch_is_imported(here, run):
    Path("verbose.py").write_text(
        "import torch\nclass Step:\n    def step(self): pass\n"
        "    def facts(self): return {'seen': torch._dynamo.config.verbose}"  # read on import
    )
    sweep = ["workload=custom", "workload._target_=verbose.Step", *ONCE]
    assert column(run(*sweep), "seen") == [False]
    assert column(run(*sweep, "+env.vars.TORCHDYNAMO_VERBOSE=1"), "seen") == [True]


def test_it_borrows_mlbench_and_the_users_folders_but_no_package(tmp_path, monkeypatch):
    packages = make_environment(tmp_path / "env")
    plant(packages, "torch", "2.12.0")
    plant(packages, "cloudpickle", "9")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/look.py").write_text(
        "import importlib.util, json, subprocess\n"
        "from mlbench.core.interpreter import python_command\n"
        "def where(names):\n"
        "    specs = map(importlib.util.find_spec, names)\n"
        "    print(json.dumps([spec and spec.origin for spec in specs]))\n"
        "def twice(names):  # the second as a worker that is not forked would\n"
        "    where(names)\n"
        "    subprocess.run(python_command('look', 'where', names))\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "mine")
    monkeypatch.setenv("PYTHONPATH", str(OWN_PACKAGES))
    python = OtherPython(str(tmp_path / "env"), os.environ)
    names = ["mlbench", "cloudpickle", "torch", "numpy"]
    command = python.command(tmp_path / "scratch", "look", "twice", names)
    first, second = subprocess.check_output(command, env=python.variables).splitlines()
    assert first == second
    lent, cloudpickle, torch, numpy = json.loads(first)
    assert Path(lent).samefile(mlbench.__file__)
    assert (Path(cloudpickle).parent, Path(torch).parent, numpy) == (packages, packages, None)


def test_a_python_is_found_by_path_folder_home_or_name_and_stays_a_link(tmp_path, monkeypatch):
    make_environment(tmp_path / "env")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"))
    typed = [one.value for one in parse("env.python=env/bin/python,env,~/env,python")]
    assert [find_python(one) for one in typed] == [str(tmp_path / "env/bin/python")] * 4


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("nowhere", "no such Python here or on PATH"),
        (".", "that folder has no bin/python"),
        ("''", "env.python is empty"),
        ("text", "cannot be run"),
        (shutil.which("false"), r"does not run as a Python \(exit code 1\)"),
        ("bare", "has no torch. Run: .*bare/bin/python -m pip install torch"),
        ("old_torch", "has torch 2.4.1, which mlbench does not support"),
        ("old_python", "is Python 3.10. Use an environment with Python 3.11"),
    ],
)
def test_a_python_that_cannot_serve_is_refused(here, run, tmp_path, python, message):
    Path("text").touch()
    make_environment(tmp_path / "bare")
    plant(make_environment(tmp_path / "old_torch"), "torch", "2.4.1")
    pretend = make_environment(tmp_path / "old_python") / "pretend.pth"
    pretend.write_text("import sys, json, sysconfig; sys.version_info = (3, 10, 0)")
    with pytest.raises(UserError, match=message):
        run(f"env.python={python}")


@pytest.fixture
def installed(fake):
    """What the fake environments `old` and `new` hold. A test may change it."""
    both = {"python": "3.99.0", "cpus": 1, "numpy": "2.0", "unused": "1"}
    held = {"old": both | {"torch": "2.13.0"}, "new": both | {"torch": "2.14.1", "unused": "2"}}

    start_alone = fake.start_alone

    def start(launch, log=None):
        own, worker = held[launch.python], start_alone(launch, log)
        usual = worker.ask

        def ask(command, *arguments, **options):
            match command:
                case protocol.DescribeMachine():
                    versions = {name: own[name] for name in ("python", "torch")}
                    counts = {"cuda": 0, "mps": 0, "cpu": own["cpus"]}
                    return protocol.Machine(versions, counts, {}, {})
                case protocol.ListPackages():
                    return {name: {name: own[name]} for name in ("torch", "numpy", "unused")}
                case protocol.ListModules():
                    return ["torch", "numpy.random"]
            return usual(command, *arguments, **options)

        worker.ask = ask
        return worker

    fake.start_alone = start
    return held


def test_the_heading_names_the_imported_versions_that_differ(installed, simulate):
    def heading(output):
        return table(simulate("env.python=old,new", output=output).results).heading

    assert heading("torch")[2:] == ["python=old: torch 2.13.0", "python=new: torch 2.14.1"]
    installed["new"] |= {"torch": "2.13.0"}
    _, machine, same = heading("nothing")
    assert machine.endswith("torch 2.13.0") and "same versions" in same
    installed["new"] |= {"python": "3.98.1", "numpy": "2.4"}
    assert heading("others")[-1] == "python=new: python 3.98.1, numpy 2.4"


def test_resuming_warns_only_of_a_change_within_one_environment(installed, simulate):
    simulate("env.python=old,new", "+sweep.ms=10")
    assert "warning" not in simulate("env.python=old,new", "+sweep.ms=10,11").said
    installed["new"]["numpy"] = "2.4"
    said = simulate("env.python=old,new", "+sweep.ms=10,11,12").said
    assert "measured, numpy in new was 2.0 and is 2.4. Ratios" in said


@pytest.mark.parametrize("upgraded", [False, True])
def test_sets_are_not_added_across_an_upgrade_of_the_baseline(installed, simulate, upgraded):
    sweep = ["env.python=new", "+baseline.python=old", "measure.interval=0"]
    simulate(*sweep, "measure.seconds=5")
    if upgraded:
        installed["old"]["torch"] = "2.13.1"
    record = simulate(*sweep, "measure.seconds=10").results[-1].record
    assert record.timing.additions == (not upgraded)
    assert record.baseline.versions["torch"] == installed["old"]["torch"]


@pytest.mark.parametrize("sweep", ["env.python=new,old", "env.python=new +baseline.python=old"])
def test_a_device_that_one_environment_lacks_is_refused(installed, simulate, sweep):
    installed["old"]["cpus"] = 0
    with pytest.raises(UserError, match=r"With env\.python=old: No cpu device"):
        simulate(*sweep.split(), "device=cpu")


def test_bytecode_is_not_sent_to_another_version_of_python(installed, fake, tmp_path, monkeypatch):
    class Local:
        def step(self):
            pass

    monkeypatch.setattr("mlbench.run.session.Launcher", lambda: contextlib.nullcontext(fake))
    with pytest.raises(UserError, match=r"Python 3\.99\.0 cannot run\. Define it at the top"):
        mlbench.compare(Local, overrides=["env.python=old"], output=tmp_path, quiet=True)
