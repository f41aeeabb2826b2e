"""What `tune` keeps in `sweep.json`, beside its trials' records. Points are named by their ids."""

from typing import Literal

import msgspec
from msgspec import Struct, field

from mlbench.results.schema import Manifest

# What a search has left undone: settings to try, the largest batch, or the winner's last timing.
Unfinished = Literal["search", "largest", "final"]
REFUSED = "refused"  # in place of the id of a setting that never became a point


class Attempt(Struct, kw_only=True):
    """One setting that was tried."""

    values: list[str]  # of the keys that vary, as typed
    reference: str  # whose output its drift is against
    # Its speed over its baseline's, in its first trial and then in each rematch. The last timing of
    # the finalists is not among them: it replaces their records, and must not steer the search.
    scores: list[float] = []
    is_final: bool = False  # its record is from that last timing


class Drift(Struct, kw_only=True):
    """How far a setting's output lies from that of the baseline's settings at the same batch."""

    value: float | None
    column: str | None = (
        None  # None where it has the baseline's settings, and nothing to drift from
    )
    reason: str | None = None  # why the value is unknown
    at: str | None = None  # the smaller batch at which it was taken, for lack of memory at its own


class Tuning(Struct, kw_only=True):
    settings: int  # in the space
    seconds: float
    max_drift: float | None = None
    attempts: dict[str, Attempt] = {}  # those of earlier commands in this folder too
    tried: list[str] = []  # those that hold for this command
    refused: dict[str, str] = {}  # why the workload would not take each of these settings
    baseline: str | None = None
    size_key: str | None = None
    is_batch: bool = False  # whether that key is a batch size
    ranking: list[str] = []  # the settings within the limits: the winner, the runner-up, the rest
    is_confirmed: bool = False  # the winner was measured again
    overtaken_by: str | None = None  # a later trial that beat the winner, and was not confirmed
    overrides: list[str] = []  # that choose the winner
    command: list[str] = []  # a script's, with the winner's values
    drift: Drift | None = None  # the winner's
    drifting: dict[str, Drift] = {}  # the settings that the limit on drift ruled out
    largest: str | None = None
    above_largest: str | None = None  # the next size. None if the space has none
    oom_below_largest: str | None = None  # the smallest that ran out of memory all the same
    fits_so_far: str | None = None  # in place of `largest`, while that is unfinished
    unfinished: list[Unfinished] = field(default_factory=lambda: ["search"])

    @property
    def best(self) -> str | None:
        return self.ranking[0] if self.ranking else None

    def enter_in(self, manifest: Manifest) -> None:
        manifest.state = msgspec.to_builtins(self)
        manifest.marks = {"best": self.best, "largest": self.largest}


def tuning_in(manifest: Manifest | None) -> Tuning | None:
    if manifest is None or manifest.sweep.mode != "tune":
        return None
    try:
        return msgspec.convert(manifest.state, Tuning)
    except msgspec.ValidationError:  # the trials still open, as a plain sweep
        return None
