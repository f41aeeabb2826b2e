"""Results of several sweeps, kept apart: no figure of one is compared with another's."""

from collections import defaultdict
from collections.abc import Sequence

from mlbench.results import Result, read

UNPAIRED = (
    "These sweeps ran at different times, so their times were not paired and there is no verdict "
    "between them. Each ratio is against a baseline of its own sweep."
)


def by_sweep(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By the sweep's name, which `read` has made unique."""
    sweeps = defaultdict(list)
    for result in results:
        sweeps[str(result.record["sweep"]["id"])].append(result)
    if len(sweeps) == 1:
        return {results[0].values["sweep"]: list(results)}
    # Read again, because results that are read together get each other's columns.
    return {own[0].values["sweep"]: read([r.path for r in own])[0] for own in sweeps.values()}
