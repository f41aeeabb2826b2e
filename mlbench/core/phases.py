"""`mlbench.phase`: how a workload names the parts of its step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from mlbench.core.errors import UserError


class Listener(Protocol):
    def __call__(self, name: str, every: int) -> AbstractContextManager[object]: ...


# Set by a worker while it runs steps.
listener: Listener | None = None
stream_listener: Callable[[str], Callable[[], None] | None] | None = None

_NOTHING = nullcontext()


def phase(name: str, every: int = 1) -> AbstractContextManager[object]:
    """Name a part of the step. Does nothing outside a measurement.

    Time in a nested phase is not counted in the outer one. Work that the step does only every
    k-th time is declared with `every=k`: it is timed by itself and 1/k of it joins the step.
    """
    if listener is None:
        return _NOTHING
    if type(every) is not int or every < 1:
        raise UserError(f"phase {name!r} has every={every!r}. Give a whole number of steps from 1.")
    return listener(name, every)


def stream(item: str) -> Callable[[], None]:
    """Start waiting for results that come one by one. Call what it returns as each is queued.

    Each wait is timed on the device, as a phase is. `rules.streams` turns them into columns.
    """
    arrived = stream_listener(item) if stream_listener else None
    return arrived or (lambda: None)
