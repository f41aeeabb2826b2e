"""Does a sweep ten times as large cost ten times as much, and no more memory?

    python scripts/bench_scale.py

The exit code is 1 if a target is missed.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import mlbench


class Cost(NamedTuple):
    seconds: float
    workers: int
    mib: float


def sweep(points: int, folder: Path) -> Cost:
    """Memory is the peak over the parent, the server and the workers, shared pages counted once."""
    command = [sys.executable, "-m", "mlbench", "workload=custom", "-m", "measure.seconds=0.01"]
    command += ["workload._target_=calibration.trivial.Empty", f"+sweep.tag=range({points})"]
    began, workers, size = time.monotonic(), 0, 0
    process = psutil.Popen(
        [*command, f"hydra.sweep.dir={folder}"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = process.children(recursive=True)
            workers = max(workers, len(family) - 1)
            memory = [one.memory_full_info() for one in (process, *family)]
            size = max(size, sum(getattr(one, "pss", one.uss) for one in memory))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"The sweep of {points} points failed.")
    return Cost(time.monotonic() - began, workers, size / 2**20)


def seconds_to_load(source: Path, folder: Path, count: int) -> float:
    """Copies of one record, each with the default 8 sets of 20 rounds."""
    record = json.loads(sorted(source.glob("*/result.json"))[-1].read_text())
    for timing in (record["timing"], record["baseline"]["timing"]):
        first = timing["sets"][0]
        timing["sets"] = [first | {"rounds": (first["rounds"] * 20)[:20]}] * 8
    for index in range(count):
        (folder / str(index)).mkdir(parents=True)
        text = json.dumps(record | {"id": str(index)}, indent=1)
        (folder / str(index) / "result.json").write_text(text)
    began = time.monotonic()
    if len(mlbench.load(folder)) != count:
        sys.exit("Some records were not loaded.")
    return time.monotonic() - began


def main() -> int:
    # 20 and 200 points beside their baseline, so that both fill whole groups.
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (sweep(points, Path(scratch, str(points))) for points in (21, 201))
        load_s = seconds_to_load(Path(scratch, "21"), Path(scratch, "copies"), 2000)
    for points, cost in ((21, small), (201, large)):
        print(f"{points} points: {cost.seconds:.1f} s, {cost.workers} workers, {cost.mib:.0f} MiB")
    print(f"time ratio {large.seconds / small.seconds:.1f} (at most 13)")
    print(f"memory ratio {large.mib / small.mib:.2f} (at most 1.25)")
    print(f"2,000 records load in {load_s:.1f} s")
    met = large.seconds <= 13 * small.seconds and large.mib <= 1.25 * small.mib
    return int(not met or large.workers > small.workers)


if __name__ == "__main__":
    sys.exit(main())
