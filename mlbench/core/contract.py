"""What a workload is. docs/measure.md says the same for users.

A workload is a class, and needs no base. Its constructor gets the sweep keys, and those of
`config.INJECTED` that it names. Every worker builds its own instance. In a process group, every
rank does, and a constructor that names `parallel` gets that too.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mlbench.core.errors import UserError

SHAPE_CHANGED = "the output's shape differs from the baseline's"  # opens a reason for no drift


@dataclass(frozen=True)
class ColumnStyle:
    """How the report treats a column that a workload returns from `facts` or `drift`."""

    shown: bool = True  # False keeps it to the DataFrame and the files
    ideal: float | None = None  # the value at which nothing is lost; a drift's is 0 unless given
    ideal_means: str | None = None  # for the axis of a plot
    out_of: str | None = None  # the column that holds a count's total, to show it as "5 of 200"


class Workload(Protocol):
    def step(self) -> object:
        """One unit of the work to measure. It reads no clock and does not synchronise."""


class FullWorkload(Workload, Protocol):
    """Every member that a workload may add. Each is optional, and worker/hooks.py reads them.

    An attribute may also be a method that takes no argument. In a dict of columns, an unknown
    `name` is None, and `name_reason` beside it says why.
    """

    counts: Mapping[str, float]  # the work in a step, by unit, as in {"samples": 8}
    latency: bool  # synchronise after every call, and keep each call's time
    task_keys: Sequence[str]  # the keys that change what is computed, and so rule out drift
    notes: Sequence[str]  # lines for the table's heading
    periodic_phases: Mapping[str, int]  # the `every` of phases that the first step does not run

    def facts(self) -> Mapping[str, Any]:
        """Further columns, read after the timed steps."""

    def warnings(self) -> Sequence[str]:
        """Lines for under the table, read after the timed steps."""

    def output(self) -> Any:
        """What to compare with the baseline's, asked of an instance that has never stepped."""

    def drift(self, output: Any, reference: Any) -> Mapping[str, Any]:
        """Columns that say how far `output` lies from the baseline's."""

    # The members below serve the built-in workloads, and may change.

    column_styles: Mapping[str, ColumnStyle]
    always_drift: bool  # compare outputs even in a sweep of one point

    def examine(self) -> Mapping[str, Any]:
        """Columns that take much memory to find, asked of an instance that has never stepped."""

    @staticmethod
    def preflight(**config: Any) -> Mapping[str, Any] | None:
        """Raise UserError or Skip before any measuring, and return sweep values that it resolved.

        It gets those that it names of the sweep keys and of the configs of `model`, `optimizer`,
        `compile` and `sweep`.
        """


def refuse_lazy(result: object, call: str) -> None:
    """`result` is what `call` returned."""
    if inspect.isasyncgen(result):
        kind, fix = "an async generator", "Loop over it inside asyncio.run(...)"
    elif inspect.isawaitable(result):
        kind, fix = "a coroutine or another awaitable", "Run it with asyncio.run(...)"
    elif inspect.isgenerator(result) or isinstance(result, map | filter):
        kind, fix = "a generator", "Loop over it"
    else:
        return
    if inspect.iscoroutine(result):
        result.close()  # or Python warns that it was never awaited
    raise UserError(
        f"{call} returned {kind}, whose work would never run or be timed. "
        f"{fix} in a plain {call} that returns when the work is done."
    )
