"""How often `why` names a planted fault first, and `bisect` its commit.

    python scripts/bench_why.py [quiet busy harmless cost bisect] [--seconds 20] [--output DIR]

A second run goes on from the trials in DIR. The exit code is 1 if a target is missed.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from calibration.neighbour import neighbour
from slowdowns.changes import FAULTS, HARMLESS, Change

import mlbench

PROJECTS = Path(__file__).resolve().parent / "slowdowns"
PARTS = ["quiet", "busy", "harmless", "cost", "bisect"]
COMMITS = 64
# It sleeps for 15% of what the rest of the step took, whatever the machine.
SLOWER = Change(
    "a wait",
    "control/train.py",
    "    optimizer.step()\n",
    "    optimizer.step()\n    time.sleep(0.15 * (time.perf_counter() - began))\n",
)
Trial = dict[str, Any]


def commit(folder: Path, subject: str) -> str:
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["add", "-A"], [*who, "commit", "-qm", subject]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def start(change: Change, folder: Path) -> Path:
    """A repository of the change's project."""
    project = folder / "project"
    shutil.copytree(PROJECTS / Path(change.file).parent, project)
    (project / ".gitignore").write_text("__pycache__\n")
    subprocess.run(["git", "init", "-qb", "main"], cwd=project, check=True)
    commit(project, "Start")
    return project


def apply(change: Change, project: Path) -> Path:
    file = project / Path(change.file).name
    assert change.old in file.read_text(), change.name
    file.write_text(file.read_text().replace(change.old, change.new))
    return file


def run(project: Path, output: Path, *words: str, is_brief: bool = False) -> float:
    """Its seconds. What it prints is kept beside its folder."""
    program = [PROJECTS / "brief.py"] if is_brief else ["-m", "mlbench"]
    command = [sys.executable, *program, *words, f"hydra.sweep.dir={output}", "--", "train.py"]
    began = time.monotonic()
    with output.with_suffix(".txt").open("w") as log:
        subprocess.run(command, cwd=project, stdout=log, stderr=log, check=False)
    return time.monotonic() - began


def operator_table(project: Path) -> dict[str, dict[str, float]]:
    command = [sys.executable, PROJECTS / "profiled.py", "train.py"]
    with (project.parent / "table.txt").open(
        "w+"
    ) as printed:  # a loader's worker would hold a pipe
        subprocess.run(command, cwd=project, stdout=printed, stderr=subprocess.DEVNULL, check=True)
        printed.seek(0)
        return json.loads(printed.readlines()[-1])


