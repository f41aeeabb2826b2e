"""How often each timer gets a known answer right, on a quiet machine and beside a neighbour.

    python scripts/calibrate.py [--quick] [--cases NAME ...] [--output DIR]

Every method gets the same wall time in every trial. The exit code is 1 if a target is missed.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from calibration import costs, summary
from calibration.cases import CASES, Case
from calibration.methods import PEERS, Row, through_mlbench
from calibration.neighbour import neighbour

from mlbench.launch.launcher import Launcher

DEFAULT_THREADS = torch.get_num_threads()


def trials(case: Case, count: int, server: Launcher) -> Iterator[Row]:
    rng = random.Random(0)
    torch.set_num_threads(case.threads or DEFAULT_THREADS)
    with neighbour(active=case.busy):
        for number in range(count):
            pair = case.pairs[number % len(case.pairs)]
            with tempfile.TemporaryDirectory() as folder:
                ours = through_mlbench(case, pair, number, server, Path(folder))
            shared = {"case": case.name, "truth": case.truth, "wall_s": ours["wall_s"]}
            yield shared | ours
            for peer in rng.sample(case.peers, len(case.peers)):
                yield from (shared | row for row in PEERS[peer](pair, ours["wall_s"]))


def main() -> int:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one trial each: too few for targets")
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--output", type=Path, default=Path("outputs/calibration"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    with Launcher() as server, (options.output / "trials.jsonl").open("w", buffering=1) as log:
        targets = costs.measure(server)  # which also gets the one import of torch out of the way
        for case in (case for case in CASES if case.name in options.cases):
            for row in trials(case, 1 if options.quick else case.trials, server):
                rows.append(row)
                print(json.dumps(row), file=log)
            print(f"done: {case.name}", file=sys.stderr)
    targets = summary.targets(rows) + targets
    report = f"{summary.table(rows)}\n\n{summary.targets_table(targets)}\n"
    (options.output / "calibration.md").write_text(report)
    if "equal" in options.cases:
        summary.plot(rows).savefig(options.output / "calibration.png", dpi=110)
    print(report)
    return 0 if options.quick or all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
