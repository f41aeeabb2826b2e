"""Does `workload=script` read within 3% of a script's own steady pace?

    python scripts/bench_script.py [--only plain,hydra] [--seconds 6] [--trials 3]

Each example runs alone and under mlbench in turn, and each measurement is compared with the runs
alone before and after it. Alone, the only addition is a hook that notes the time of each update.
The median error must meet the target. If the runs alone differ much, the machine was not quiet.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import mlbench
from mlbench.launch.runs import why_unavailable
from mlbench.launch.scratch import Scratch

TARGET, START_TARGET_S = 0.03, 0.3
EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "scripts"
COMMANDS = {
    "plain": ["plain.py", "--width", "512", "--batch-size", "128"],
    "lightning": ["with_lightning.py", "--width", "512", "--batch-size", "128"],
    "transformers": ["with_transformers.py", "--width", "64"],
    "hydra": ["with_hydra.py", "width=512", "batch_size=128"],
}
# Arguments: the file for the result, the seconds to time, and the command.
ALONE = """
import os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP = 40
_, result, seconds, *sys.argv = sys.argv
ends = []

def note(*_):
    ends.append(time.perf_counter())
    if len(ends) > WARMUP and ends[-1] - ends[WARMUP] > float(seconds):
        with open(result, "w") as file:
            print(1000 * (ends[-1] - ends[WARMUP]) / (len(ends) - 1 - WARMUP), file=file)
        os._exit(0)

register_optimizer_step_post_hook(note)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_python(arguments: list[str], folder: str) -> None:
    """On one CPU thread, and with its output in a file, as a worker's is."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    log = Path(folder, "log.txt")
    with log.open("w") as output:
        command = [sys.executable, *arguments]
        ended = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output)
    if ended.returncode:
        sys.exit(log.read_text())


def alone_ms(command: list[str], seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "step_ms.txt")
        run_python(["-c", ALONE, str(result), str(seconds), *command], folder)
        return float(result.read_text())


def measured_ms(command: list[str], seconds: float) -> float:
    overrides = ["workload=script", f"workload.command={json.dumps(command)}", "device=cpu"]
    overrides += ["device.threads=1", f"measure.seconds={seconds}", "hydra.run.dir=sweep"]
    with tempfile.TemporaryDirectory() as folder:
        run_python(["-m", "mlbench", *overrides], folder)
        return float(mlbench.load(Path(folder, "sweep"))["step_ms"].iloc[0])


def guard_start_s(guard: str) -> float | None:
    """What the guard adds to the start and end of a command that does nothing."""
    with contextlib.closing(Scratch()) as space:
        times = []
        for _ in range(9):
            began = time.perf_counter()
            if why_unavailable(guard, space, network=False):
                return None
            times.append(time.perf_counter() - began)
    return median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(COMMANDS), help="examples, with commas")
    parser.add_argument("--seconds", type=float, default=6, help="mlbench's budget for each")
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    missed = False
    for guard in ("overlay", "confine"):
        if (added_s := guard_start_s(guard)) is not None:
            missed |= added_s > START_TARGET_S
            print(
                f"{guard:13} adds {added_s:.2f} s  {'MISSED' if added_s > START_TARGET_S else 'ok'}"
            )
    for name in args.only.split(","):
        file, *arguments = COMMANDS[name]
        command = [str(EXAMPLES / file), *arguments]
        alone, errors = [alone_ms(command, args.seconds / 2)], []
        for _ in range(args.trials):
            measured = measured_ms(command, args.seconds)
            alone.append(alone_ms(command, args.seconds / 2))
            errors.append(measured / fmean(alone[-2:]) - 1)
        met = abs(median(errors)) <= TARGET
        missed |= not met
        print(
            f"{name:13} alone {min(alone):.2f} to {max(alone):.2f} ms, error {median(errors):+.1%} "
            f"({min(errors):+.1%} to {max(errors):+.1%})  {'ok' if met else 'MISSED'}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
