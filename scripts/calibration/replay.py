"""Coverage on real timings: many comparisons, put together from the sets of equal steps."""

import random
from collections.abc import Iterable
from pathlib import Path

from mlbench.results import comparison
from mlbench.results.rows import read_folder
from mlbench.results.schema import Timing


def coverage(folders: Iterable[Path], draws: int = 1000) -> float:
    """Each draw has 2 to 6 different sets, in each of which the equal sides may change places."""
    records = [read_folder(folder)[0][1].record for folder in folders]
    pool = [
        pair
        for record in records
        for pair in zip(record.timing.sets, record.paired_timing.sets, strict=True)
    ]
    rng, covered = random.Random(0), 0
    for _ in range(draws):
        drawn = rng.sample(pool, min(len(pool), rng.randint(2, 6)))
        sides = zip(*(rng.sample(pair, 2) for pair in drawn), strict=True)
        found = comparison.ratio(*(Timing(pairing="tight", sets=list(sets)) for sets in sides))
        covered += found.low <= 1 <= found.high
    return covered / draws
