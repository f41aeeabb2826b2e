"""How often `tune` finds a planted best among 250 batch sizes and one flag.

    python scripts/bench_tune.py [--runs 10] [--seconds 60] [rising] [peaked]

The bar for each workload: within 3% of the best in 9 of 10 runs, from at most 25 settings, with the
largest batch exact. Steps sleep and tensors are never written, so a run is light on the machine.
"""

import argparse
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from mlbench.api import make_request
from mlbench.launch.launcher import Launcher
from mlbench.modes.tune import Tune
from mlbench.results.frames import frame
from mlbench.run import session
from mlbench.run.progress import Progress

SIZES = range(1, 251)
MIB = 2**20
CAP_MIB = 1024


def rising_ms(batch: int, flag: bool, knee: int) -> float:
    """Larger is always faster. The flag slows the step, and wins by the batch that it allows."""
    return 2 * (1 + batch / (2 * knee)) * (1.05 if flag else 1)


def peaked_ms(batch: int, flag: bool, knee: int) -> float:
    """The best is at the knee, beyond which the batch no longer fits a cache."""
    return (1.5 + batch / knee + 3 * max(0, batch / knee - 1) ** 1.2) * (0.85 if flag else 1)


CURVES: dict[str, Callable[[int, bool, int], float]] = {"rising": rising_ms, "peaked": peaked_ms}


def held_bytes(batch: int, flag: bool, limit: int) -> int:
    """It meets the cap halfway between two sizes. With the flag, a third more fits."""
    return int(CAP_MIB * MIB * batch / (largest(flag, limit) + 0.5))


def largest(flag: bool, limit: int) -> int:
    return limit * 4 // 3 if flag else limit


class Planted:
    def __init__(self, curve: str, batch: int, flag: bool, knee: int, limit: int) -> None:
        self.held = torch.empty(held_bytes(batch, flag, limit), dtype=torch.uint8)
        self.seconds = CURVES[curve](batch, flag, knee) / 1000
        self.counts = {"samples": batch}

    def step(self) -> None:
        # A sleep overshoots, which would bend the curve. So the last stretch is a busy wait.
        end = time.perf_counter() + self.seconds
        time.sleep(max(0, self.seconds - 0.0005))
        while time.perf_counter() < end:
            pass


def run_once(server: Launcher, curve: str, seed: int, seconds: float) -> tuple[bool, bool]:
    """Whether it came near the best, and whether it kept to the rest of the bar."""
    rng = random.Random(seed)
    knee, limit = rng.randint(25, 70), rng.randint(130, 180)

    def throughput(batch: int, flag: bool) -> float:
        return batch / CURVES[curve](batch, flag, knee)

    fitting = [(b, flag) for flag in (False, True) for b in SIZES if b <= largest(flag, limit)]
    best = max(fitting, key=lambda setting: throughput(*setting))
    keys = {"curve": curve, "batch": SIZES, "flag": [False, True], "knee": knee, "limit": limit}
    overrides = [f"measure.memory_gib={CAP_MIB / 1024}", f"tune.seconds={seconds}", "device=cpu"]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        request = make_request(Planted, None, 0.3, folder, overrides, keys)
        outcome = session.run(Tune(request), Progress(), server)
    rows = frame(outcome.results)
    if not (rows.best.any() and rows.largest.any()):
        print(f"{curve} {seed}: unfinished after {len(rows)} settings")
        return False, False
    winner, found = rows[rows.best].iloc[0], rows[rows.largest].iloc[0]
    share = throughput(winner.batch, winner.flag) / throughput(*best)
    true_ratio = throughput(winner.batch, winner.flag) / throughput(1, False)
    expected = largest(winner.flag, limit)
    print(
        f"{curve} {seed}: batch={winner.batch} flag={winner.flag} is {share:.1%} of {best};"
        f" ratio {winner.throughput_ratio:.1f} (planted {true_ratio:.1f}); largest {found.batch}"
        f" (planted {expected}); {len(rows)} settings in {time.monotonic() - began:.0f} s",
        flush=True,
    )
    return share >= 0.97, outcome.answered and len(rows) <= 25 and found.batch == expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("curves", nargs="*", metavar="CURVE", help=" or ".join(CURVES))
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="tune.seconds")
    options = parser.parse_args()
    if unknown := set(options.curves) - CURVES.keys():
        parser.error(f"there is no curve {min(unknown)}")
    passed = True
    with Launcher() as server:
        for curve in options.curves or CURVES:
            runs = [run_once(server, curve, seed, options.seconds) for seed in range(options.runs)]
            near, sound = map(sum, zip(*runs, strict=True))
            print(
                f"{curve}: {near} of {len(runs)} within 3% of the best; {sound} of {len(runs)} "
                "finished with the exact largest batch from at most 25 settings"
            )
            passed &= near >= math.ceil(0.9 * len(runs)) and sound == len(runs)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
