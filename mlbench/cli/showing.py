"""Running a sweep for a person: with progress, its summary files and its table."""

import sys
from collections.abc import Callable

from mlbench.cli.progress import TerminalProgress
from mlbench.modes.estimate import run_estimate
from mlbench.modes.tune import run_tune
from mlbench.modes.tune.space import Space
from mlbench.plan.grid import Grid
from mlbench.report.formats import write_summaries
from mlbench.report.terminal import print_table
from mlbench.report.text import printable
from mlbench.run.progress import Progress
from mlbench.run.sweep import Outcome, run_sweep


def run_and_show(grid: Grid, quiet: bool = False, predicted: bool = False) -> Outcome:
    run: Callable[..., Outcome] = run_estimate if predicted else run_sweep
    if isinstance(grid, Space):
        run = run_tune
    for warning in [*grid.warnings, *sorted(grid.cautions)]:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if quiet:
        return run(grid, Progress(), summarize=write_summaries)
    with TerminalProgress() as progress:
        outcome = run(grid, progress, summarize=write_summaries)
    if outcome.results:
        print_table(outcome.results)
    return outcome
