"""The ways to get the ratio of two steps' times. Each returns its rows of the trials' table."""

import math
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from scipy.special import stdtrit
from torch.utils.benchmark import Timer

from calibration.cases import Case, Pair
from mlbench.launch.launcher import Launcher
from mlbench.modes.sweep import Sweep
from mlbench.plan.request import Request
from mlbench.results import stats
from mlbench.results.advice import advise
from mlbench.results.rows import Result, read_folder
from mlbench.run import session
from mlbench.run.progress import Progress

Row = dict[str, Any]


class _Stopwatch(Progress):
    """From the first probe to the last record: planning and the report are no part of timing."""

    def begin(self, total: int) -> None:
        self.began = time.perf_counter()

    def finished(self, title: str, record: object) -> None:
        self.seconds = time.perf_counter() - self.began


def measured(overrides: list[str], server: Launcher, folder: Path) -> tuple[list[Result], float]:
    """Each point's result, and the wall time, which includes starting every worker."""
    watch = _Stopwatch()
    request = Request(["device=cpu", *overrides], output=folder)
    outcome = session.run(Sweep(request), watch, server)
    if outcome.interrupt:
        raise outcome.interrupt
    return outcome.results, watch.seconds


def through_mlbench(case: Case, number: int, server: Launcher, folder: Path) -> float:
    """Saves the trial's sweep in `folder`, and returns its seconds."""
    overrides = ["workload=bptt", "sweep.n_latent=0,5,10,15,20"]
    if case.pairs:
        pair = case.pairs[number % len(case.pairs)]
        overrides = [
            "workload=custom",
            f"workload._target_={pair.cls.__module__}.{pair.cls.__name__}",
            f"+sweep.{pair.key}={pair.values[0]},{pair.values[1]}",
            f"seed={number}",
            *([] if case.seconds is None else [f"measure.seconds={case.seconds}"]),
        ]
    return measured(overrides, server, folder)[1]


def saved_rows(folder: Path) -> list[Row]:
    """Of its compared points, by today's statistics."""
    baseline, *points = read_folder(folder)[0]
    kept = ("ratio", "ratio_low", "ratio_high", "verdict", "sets", "rounds")
    return [
        {key: point.values.get(key) for key in kept}
        | {
            "method": "mlbench",
            "point": point.record.index,
            "unsteady": _is_unsteady(baseline, point),
        }
        for point in points
    ]


def _is_unsteady(*results: Result) -> bool:
    kinds = {advice.kind for result in results for advice in advise(result.record)}
    return bool(kinds & {"unsteady", "unsettled"})


def _built(pair: Pair) -> list[Any]:
    return [pair.cls(torch.device("cpu"), value) for value in pair.values]


def loop(pair: Pair, seconds: float) -> list[Row]:
    """The two steps in turn in one process, with Student's t on the log ratios."""
    end, workloads = time.perf_counter() + seconds, _built(pair)

    def timed(workload: Any) -> float:
        began = time.perf_counter()
        workload.step()
        return time.perf_counter() - began

    logs: list[float] = []
    while time.perf_counter() < end or len(logs) < 4:
        first, second = map(timed, workloads)
        logs.append(math.log(second / first))
    logs = logs[1:]  # the first pair is the warm-up
    centre = fmean(logs)
    half = stdtrit(len(logs) - 1, 0.975) * stdev(logs) / math.sqrt(len(logs))
    found = stats.Estimate(*(math.exp(centre + side * half) for side in (0, -1, 1)))
    row = dict(zip(("ratio", "ratio_low", "ratio_high"), found, strict=True))
    return [row | {"method": "plain loop", "verdict": stats.verdict(found)}]


def sequential(pair: Pair, seconds: float) -> list[Row]:
    """One step and then the other. The same run gives the means and torch's own medians."""
    threads = torch.get_num_threads()
    timers = [Timer("step()", globals={"step": w.step}, num_threads=threads) for w in _built(pair)]
    first, second = (timer.blocked_autorange(min_run_time=seconds / 2) for timer in timers)
    return [
        {"method": "A then B", "ratio": second.mean / first.mean},
        {"method": "torch.utils.benchmark", "ratio": second.median / first.median},
    ]


PEERS = {"loop": loop, "sequential": sequential}
