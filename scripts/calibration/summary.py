"""The trials as a table, and the targets that they are held to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from calibration.cases import CASES

Rows = Sequence[dict[str, Any]]
_LEAST_RIGHT = {"long": 0.9, "planted": 1, "planted-busy": 0.8, "small": 0.7}
_LEAST_RIGHT |= {"readme": 1, "readme-busy": 1}


class Target(NamedTuple):
    figure: str
    target: str
    measured: str
    met: bool


def _trials(rows: Rows) -> pd.DataFrame:
    trials = pd.DataFrame(rows)
    # Where the truth is unknown, the error is the distance from the mean of the trials.
    usual = trials.groupby(["case", "point"]).ratio.transform("mean")
    trials["truth"] = trials.truth.astype(float).fillna(usual)
    trials["error"] = (trials.ratio / trials.truth - 1).abs()
    trials["covered"] = (trials.ratio_low <= trials.truth) & (trials.truth <= trials.ratio_high)
    trials["width"] = (trials.ratio_high - trials.ratio_low) / trials.ratio
    right = trials.truth.map(lambda t: "same" if t == 1 else "slower" if t > 1 else "faster")
    trials["right"] = trials.verdict == right
    trials["unclear"] = trials.verdict == "unclear"
    trials["false"] = trials.verdict.notna() & ~trials.right & ~trials.unclear
    return trials


def table(rows: Rows) -> str:
    lines = [["Steps", "Machine", "Method", "Ratios", "Seconds", "Median error", "Worst error"]]
    lines[0] += ["Covered", "Median width", "Right", "False"]
    cases = {case.name: case for case in CASES}
    for (name, method), own in _trials(rows).groupby(["case", "method"], sort=False):
        machine = "busy" if cases[name].busy else "quiet"
        cells = [cases[name].steps, machine, method, str(len(own)), f"{own.wall_s.mean():.0f}"]
        cells += [f"{own.error.median():.1%}", f"{own.error.max():.1%}"]
        if own.verdict.notna().all():
            cells += [str(own.covered.sum()), f"{own.width.median():.1%}"]
            cells += [str(own.right.sum()), str(own["false"].sum())]
        lines.append(cells + [""] * (len(lines[0]) - len(cells)))
    return _markdown(lines)


def targets(rows: Rows) -> list[Target]:
    """Those of the cases that were run."""
    found = []
    for name, trials in _trials(rows).groupby("case", sort=False):
        ours = trials.query("method == 'mlbench'")
        if least := _LEAST_RIGHT.get(name):
            met = ours.right.mean() >= least
            found.append(_share(f"{name}: right verdicts", f"{least:.0%}", ours.right, met))
        elif name.endswith("-busy"):
            found += _against_loop(name, ours, trials.query("method == 'plain loop'"))
        else:
            found += _near(name, ours)
        if name.endswith("-busy"):
            warned = ours.unsteady.astype(bool)
            found.append(_share(f"{name}: called unsteady", "none", warned, not warned.any()))
        if name == "readme":
            ratios = ours.groupby("point").ratio
            worst = (ratios.std() / ratios.mean()).max()
            figure = "readme: scatter of the worst row"
            found.append(Target(figure, "3% or less", f"{worst:.1%}", worst <= 0.03))
    return found


def _against_loop(name: str, ours: pd.DataFrame, loop: pd.DataFrame) -> Iterator[Target]:
    share = ours.error.median() / loop.error.median()
    yield Target(
        f"{name}: error over the loop's", "a third or less", f"{share:.2f}", share <= 1 / 3
    )
    large, false = ours.error > 0.03, ours["false"]
    yield _share(f"{name}: errors over 3%", "none", large, not large.any())
    yield _share(f"{name}: false verdicts", "none", false, not false.any())


def _share(figure: str, target: str, flags: pd.Series, met: bool) -> Target:
    return Target(figure, target, f"{flags.sum()} of {len(flags)}", met)


def _near(name: str, trials: pd.DataFrame) -> Iterator[Target]:
    worst = trials.error.max()
    yield Target(f"{name}: worst error", "within 10%", f"{worst:.1%}", worst <= 0.1)


def targets_table(listed: Sequence[Target]) -> str:
    lines = [[*target[:3], "yes" if target.met else "**no**"] for target in listed]
    return _markdown([["Figure", "Target", "Measured", "Met"], *lines])


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ruled)
