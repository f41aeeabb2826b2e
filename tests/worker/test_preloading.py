"""What the fork server imports ahead of need, and what a timed worker does not start."""

import sys
from pathlib import Path

from conftest import ONCE

from mlbench.worker.imports import preload_for_forks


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
