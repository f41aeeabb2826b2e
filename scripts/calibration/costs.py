"""What the harness itself costs, on a quiet machine."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from calibration.methods import measured
from calibration.summary import Target
from calibration.trivial import Millisecond
from mlbench.launch.launcher import Launcher


def measure(server: Launcher) -> list[Target]:
    def row(name: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            overrides = [f"workload._target_=calibration.trivial.{name}", "measure.seconds=3"]
            return measured(["workload=custom", *overrides], server, Path(folder))[0][0].values

    empty, phase = 1000 * row("Empty")["step_ms"], 1000 * row("EmptyPhase")["step_ms"]
    gap = row("Millisecond")["step_ms"] / median(_bare_loop_ms() for _ in range(40)) - 1
    point = _one_more_point(server) / min(_python("import torch")[0] for _ in range(3))
    light = [_imports_torch(argument) for argument in ("--help", "sweep.n_latent=-1")]
    return [
        Target("an empty step", "under 5 µs", f"{empty:.2f} µs", empty < 5),
        Target("a step of one empty phase", "under 5 µs", f"{phase:.2f} µs", phase < 5),
        Target("a 1 ms step against a bare loop", "within 1%", f"{gap:+.2%}", abs(gap) < 0.01),
        Target(
            "one more point, beyond its budget",
            "under 0.5 imports of torch",
            f"{point:.2f}",
            point < 0.5,
        ),
        Target(
            "`--help` or a config error imports torch",
            "no",
            "yes" if any(light) else "no",
            not any(light),
        ),
    ]


def _bare_loop_ms(steps: int = 25) -> float:
    step, began = Millisecond().step, time.perf_counter()
    for _ in range(steps):
        step()
    return 1000 * (time.perf_counter() - began) / steps


def _one_more_point(server: Launcher) -> float:
    """Seconds, planning and the report included, with a budget of next to nothing."""
    seconds = []
    for points in (2, 22):
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            overrides = [
                "workload._target_=calibration.trivial.Empty",
                f"+sweep.tag=range({points})",
            ]
            measured(["workload=custom", *overrides, "measure.seconds=0.001"], server, Path(folder))
        seconds.append(time.perf_counter() - began)
    return (seconds[1] - seconds[0]) / 20


def _python(program: str) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - began, done.stdout


def _imports_torch(argument: str) -> bool:
    program = (
        f"import sys, mlbench.main as m; m.main([{argument!r}]); print('torch' in sys.modules)"
    )
    return _python(program)[1].split()[-1] == "True"
