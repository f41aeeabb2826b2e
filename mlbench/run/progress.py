"""How a running sweep tells its caller what it is doing."""

from typing import Self

from mlbench.results.schema import Record


class Progress:
    """Shows nothing. The command line overrides each method."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing more will be told."""

    def planned(self, done: int, total: int) -> None:
        """This many of the grid's points have been composed and checked."""

    def begin(self, total: int) -> None:
        """This many points are left to measure."""

    def update(self, what: str, seconds_left: float | None) -> None:
        """The sweep has moved on to `what`."""

    def refresh(self) -> None:
        """Called often, while the parent waits."""

    def say(self, text: str) -> None:
        """A note or a warning."""

    def finished(self, title: str, record: Record) -> None:
        """A point's record has been saved."""
