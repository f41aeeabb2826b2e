"""Does `workload=script` read within 3% of a script's own steady pace?

    python scripts/bench_script.py [--only plain,hydra] [--seconds 30] [--trials 3]

While mlbench measures an example, a copy of it that runs alone gets the machine for as long in
between, so that the machine's changes of pace fall on both. That copy's only addition is a hook
that notes the time of each update. The median error must meet the target.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from unittest import mock

from mlbench.engine.sets import SetTimer
from mlbench.launch.runs import why_unavailable
from mlbench.launch.scratch import Scratch
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import Request
from mlbench.run import session
from mlbench.run.progress import Progress

TARGET, START_TARGET_S = 0.03, 0.3
EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "scripts"
COMMANDS = {
    "plain": ["plain.py", "--width", "512", "--batch-size", "128"],
    "lightning": ["with_lightning.py", "--width", "512", "--batch-size", "128"],
    "transformers": ["with_transformers.py", "--width", "64"],
    "hydra": ["with_hydra.py", "width=512", "batch_size=128"],
}
STRETCH_S = 0.4
# For each line on its input it runs for a stretch, and reports the steps after the first tenth.
ALONE = f"""
import os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

_, report, *sys.argv = sys.argv
ends = []

def note(*_):
    ends.append(time.perf_counter())
    if ends[-1] - ends[0] > {STRETCH_S}:
        timed = ends[len(ends) // 10 :]
        os.write(int(report), f"{{timed[-1] - timed[0]}} {{len(timed) - 1}}\\n".encode())
        if not sys.stdin.readline():
            os._exit(0)
        ends.clear()

register_optimizer_step_post_hook(note)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextlib.contextmanager
def running_alone(command: list[str]) -> Iterator[Callable[[], list[float]]]:
    """Gives a function that runs one stretch, and returns its seconds and steps."""
    reports, report = os.pipe()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with (
        open("alone.txt", "w") as log,
        open(reports) as lines,
        subprocess.Popen(
            [sys.executable, "-c", ALONE, str(report), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[report],
            bufsize=0,
        ) as process,
    ):
        os.close(report)
        lines.readline()  # its warm-up

        def stretch() -> list[float]:
            process.stdin.write(b"\n")
            return [float(word) for word in lines.readline().split()]

        yield stretch


def trial(command: list[str], seconds: float) -> tuple[float, float]:
    """The milliseconds of a step alone, and as mlbench reads it."""
    overrides = ["workload=script", f"workload.command={json.dumps(command)}", "device=cpu"]
    overrides += ["device.threads=1", f"measure.seconds={seconds}", "measure.interval=0"]
    stretches, time_round, owed_s = [], SetTimer._time_round, 0.0
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        running_alone(command) as stretch,
    ):

        def round_then_alone(*arguments: object) -> None:
            nonlocal owed_s
            began = time.perf_counter()
            time_round(*arguments)
            owed_s += time.perf_counter() - began
            if owed_s > STRETCH_S:
                stretches.append(stretch())
                owed_s = 0

        with mock.patch.object(SetTimer, "_time_round", round_then_alone):
            [result] = session.run(Sweep(Request(overrides)), Progress()).results
    spent_s, steps = map(sum, zip(*stretches, strict=True))
    return 1000 * spent_s / steps, result.values["step_ms"]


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
    parser.add_argument("--seconds", type=float, default=30, help="mlbench's budget for each")
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    missed = False
    for guard in ("overlay", "confine"):
        if (added_s := guard_start_s(guard)) is not None:
            missed |= added_s > START_TARGET_S
            print(
                f"{guard:13} adds {added_s:.2f} s  {'MISSED' if added_s > START_TARGET_S else 'ok'}"
            )
    if hasattr(os, "sched_setaffinity"):  # the cores of a virtual machine differ in pace
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for name in args.only.split(","):
        file, *arguments = COMMANDS[name]
        command = [str(EXAMPLES / file), *arguments]
        trials = [trial(command, args.seconds) for _ in range(args.trials)]
        alone, errors = [own for own, _ in trials], [read / own - 1 for own, read in trials]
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
