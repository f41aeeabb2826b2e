"""From what was watched on two sides to the few causes of their difference."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from mlbench.core.device_kinds import MIB
from mlbench.core.protocol import LEAST_GROWTH_BYTES, LOADER_WAIT, Charge, Frame, Lines
from mlbench.core.switches import Switch
from mlbench.results import stats
from mlbench.results.causes.accounts import Accounts, Rounds, Side
from mlbench.results.causes.matching import Line, Matching
from mlbench.results.metrics import metrics
from mlbench.results.schema import Cause, Explanation, MeasuredRecord, Timing

MOST_CAUSES, MOST_LINES = 5, 8  # of each kind: in a comparison, and for one point
_OF_THE_DIFFERENCE, _OF_THE_WHOLE = 0.05, 0.01  # the least that a cause has
_OFFSETS = 0.25  # of the difference: the least for a change in the other direction
_LINE_OFFSET = 0.05  # by which a line's share may differ between two processes that are alike
_IN_LOADER = "in a loader's workers, as far as the step feels it"
Causes = dict[Line, Cause]


@dataclass
class Watched:
    """One side's slices, from each of its runs."""

    sampled: list[Lines] = field(default_factory=list)
    ends: list[Lines] = field(default_factory=list)  # sampled too, each with an epoch's end
    epoch_steps: float | None = None
    inspected: list[Lines] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # why a run failed
    sources: dict[str, str] = field(default_factory=dict)

    def frames(self) -> Iterator[Frame]:
        for one in (*self.sampled, *self.ends, *self.inspected):
            for charge in (*one.time_ms, *one.loader_ms, *one.peak_bytes, *one.host_reads):
                yield from reversed(charge.stack)

    def times(self) -> Rounds:
        """Each round with its due part of an epoch's end."""
        if not (self.ends and self.epoch_steps):
            return [one.time_ms for one in self.sampled]
        ends = [charge for one in self.ends for charge in one.time_ms]
        for_each_step = 1 / (len(self.ends) * self.epoch_steps)
        return [
            one.time_ms + [replace(c, amount=c.amount * for_each_step * one.steps) for c in ends]
            for one in self.sampled
        ]

    def fullest(self) -> Lines:
        return max(self.inspected, key=lambda one: sum(one.parts.values()))


def explain(record: MeasuredRecord, own: Watched, baseline: Watched | None) -> Explanation:
    sides, row = _Sides(own, baseline), metrics(record)
    found = Explanation()
    reasons = (baseline.reasons if baseline else {}) | own.reasons
    if "time" in reasons:
        found.reasons["time"] = f"the run that samples it failed: {reasons['time']}"
    elif row.get("ratio") is None:
        found.reasons["time"] = row["ratio_reason"]
    else:
        found.totals["time"] = row["step_ms"] * (1 - 1 / row["ratio"] if baseline else 1)
        found.causes += sides.time_causes(row) if baseline else sides.time_lines(row["step_ms"])
    if "tensors" in reasons:
        why = f"the run that watches its tensors failed: {reasons['tensors']}"
        found.reasons |= dict.fromkeys(["setting", "memory", "host_reads"], why)
        return found
    before = (record.baseline.peak_bytes or 0) if record.baseline else 0
    found.totals["memory"] = (record.memory.peak_bytes - before) / MIB
    found.causes += sides.memory(found.totals["memory"], row["peak_mib"])
    found.totals["host_reads"], reads = sides.host_reads()
    found.causes += reads
    if baseline and record.paired_timing:
        found.causes += [*sides.settings(), *_recompilations(record.timing, record.paired_timing)]
    else:
        found.parts = {part: size / MIB for part, size in own.fullest().parts.items()}
    return found


