"""Kill a sweep outright at random moments. Each time its folder must load, and resume whole.

python scripts/kill_and_resume.py [--kills 20]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

import mlbench

POINTS = 8
SWEEP = [
    *(sys.executable, "-m", "mlbench", "workload=custom", "-m", "measure.seconds=0.3"),
    *("workload._target_=calibration.trivial.Empty", f"+sweep.tag=range({POINTS})"),
]
MARK = uuid.uuid4().hex  # in the environment of every process that the sweeps start
OPTIONS = {
    "env": os.environ | {"PYTHONPATH": str(Path(__file__).parent), "KILL_AND_RESUME": MARK},
    "stdout": subprocess.DEVNULL,
    "stderr": subprocess.DEVNULL,
}


def start(folder: Path) -> subprocess.Popen:
    """Returns once the sweep has a folder: before that there is nothing to lose."""
    process = subprocess.Popen([*SWEEP, f"hydra.sweep.dir={folder}"], **OPTIONS)
    while not (folder / "sweep.json").exists() and process.poll() is None:
        time.sleep(0.005)
    return process


def survivors() -> list[psutil.Process]:
    marked = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("KILL_AND_RESUME") == MARK
    ]
    return psutil.wait_procs(marked, timeout=5)[1]


def kill_and_resume(folder: Path, delay: float) -> tuple[int, list[str]]:
    process = start(folder)
    time.sleep(delay)
    process.kill()
    process.wait()
    faults = ["a process outlived the sweep"] * any(p.status() != "zombie" for p in survivors())
    rows = mlbench.load(folder)
    files = [folder / point / "result.json" for point in rows.point[rows.status == "ok"]]
    before = [file.read_bytes() for file in files]
    code = subprocess.run([*SWEEP[:3], "resume", str(folder)], **OPTIONS).returncode
    faults += ["a row is not ok"] * (
        code != 0 or list(mlbench.load(folder).status) != ["ok"] * POINTS
    )
    faults += ["a finished record changed"] * (before != [file.read_bytes() for file in files])
    return len(files), faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    kills, failed = parser.parse_args().kills, 0
    with tempfile.TemporaryDirectory() as scratch:
        process, began = start(Path(scratch, "whole")), time.monotonic()
        process.wait()
        length = time.monotonic() - began
        for number in range(kills):
            delay = random.uniform(0, length)
            finished, faults = kill_and_resume(Path(scratch, str(number)), delay)
            failed += bool(faults)
            print(
                f"killed at {delay:4.1f} s with {finished:2} finished: {'; '.join(faults) or 'ok'}"
            )
    print(f"{kills - failed} of {kills} resumed whole")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