def peer_finds(change: Change, before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Generously: the operator that rose most need only be one that the planted line calls."""
    rises = {
        op: row[change.kind] - before.get(op, {}).get(change.kind, 0) for op, row in after.items()
    }
    return bool(re.search(str(change.operators), max(rises, key=rises.__getitem__)))


def why_trials(changes: list[Change], folder: Path, part: str, keys: list[str]) -> list[Trial]:
    """One command for all the changes to a project, each of which is a branch from main."""
    project = start(changes[0], folder)
    before = operator_table(project) if part == "quiet" else {}
    trials, revisions = [], {}
    for change in changes:
        subprocess.run(["git", "checkout", "-q", "--detach", "main"], cwd=project, check=True)
        file = apply(change, project)
        revisions[commit(project, change.name)[:10]] = file.read_text().splitlines()
        has_peer = part == "quiet" and change.operators is not None
        is_found = has_peer and peer_finds(change, before, operator_table(project))
        trials.append({"name": change.name, "peer": is_found})
    keys = [*keys, "env.revision=main," + ",".join(f"'{one}'" for one in revisions), "-m"]
    with neighbour(active=part == "busy"):
        seconds = run(project, folder / "why", "why", *keys, is_brief=part != "cost")
    if part == "cost":
        trials[0]["plain_seconds"] = run(project, folder / "plain", *keys)
    causes, rows = mlbench.load_causes(folder / "why"), mlbench.load(folder / "why")
    for change, trial, (revision, lines) in zip(changes, trials, revisions.items(), strict=True):
        [row] = rows[rows.revision == revision].itertuples()
        is_right = row.ratio > 0 and names_it(change, lines, causes[causes.point == row.point])
        trial |= {"ratio": row.ratio, "seconds": seconds / len(changes), "is_right": bool(is_right)}
    return trials


def names_it(change: Change, lines: list[str], causes: pd.DataFrame) -> bool:
    if change.kind is None:
        return causes.empty
    planted = {number for number, text in enumerate(lines, 1) if change.blame in text}
    for first in causes[(causes.kind == change.kind) & (causes["rank"] == 1)].itertuples():
        if change.kind == "setting":
            return change.blame in first.function
        return first.file == Path(change.file).name and first.line in planted
    return False


def bisect_trial(number: int, folder: Path) -> Trial:
    project, culprit = start(SLOWER, folder), None
    planted = random.Random(number).randrange(COMMITS)
    for at in range(COMMITS):
        with (project / "world.py").open("a") as file:
            file.write(f"# Note {at}\n")
        if at == planted:
            apply(SLOWER, project)
        made = commit(project, f"Change {at}")
        culprit = made if at == planted else culprit
    seconds = run(project, folder / "bisect", "bisect", f"HEAD~{COMMITS}..HEAD")
    found = mlbench.load(folder / "bisect").query("culprit")
    trial = {"name": f"commit {planted}", "seconds": seconds, "ratio": found.ratio.max()}
    return trial | {"is_right": list(found.revision) == [culprit]}


def trials_of(part: str, options: argparse.Namespace) -> Iterator[Trial]:
    changes = HARMLESS if part == "harmless" else FAULTS
    lots = [list(own) for _, own in groupby(changes, lambda change: Path(change.file).parent)]
    keys = [f"measure.seconds={options.seconds}"]
    if part == "cost":
        lots, keys = [lot[4:5] for lot in lots], []
    for number in range(options.bisections if part == "bisect" else len(lots)):
        folder = options.output.absolute() / f"{part}-{number}"
        if not (saved := folder / "trials.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # it was cut short
            if part == "bisect":
                saved.write_text(json.dumps([bisect_trial(number, folder)]))
            else:
                saved.write_text(json.dumps(why_trials(lots[number], folder, part, keys)))
        for trial in json.loads(saved.read_text()):
            figures = f"{trial['ratio']:5.2f}× {trial['seconds']:4.0f} s"
            outcome = "right" if trial["is_right"] else "WRONG"
            print(f"{folder.name:12}{outcome} {figures}  {trial['name']}", flush=True)
            yield trial


def meets_target(part: str, trials: list[Trial]) -> bool:
    right = sum(trial["is_right"] for trial in trials)
    said, is_met = f"{right} of {len(trials)} right", right >= 0.9 * len(trials)
    if part == "quiet":
        said += f", and torch.profiler {sum(trial['peer'] for trial in trials)}"
    elif part == "harmless":
        is_met = right >= 0.95 * len(trials)
    elif part == "cost":
        costs = [trial["seconds"] / trial["plain_seconds"] for trial in trials]
        said, is_met = (
            f"{min(costs):.2f} to {max(costs):.2f} times a plain comparison",
            max(costs) <= 2,
        )
    elif part == "bisect":
        longest = max(trial["seconds"] for trial in trials)
        said, is_met = f"{said}, in at most {longest:.0f} s", right == len(trials) and longest < 300
    print(f"{part}: {said}  {'ok' if is_met else 'MISSED'}\n", flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--seconds", type=float, default=20, help="but cost and bisect use the default"
    )
    parser.add_argument("--bisections", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("outputs/bench_why"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    met = [meets_target(part, list(trials_of(part, options))) for part in options.parts or PARTS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
