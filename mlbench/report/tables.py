"""The table that suits one sweep's results."""

from collections.abc import Sequence

from mlbench.modes.estimate.table import prediction_table
from mlbench.report.table import Table, table
from mlbench.results.rows import Result


def table_of(results: Sequence[Result]) -> Table:
    return prediction_table(results) if results[0].record.sweep.predicted else table(results)
