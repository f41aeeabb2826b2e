"""Are the figures right for small models of unlike kinds?

    python scripts/survey.py [NAME ...]

Each model goes through mlbench.training and mlbench.inference. Its parameters, samples and FLOPs
are checked against counts that owe nothing to mlbench, and its peak memory against the growth of a
plain process, which needs Linux. The exit code is 1 if a figure is wrong or missing.
"""

import argparse
import importlib
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

from surveyed import MODELS
from surveyed.growth import growth_mib
from surveyed.model import BATCH

from mlbench.launch.launcher import Launcher
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import Request
from mlbench.run import session
from mlbench.run.progress import Progress

ONE_STEP = ["device=cpu", "device.threads=1", "measure.sets=1", "measure.steps=1"]
FLOPS_TOLERANCE = 1e-4  # some releases of transformers make rotary angles with a small product
# A process also holds Python's objects and the kernels' own buffers, and rounds up to pages.
MEMORY_TOLERANCE, MEMORY_SLACK_MIB = 0.15, 1


def measure(name: str, route: str, server: Launcher) -> dict[str, Any]:
    workload = ["workload=custom", f"workload._target_=surveyed.{route}", f"+sweep.name={name}"]
    with tempfile.TemporaryDirectory() as folder:
        request = Request([*workload, *ONE_STEP, "measure.seconds=0.01"], output=Path(folder))
        [result] = session.run(Sweep(request), Progress(), server).results
        return result.values | {"samples": result.record.counts.get("samples")}


def true_figures(name: str, route: str) -> dict[str, float] | None:
    """None if the model cannot take this route."""
    model, training = MODELS[name](), route == "training"
    if training and model.loss is None:
        return None
    figures = {
        "params": model.params(),
        "trainable_params": model.trainable_params(),
        "samples": BATCH,
        "flops": model.flops(training),
    }
    del model
    return figures | {"peak_mib": growth_mib(MODELS[name], training)}


def faults(row: dict[str, Any], true: dict[str, float]) -> list[str]:
    if row["status"] != "ok":
        return [f"{row['status']}: {row['reason']}"]
    allowed = {
        "flops": FLOPS_TOLERANCE * true["flops"],
        "peak_mib": MEMORY_TOLERANCE * true["peak_mib"] + MEMORY_SLACK_MIB,
    }
    found = []
    for figure, value in true.items():
        if row.get(figure) is None:
            found.append(f"{figure} is empty ({row.get(f'{figure}_reason')})")
        elif abs(row[figure] - value) > allowed.get(figure, 0):
            found.append(f"{figure} is {row[figure]:,}, not {value:,}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    names = parser.parse_args().names or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Choose from {', '.join(MODELS)}.")
    if sys.platform != "linux":
        parser.error("the survey reads a process's memory from /proc. Run it on Linux.")
    importlib.import_module("transformers.modeling_utils")  # once, not in each fresh process
    wrong = 0
    with Launcher() as server:
        for name in names:
            for route in ("training", "inference"):
                with multiprocessing.get_context("fork").Pool(1) as fresh_process:
                    true = fresh_process.apply(true_figures, (name, route))
                if true is None:
                    continue
                row = measure(name, route, server)
                found = faults(row, true)
                wrong += bool(found)
                verdict = f"WRONG: {'; '.join(found)}" if found else "right"
                memory = f"{row.get('peak_mib') or float('nan'):5.1f} of {true['peak_mib']:5.1f}"
                print(f"{name:12} {route:10} {memory} MiB  {verdict}", flush=True)
    print(f"Runs with a wrong figure: {wrong}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