class _Sides:
    def __init__(self, own: Watched, baseline: Watched | None) -> None:
        self._new, self._old = own, baseline or Watched()
        self._most = MOST_CAUSES if baseline else MOST_LINES
        self._matching = Matching(self._old.sources, own.sources, self._old.frames(), own.frames())

    def time_causes(self, row: Mapping[str, Any]) -> list[Cause]:
        """Each line's share of its own side, times that side's step in the paired rounds."""
        step = stats.Estimate(row["ratio"], row["ratio_low"], row["ratio_high"])
        after_ms, before_ms = row["step_ms"], row["step_ms"] / step.value
        old = Side(self._old.times(), self._matching.of_old, whole=before_ms)
        new = Side(self._new.times(), Line, whole=after_ms)
        of_ratio = math.log(step.high / step.low) / 2 if step.high and step.low else 0
        least = max(_OF_THE_DIFFERENCE * abs(after_ms - before_ms), _OF_THE_WHOLE * before_ms)
        accounts = Accounts(self._matching, old, new)
        difference, verdict = after_ms - before_ms, stats.verdict(step)
        if verdict == "unclear" and (paced := self._by_unedited_lines(accounts, of_ratio)):
            new = Side(self._new.times(), Line, whole=after_ms * paced[0])
            accounts, of_ratio = Accounts(self._matching, old, new), paced[1]
        causes = self._clear_changes(accounts, least, of_ratio)
        steps_own = {line: c for line, c in causes.items() if c.inside != LOADER_WAIT}
        edited = self._edits(steps_own)
        if verdict == "unclear":  # the edits decide, unless they only trade time
            waits = {line: c for line, c in causes.items() if line not in steps_own}
            net, edits_ms = self._net_of_edits(accounts, edited | waits)
            noise_ms = edits_ms * math.hypot(_LINE_OFFSET, _LINE_OFFSET, of_ratio)
            if abs(net) > max(stats.SAME_WITHIN * before_ms, noise_ms):
                difference = net
            else:  # a worker's edit may still take the step's cores
                causes = edited = steps_own = {}
        if verdict == "same" or not difference:
            return []
        changes = [cause.change or 0 for cause in edited.values()]
        left = difference - sum(change for change in changes if change * difference > 0)
        if in_loaders := self._loader_causes(old.factor, new.factor, left, least, of_ratio):
            # Workers that compete for the cores slow every other line, which is then no cause.
            is_all = abs(left - sum(c.change or 0 for c in in_loaders.values())) < least
            causes = (edited if is_all else steps_own) | in_loaders
        if verdict == "unclear":
            causes = self._edits(causes)
        return self._with_offsets(list(causes.values()), difference)

    def time_lines(self, step_ms: float) -> list[Cause]:
        """The wait for a loader is divided among the lines of its workers."""
        new = Side(self._new.times(), Line, whole=step_ms)
        wait_ms = sum(ms for path, ms in new.paths.items() if path.inside == LOADER_WAIT)
        loaders = Side([one.loader_ms for one in self._new.sampled], Line, whole=wait_ms)
        if loaders.paths:
            new.paths = {path: ms for path, ms in new.paths.items() if path.inside != LOADER_WAIT}
        causes = []
        for side in (new, loaders):
            accounts = Accounts(self._matching, Side([], Line), side)
            for line, ms in list(accounts.after.items()):
                if ms >= _OF_THE_WHOLE * step_ms:
                    causes.append(accounts.cause("time", line))
                    causes[-1].note = _IN_LOADER if side is loaders else None
        return self._largest(causes)

    def memory(self, difference: float, peak_mib: float) -> list[Cause]:
        old = [self._old.fullest().peak_bytes] if self._old.inspected else []
        accounts = self._accounts(old, [self._new.fullest().peak_bytes], 1 / MIB, 1 / MIB)
        before, growth = _growth(self._old, self._matching.of_old), _growth(self._new, Line)
        least = _OF_THE_WHOLE * peak_mib
        if old:
            least = max(least, _OF_THE_DIFFERENCE * abs(difference))
        causes = []
        for line, change in list(accounts.changes.items()):
            grows = growth.get(line, 0) > 2 * before.get(line, 0)
            if grows or min(abs(change), abs(difference)) > least:
                causes.append(accounts.cause("memory", line))
                if line in growth:
                    causes[-1].note = f"it grows by {growth[line]:.3g} MiB with every step"
        return (
            self._with_offsets(causes, difference)
            if old and abs(difference) > least
            else self._largest(causes)
        )

    def host_reads(self) -> tuple[float, list[Cause]]:
        """The change in all of them, and the lines."""
        old, new = self._old.inspected, self._new.inspected
        old_steps, new_steps = (sum(one.steps for one in side) or 1 for side in (old, new))
        before, after = ([one.host_reads for one in side] for side in (old, new))
        accounts = self._accounts(before, after, 1 / old_steps, 1 / new_steps)
        changes = {line: round(change, 6) for line, change in accounts.changes.items()}
        total = round(sum(changes.values()), 6)
        lines = [line for line, change in changes.items() if change * total > 0]
        return total, self._largest([accounts.cause("host_reads", line) for line in lines])

    def settings(self) -> Iterator[Cause]:
        before, after = self._old.inspected[-1].settings, self._new.inspected[-1].settings
        edited = self._matching.edited()
        for name in (name for name in after if before.get(name, after[name]) != after[name]):
            cause = _setting(name, " and ".join(before[name]), " and ".join(after[name]))
            setter = next((switch.setter for switch in Switch if switch.title == name), None)
            for line in edited if setter else ():
                if not cause.file and re.search(str(setter), text := self._matching.text(line)):
                    cause.file, cause.line, cause.source = line.file, line.number, text
            yield cause

    def _accounts(self, old: Rounds, new: Rounds, old_factor: float, new_factor: float) -> Accounts:
        sides = Side(old, self._matching.of_old, old_factor), Side(new, Line, new_factor)
        return Accounts(self._matching, *sides)

    def _by_unedited_lines(self, accounts: Accounts, of_ratio: float) -> tuple[float, float] | None:
        """Lines that nobody edited tell the machine's pace, where they do so better than the ratio.

        Returns the factor on the point's times that makes those equal, and its half-width.
        """
        lines = [
            one for one in accounts.changes if not (one.is_gone or self._matching.has_changed(one))
        ]
        before, after = (
            sum(side[one] for one in lines) for side in (accounts.before, accounts.after)
        )
        if not (before and after):
            return None
        share = min(before / sum(accounts.before.values()), after / sum(accounts.after.values()))
        half_width = _LINE_OFFSET / share
        is_better = max(half_width, abs(math.log(before / after))) < of_ratio
        return (before / after, half_width) if is_better else None

    def _clear_changes(self, accounts: Accounts, least: float, of_ratio: float) -> Causes:
        """Those whose interval excludes 0. It joins the two sides' (Zou and Donner 2008)."""
        causes, stall = Causes(), stats.SAME_WITHIN * sum(accounts.before.values())
        for line, change in list(accounts.changes.items()):
            # One stall can make a line that is the same on both sides look new.
            if abs(change) < (max(least, stall) if self._matching.is_unedited(line) else least):
                continue
            before, after = accounts.before[line], accounts.after[line]
            of_before, of_after = accounts.half_widths(line)
            before_by = math.exp(math.hypot(of_before, _LINE_OFFSET))
            after_by = math.exp(math.hypot(of_after, _LINE_OFFSET, of_ratio))
            below = math.hypot(after - after / after_by, before * before_by - before)
            above = math.hypot(after * after_by - after, before - before / before_by)
            if change - below > 0 or change + above < 0:
                cause = causes[line] = accounts.cause("time", line)
                cause.change_low, cause.change_high = change - below, change + above
        return self._moved_to_edits_without_calls(causes)

    def _moved_to_edits_without_calls(self, causes: Causes) -> Causes:
        """Such an edit's time shows at the next call, which may be on each of two branches."""
        kept, moved = Causes(), Causes()
        for line, cause in causes.items():
            edit = (cause.change or 0) > 0 and self._matching.edit_without_call_above(line)
            if not edit:
                kept[line] = cause
                continue
            if edit not in moved:
                moved[edit] = Cause(
                    kind="time", file=edit.file, line=edit.number, function=cause.function
                )
                moved[edit].source, moved[edit].baseline = self._matching.text(edit), 0
                moved[edit].note = "its time shows at the next call"
            for name in ("change", "change_low", "change_high"):
                setattr(moved[edit], name, (getattr(moved[edit], name) or 0) + getattr(cause, name))
            moved[edit].value = moved[edit].change
        return kept | moved

    def _loader_causes(
        self, old_factor: float, new_factor: float, left_ms: float, least: float, of_ratio: float
    ) -> Causes:
        """Workers run beside the step, so they get at most the `left_ms` that no edit explains."""
        old, new = ([one.loader_ms for one in side.sampled] for side in (self._old, self._new))
        accounts = self._accounts(old, new, old_factor, new_factor)
        causes = self._clear_changes(accounts, least, of_ratio)
        causes = {line: c for line, c in causes.items() if (c.change or 0) * left_ms > 0}
        if abs(left_ms) < least or not causes:
            return {}
        felt = min(1, left_ms / sum(cause.change or 0 for cause in causes.values()))
        for cause in causes.values():
            for name in ("baseline", "value", "change", "change_low", "change_high"):
                setattr(cause, name, felt * getattr(cause, name))
            cause.note = _IN_LOADER
        return causes

    def _net_of_edits(self, accounts: Accounts, causes: Causes) -> tuple[float, float]:
        """Of these causes and every edited or removed line: their change, and what they were."""
        changes = {
            line: change
            for line, change in accounts.changes.items()
            if not self._matching.is_unedited(line)
        }
        changes |= {line: cause.change or 0 for line, cause in causes.items()}
        return sum(changes.values()), sum(accounts.before[line] for line in changes)

    def _edits(self, causes: Causes) -> Causes:
        """Those whose line, or its caller, was edited, added or removed."""
        return {
            line: cause
            for line, cause in causes.items()
            if cause.caller or line.is_gone or self._matching.has_changed(line)
        }

    def _with_offsets(self, causes: Sequence[Cause], difference: float) -> list[Cause]:
        """The causes of the difference, and then the large changes that work against it."""
        shares = [(cause.change or 0) / difference for cause in causes]
        along = [cause for cause, share in zip(causes, shares, strict=True) if share > 0]
        against = [cause for cause, share in zip(causes, shares, strict=True) if share < -_OFFSETS]
        return (self._largest(along) + self._largest(against))[: self._most] if along else []

    def _largest(self, causes: Sequence[Cause]) -> list[Cause]:
        return sorted(causes, key=lambda one: -abs(one.change or one.value or 0))[: self._most]


