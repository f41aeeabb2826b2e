"""How often each timer gets a known answer right, on a quiet machine and beside a neighbour.

    python scripts/calibrate.py [--trials N] [--cases NAME ...] [--output DIR]

Every method gets the same wall time in every trial. The cases take turns, and a second run goes on
from the trials in DIR. The exit code is 1 if a target is missed.
"""

import argparse
import json
import random
import shutil
import sys
from pathlib import Path

from calibration import costs, replay, summary
from calibration.cases import CASES, Case
from calibration.methods import PEERS, Row, saved_rows, through_mlbench
from calibration.neighbour import neighbour

from mlbench.launch.launcher import Launcher

_TRIAL = "trial.json"  # beside its sweep: the seconds, and the other methods' rows


def run_trial(case: Case, number: int, server: Launcher, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # a trial that was cut short
    with neighbour(active=case.busy):
        wall_s, peers = through_mlbench(case, number, server, folder), []
        for peer in random.sample(case.peers, len(case.peers)):
            peers += PEERS[peer](case.pairs[number % len(case.pairs)], wall_s)
    (folder / _TRIAL).write_text(json.dumps({"wall_s": wall_s, "peers": peers}))


def rows_of(case: Case, folder: Path) -> list[Row]:
    trial = json.loads((folder / _TRIAL).read_text())
    shared = {"case": case.name, "truth": case.truth, "wall_s": trial["wall_s"]}
    return [shared | row for row in saved_rows(folder) + trial["peers"]]


def main() -> int:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20, help="the most for each case")
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--output", type=Path, default=Path("outputs/calibration"))
    options = parser.parse_args()
    cases, output = [case for case in CASES if case.name in options.cases], options.output
    with Launcher() as server:
        of_costs = costs.measure(server)  # which also gets the one import of torch out of the way
        for number in range(options.trials):
            for case in cases:
                folder = output / f"trial-{case.name}.{number}"
                if number < case.trials and not (folder / _TRIAL).exists():
                    run_trial(case, number, server, folder)
                    print(f"done: {folder.name}", file=sys.stderr)
    rows, targets = [], []
    for case in cases:
        folders = [file.parent for file in sorted(output.glob(f"trial-{case.name}.*/{_TRIAL}"))]
        rows += [row for folder in folders for row in rows_of(case, folder)]
        if case.truth == 1 and folders:
            share = replay.coverage(folders)
            figure = f"{case.name}: coverage on its replayed sets"
            targets.append(summary.Target(figure, "93% or more", f"{share:.1%}", share >= 0.93))
    targets = summary.targets(rows) + targets + of_costs
    report = f"{summary.table(rows)}\n\n{summary.targets_table(targets)}\n"
    (output / "calibration.md").write_text(report)
    print(report)
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
