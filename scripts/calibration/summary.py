"""The trials as a table, a plot, and the targets that they are held to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

Rows = Sequence[dict[str, Any]]


class Target(NamedTuple):
    figure: str
    target: str
    measured: str
    met: bool


def _trials(rows: Rows) -> pd.DataFrame:
    trials = pd.DataFrame(rows)
    trials["signed"] = trials.ratio / trials.truth - 1
    trials["error"] = trials.signed.abs()
    trials["covered"] = (trials.ratio_low <= trials.truth) & (trials.truth <= trials.ratio_high)
    trials["width"] = (trials.ratio_high - trials.ratio_low) / trials.ratio
    right = trials.truth.map(lambda truth: "same" if truth == 1 else "slower")
    trials["right"] = trials.verdict == right
    trials["false"] = ~trials.right & (trials.verdict != "unclear")
    return trials


def table(rows: Rows) -> str:
    header = (
        "Machine",
        "True ratio",
        "Method",
        "Trials",
        "Seconds",
        "Median error",
        "95th percentile",
    )
    lines = [[*header, "Coverage", "Median width", "False verdicts", "Right verdicts"]]
    cases = _trials(rows).groupby(["machine", "truth", "budget", "method"], sort=False)
    for (machine, truth, _, method), own in cases:
        cells = [machine, f"{truth:g}", method, str(len(own)), f"{own.wall_s.mean():.1f}"]
        cells += [f"{own.error.median():.1%}", f"{own.error.quantile(0.95):.1%}"]
        intervals = [f"{own.covered.mean():.0%}", f"{own.width.median():.1%}"]
        verdicts = [f"{own['false'].sum()}", f"{own.right.sum()}"]
        lines.append(cells + (intervals + verdicts if method == "mlbench" else [""] * 4))
    return _markdown(lines)


def targets(rows: Rows) -> list[Target]:
    trials = _trials(rows)
    equal = trials.query("machine == 'busy' and truth == 1")
    worst = equal.groupby("method").error.quantile(0.95)
    ours = equal.query("method == 'mlbench'")
    found = trials.query("machine == 'quiet' and truth == 1.05 and budget == 'default'").right
    listed = []
    for method, factor in (("A then B", 5), ("torch.utils.benchmark", 3)):
        gain = worst[method] / worst["mlbench"]
        name = f"95th-percentile error against {method}"
        listed.append(Target(name, f"{factor}× lower", f"{gain:.1f}× lower", gain >= factor))
    for name, target, flags, met in (
        ("coverage of the 95% interval", "90% or more", ours.covered, ours.covered.mean() >= 0.9),
        (
            "equal steps called different",
            "5% or fewer",
            ours["false"],
            ours["false"].mean() <= 0.05,
        ),
        ("a planted 5% found, quiet, default budget", "80% or more", found, found.mean() >= 0.8),
    ):
        listed.append(Target(name, target, f"{flags.sum()} of {len(flags)}", met))
    return listed


def targets_table(listed: Sequence[Target]) -> str:
    lines = [[*target[:3], "yes" if target.met else "**no**"] for target in listed]
    return _markdown([["Figure", "Target", "Measured", "Met"], *lines])


def plot(rows: Rows) -> Figure:
    equal = _trials(rows).query("machine == 'busy' and truth == 1")
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    groups = dict(list(equal.groupby("method", sort=False)))
    for level, own in enumerate(groups.values()):
        heights = [level + 0.5 * (index / len(own) - 0.5) for index in range(len(own))]
        axes.scatter(100 * own.signed, heights, s=14, alpha=0.7)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.8, zorder=0)
    axes.set_xlabel("error in the ratio (%); each dot is one trial, and 0 is right")
    axes.set_title("A step against itself, beside a bursty neighbour", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ruled)