def _growth(side: Watched, line_of: Any) -> dict[Line, float]:
    """MiB a step, for the lines that held more at the end of each slice than of the last."""
    held = [_by_innermost(one.live_bytes, line_of) for one in side.inspected]
    steps = sum(one.steps for one in side.inspected[1:])
    growth = {
        line: (size - held[0].get(line, 0)) / MIB / steps
        for line, size in (held[-1] if steps else {}).items()
        if all(later.get(line, 0) > earlier.get(line, 0) for earlier, later in pairwise(held))
    }
    return {line: mib for line, mib in growth.items() if mib * MIB > LEAST_GROWTH_BYTES}


def _by_innermost(charges: Sequence[Charge], line_of: Any) -> dict[Line, float]:
    sizes: dict[Line, float] = {}
    for charge in charges:
        line = line_of(*charge.stack[-1][:2])
        sizes[line] = sizes.get(line, 0) + charge.amount
    return sizes


def _recompilations(own: Timing, baseline: Timing) -> Iterator[Cause]:
    before, after = (max(one.recompiled for one in timing.sets) for timing in (baseline, own))
    if bool(before) != bool(after):
        yield _setting("recompilations", str(before), str(after))


def _setting(name: str, before: str, after: str) -> Cause:
    cause = Cause(kind="setting", function=name, note=f"{before} → {after}")
    numbers = [{"off": "0", "on": "1"}.get(text, text) for text in (before, after)]
    if all(number.isdecimal() for number in numbers):
        cause.baseline, cause.value = map(float, numbers)
        cause.change = cause.value - cause.baseline
    return cause
