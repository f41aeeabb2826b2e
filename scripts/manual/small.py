"""Stands in for `python` in the manual's commands, and runs each at a size that suits a CPU."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BRIEFLY = ["measure.sets=2", "measure.steps=2", "measure.seconds=0.5"]

_TOKENS = ["sweep.batch_size=2", "sweep.seq_len=8"]
_SIZES = {
    "bptt": ["model=symbol_tiny", "sweep.batch_size=2"],
    "lm_train": ["model=minimind_tiny", *_TOKENS],
    "lm_generate": ["model=minimind_tiny", "sweep.new_tokens=4"],
    "optimizers": ["model=decoder_tiny", *_TOKENS],
    "vla_infer": ["model=smolvla_tiny", "workload.frames=2"],
    "vla_train": ["model=tinyvla_tiny", "sweep.batch_size=2,4"],
}
_ON_THIS_MACHINE = {
    "device=mps": "device=cpu",
    "device=cuda": "device=cpu",
    "hydra/launcher=submitit_slurm": "hydra/launcher=submitit_local",
    "model.checkpoint=DIR": "model.checkpoint=pretrained_model",
    "workload.dataset=DIR": "workload.dataset=recordings",
}
_SHORT_RUNS = {
    "scripts/bench_coconut.py": "--rounds 3 --depth 2",
    "scripts/bench_generate.py": "--seconds 2 --trials 1",
    "scripts/bench_script.py": "--only plain --trials 1",
    "scripts/bench_tune.py": "rising --runs 1",
    "scripts/bench_why.py": "--help",
    "scripts/calibrate.py": "--trials 1 --cases every10",
    "scripts/check_estimate.py": "large",
    "scripts/kill_and_resume.py": "--kills 1",
    "scripts/survey.py": "lstm",
}


def main(arguments: list[str]) -> int:
    if arguments[:2] == ["-m", "mlbench"]:
        arguments = ["-m", "mlbench", *_smaller(arguments[2:])]
    elif (ROOT / arguments[0]).is_file():
        short = _SHORT_RUNS.get(arguments[0])
        arguments = [str(ROOT / arguments[0]), *(short.split() if short else arguments[1:])]
    print("$ python", *arguments, file=sys.stderr, flush=True)
    return subprocess.run([os.environ["REAL_PYTHON"], *arguments]).returncode


def _smaller(arguments: list[str]) -> list[str]:
    command = arguments[0]
    if command in ("estimate", "report", "cast", "resume") or {"--help", "--cfg"} & set(arguments):
        return arguments
    if command == "check":
        return [*arguments, "measure.seconds=2"]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own = [_ON_THIS_MACHINE.get(word, word) for word in arguments[:end]]
    own = [word for word in own if not word.startswith("hydra.launcher.partition")]
    given = dict(word.split("=", 1) for word in own if "=" in word)
    added = BRIEFLY
    if command == "tune":
        own = [word for word in own if not word.startswith("tune.seconds")]
        added = ["tune.seconds=15"]
        given.pop("tune.seconds", None)
    if end == len(arguments) and "workload._target_" not in given:
        added = [*added, *_sizes(given)]
    return [*own, *(word for word in added if word.split("=")[0] not in given), *arguments[end:]]


def _sizes(given: dict[str, str]) -> list[str]:
    name = given.get("workload") or given.get("experiment") or given.get("sweep") or "bptt"
    sizes = [size for workload in _SIZES if name.startswith(workload) for size in _SIZES[workload]]
    if "model.checkpoint" in given:
        return [size for size in sizes if not size.startswith("model=")]
    return sizes


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
