"""Which imported files a worker takes for the user's own."""

import hashlib
import importlib.util
import os
import sys
import time
from types import ModuleType

import pytest

from mlbench.core.protocol import SourceFile
from mlbench.worker.imports import ImportLog

DIGEST = hashlib.sha256(b"x = 1").hexdigest()


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes a file and registers its module, without running it."""
    monkeypatch.chdir(tmp_path)

    def imported(name, relative):
        path = tmp_path / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x = 1")
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        return path

    return imported


def test_only_the_users_files_and_the_targets_package_are_listed(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    imported("helper", "lib/helper.py")
    imported("theirs", "site-packages/theirs.py")
    imported("debians", "dist-packages/debians.py")
    imported("ours.layers", "site-packages/ours/layers.py")
    imported("kernel", "cache/kernel.py")
    imported("__main__", "script.py")
    files = ImportLog().read("ours.train.Step").files
    assert files["helper"] == SourceFile("lib/helper.py", DIGEST)
    assert files["ours.layers"] == SourceFile("site-packages/ours/layers.py", DIGEST)
    assert files[__name__].path == __file__  # outside the working directory
    assert not files.keys() & {"theirs", "debians", "kernel", "__main__", "os", "torch", "mlbench"}
    assert "mlbench" not in ImportLog().read("mlbench.workloads.known.Repeated").files


def test_a_file_keeps_the_digest_that_it_had_when_first_seen(imported):
    path, log = imported("helper", "helper.py"), ImportLog()
    log.read("a.B")
    path.write_text("x = 2")
    assert log.read("a.B").files["helper"].digest == DIGEST
    assert ImportLog().read("a.B").files["helper"].digest != DIGEST


def test_a_file_written_after_the_start_is_marked_even_if_it_is_backdated(imported):
    imported("early", "early.py")
    log, started_ns = ImportLog(), time.time_ns()
    late = imported("late", "late.py")
    os.utime(late, (0, 0))
    while late.stat().st_ctime_ns <= started_ns:  # a file system's clock is coarse
        os.utime(late, (0, 0))
    assert log.read("a.B").just_written == ["late"]


def test_odd_modules_are_neither_woken_nor_listed(monkeypatch):
    class Lazy(ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was read")

    invented = ModuleType("invented")
    invented.__file__ = "<generated>"
    odd = {"lazy": Lazy("lazy"), "invented": invented, "blocked": None}
    with monkeypatch.context() as patch:
        for name, module in odd.items():
            patch.setitem(sys.modules, name, module)
        files = ImportLog().read("a.B").files
    assert not files.keys() & odd.keys()
