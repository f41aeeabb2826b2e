"""Results of several sweeps, kept apart: no metric of one is compared with another's."""

from collections import defaultdict
from collections.abc import Sequence

from mlbench.results.rows import Result, name_columns

UNPAIRED = (
    "These sweeps ran at different times, so their times were not paired and there is no verdict "
    "between them. Each ratio is against a baseline of its own sweep."
)


def by_sweep(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Each sweep's results, with no column of another's, by the name that `read` made unique."""
    sweeps = defaultdict(list)
    for result in results:
        sweeps[result.record.sweep.id].append(result)
    return {own[0].values["sweep"]: name_columns(own) for own in sweeps.values()}
