"""The user's files among a worker's imports, and the libraries loaded ahead of need."""

import hashlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest
from conftest import ONCE

from mlbench.core.protocol import SourceFile
from mlbench.worker.imports import ImportLog, preload_for_forks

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
    files = ImportLog(Path.cwd()).read("ours.train.Step").files
    assert files["helper"] == SourceFile("lib/helper.py", DIGEST)
    assert files["ours.layers"] == SourceFile("site-packages/ours/layers.py", DIGEST)
    assert files[__name__].path == __file__  # outside the working directory
    assert not files.keys() & {"theirs", "debians", "kernel", "__main__", "os", "torch", "mlbench"}
    assert "mlbench" not in ImportLog(Path.cwd()).read("mlbench.workloads.known.Repeated").files


def test_a_file_keeps_the_digest_that_it_had_when_first_seen(imported):
    path, log = imported("helper", "helper.py"), ImportLog(Path.cwd())
    log.read("a.B")
    path.write_text("x = 2")
    assert log.read("a.B").files["helper"].digest == DIGEST
    assert ImportLog(Path.cwd()).read("a.B").files["helper"].digest != DIGEST


def test_a_file_written_after_the_start_is_marked_even_if_it_is_backdated(imported):
    imported("early", "early.py")
    log, started_ns = ImportLog(Path.cwd()), time.time_ns()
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
        files = ImportLog(Path.cwd()).read("a.B").files
    assert not files.keys() & odd.keys()


def test_a_package_that_starts_cuda_is_left_to_the_workers(tmp_path, monkeypatch):
    """As transformers does for Qwen3.5: it looks for the package, and forgives a failed import."""
    (tmp_path / "fla.py").write_text("raise SystemExit('this would have started CUDA')")
    (tmp_path / "looks.py").write_text("import importlib.util as u\nfound = u.find_spec('fla')")
    (tmp_path / "needs.py").write_text("try:\n    import fla\nexcept Exception:\n    fla = None")
    monkeypatch.syspath_prepend(tmp_path)
    preload_for_forks(["needs", "looks"])
    assert sys.modules.pop("looks").found and not {"fla", "needs"} & sys.modules.keys()


def test_a_timed_worker_starts_no_pool_of_compilers(run, here):
    Path("pool.py").write_text(
        "from torch._inductor import config\n"
        "class Step:\n"
        "    def step(self): pass\n"
        "    def facts(self): return {'compilers': config.compile_threads}"
    )
    words = ["workload=custom", "workload._target_=pool.Step", *ONCE, "measure.warmup=0"]
    [result] = run(*words)
    assert result.values["compilers"] == 1
