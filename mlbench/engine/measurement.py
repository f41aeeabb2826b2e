"""All that the engine learns about one point."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlbench.engine.budget import Pace
from mlbench.errors import Failure
from mlbench.point import Point


@dataclass
class Timing:
    """One point's side of a group's rounds."""

    pairing: str  # "tight", "loose", or "none" when it was timed alone
    sets: list[dict[str, Any]] = field(default_factory=list)
    every: dict[str, int] = field(default_factory=dict)
    stopped_by: str | None = None


@dataclass(eq=False)
class Measurement:
    point: Point
    folder: Path  # for its log and its trace
    failure: Failure | None = None
    probe: dict[str, Any] = field(default_factory=dict)
    footprint: dict[str, int] = field(default_factory=dict)  # a worker's bytes, by kind of memory
    pace: Pace = field(init=False)
    facts: dict[str, Any] = field(default_factory=dict)
    drift: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    timing: Timing | None = None
    baseline: "Measurement | None" = None
    baseline_timing: Timing | None = None  # from the same rounds as `timing`
    spent_s: float = 0

    @property
    def settings(self) -> dict[str, Any]:
        return self.point.config["measure"]

    @property
    def device(self) -> dict[str, Any]:
        return self.point.config["device"]

    def take_report(self, report: dict[str, Any], is_first: bool) -> None:
        """Facts are the first timed worker's, unless another worker has something to warn of."""
        if (is_first and (report["warnings"] or not self.warnings)) or (
            report["warnings"] and not self.warnings
        ):
            facts = self.facts | {k: v for k, v in report["facts"].items() if v is not None}
            stale = {f"{key}_reason" for key, value in facts.items() if value is not None}
            self.facts = {key: value for key, value in facts.items() if key not in stale}
            self.warnings = report["warnings"]
