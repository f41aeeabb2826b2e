"""A search's answer in a few sentences."""

import shlex
from collections.abc import Iterator, Sequence

from mlbench.core import point
from mlbench.core.config import has_own_setup, show
from mlbench.modes.tune.speedups_answer import edit_lines
from mlbench.modes.tune.state import Drift, Tuning, is_latency, speedup, speedup_over
from mlbench.report import text
from mlbench.report.text import has_telling_memory_ratio, titles
from mlbench.results import stats
from mlbench.results.metrics import rate_column
from mlbench.results.rows import MeasuredResult, Result, only_measured

_NAMED = 6  # settings that a sentence lists
_UNFINISHED = {
    "search": "settings are left that may be better",
    "largest": "the largest batch is not yet known",
    "final": "the leader has not been measured again",
}


def tune_answer(results: Sequence[Result], tuning: Tuning) -> list[str]:
    return list(_Answer(results, tuning).sentences())


def to_paste(results: Sequence[Result], tuning: Tuning) -> list[str]:
    winner = next((r for r in only_measured(results) if r.record.id == tuning.best), None)
    if winner is None:
        return []
    command = [f"To run it: {shlex.join(tuning.command)}"] if tuning.command else []
    return [*edit_lines(winner), *command, f"Overrides to paste: {shlex.join(tuning.overrides)}"]


class _Answer:
    def __init__(self, results: Sequence[Result], tuning: Tuning) -> None:
        self._tuning = tuning
        self._results = {result.record.id: result for result in results}
        self._measured = {result.record.id: result for result in only_measured(results)}
        self._names = {result.record.id: title for result, title in titles(results).items()}
        self._batch_key = tuning.size_key if tuning.is_batch else None

    def sentences(self) -> Iterator[str]:
        tuning = self._tuning
        winner = self._measured.get(tuning.best or "")
        if winner:
            yield self._best(winner)
            if winner.record.timing.unseen:
                yield "The end of its epoch was never seen, so it is not known to fit."
            yield from self._rivals(winner)
            yield from self._winners_drift()
            yield from self._largest()
            if size := self._size(tuning.oom_below_largest):
                yield (
                    f"{size} ran out of memory though a larger batch ran, so the workload's "
                    "memory varies or grows. Do not rely on a batch near or above that."
                )
            yield from self._uncounted(winner)
        elif tuning.best:
            yield f"The search's winner, {tuning.best}, is not among these rows."
        else:
            yield self._no_winner()
        yield from self._ruled_out()
        yield from self._extent()

    def _best(self, winner: MeasuredResult) -> str:
        tuning, record, values = self._tuning, winner.record, winner.values
        figure = f"{text.number(values['step_ms'])} ms a step"
        if record.counts and not is_latency(record):
            unit = next(iter(record.counts))
            figure = f"{text.number(values[rate_column(unit)])} {unit}/s"
        opening = "Best so far" if {"search", "final"} & set(tuning.unfinished) else "Best"
        sentence = f"{opening}: {self._names[record.id]}, at {figure}."
        baseline = self._results.get(tuning.baseline or "")
        if baseline and not baseline.is_measured:
            fate = "does not fit" if baseline.outcome == "oom" else f"ended as {baseline.outcome}"
            sentence += f" The baseline ({self._names[baseline.record.id]}) {fate}, so there is no"
            sentence += " ratio to it."
        if record.baseline is None:
            return sentence + (" That is the baseline." if record.id == tuning.baseline else "")
        whom = "the baseline" if record.baseline.id == tuning.baseline else "the first that ran"
        whom += f" ({self._names.get(record.baseline.id, values['baseline'])})"
        when = "Measured again in fresh processes" if tuning.is_confirmed else "In its own trial"
        sentence += f" {when}, it has {self._times(speedup(record, self._batch_key), winner, whom)}"
        if has_telling_memory_ratio(winner):
            sentence += f", and {text.number(values['memory_ratio'])}× the memory"
        if not tuning.is_confirmed:
            sentence += ". That flatters it, as the best of many noisy trials"
        return f"{sentence}."

    def _times(self, estimate: stats.Estimate | None, winner: MeasuredResult, whom: str) -> str:
        record = winner.record
        is_rate = not is_latency(record) and (record.counts or self._batch_key)
        estimate = estimate if is_rate or estimate is None else estimate.inverse()
        ratio, interval = text.ratio(*(estimate or (None, None, None)))
        interval = (
            f"{text.interval_name(winner)} {interval}"
            if estimate and estimate.low
            else "no interval"
        )
        return f"{ratio}× the {'throughput' if is_rate else 'step time'} of {whom}, {interval}"

    def _rivals(self, winner: MeasuredResult) -> Iterator[str]:
        tuning = self._tuning
        leads = {
            key: speedup_over(winner.record, self._measured[key].record, self._batch_key)
            for key in tuning.ranking[1:]
            if key in self._measured
        }
        if tuning.is_confirmed and tuning.ranking[1:] and (second := tuning.ranking[1]) in leads:
            whom = f"the runner-up ({self._names[second]})"
            yield f"It has {self._times(leads[second], winner, whom)}."
        ties = [self._names[key] for key, lead in leads.items() if lead and _is_tie(lead)]
        if ties:
            yield f"Ties with it, as far as their trials show: {_some(ties)}."

    def _winners_drift(self) -> Iterator[str]:
        drift, limit = self._tuning.drift, self._tuning.max_drift
        if drift is None or drift.value is None or drift.column is None:
            return
        sentence = f"Its {drift.column} is {text.number(float(drift.value))} from the baseline's"
        if drift.at:
            sentence += f" at {drift.at}, since the two outputs did not fit at its own size"
        elif self._tuning.is_batch:
            sentence += " at the same batch"
        yield sentence + ("." if limit is None else f", within tune.max_drift={limit:g}.")

    def _largest(self) -> Iterator[str]:
        tuning = self._tuning
        if not (size := self._size(tuning.largest)):
            return
        above = self._results.get(tuning.above_largest or "")
        if tuning.above_largest is None:
            sentence = f"The largest batch of the range, {size}, fits with its other settings."
        elif above and above.outcome == "oom":
            sentence = (
                f"Largest batch that fits with its other settings: {size}. "
                f"{self._size(above.record.id)} does not fit."
            )
        else:
            fate = f"ended as {above.outcome}" if above else "was refused"
            sentence = (
                f"Largest batch that ran with its other settings: {size}. The next {fate}, not "
                "for lack of memory, so a larger one may fit."
            )
        yield sentence + (" It breaks the limit on drift." * (tuning.largest in tuning.drifting))

    def _size(self, point_id: str | None) -> str | None:
        key, result = self._tuning.size_key, self._results.get(point_id or "")
        if not (key and result):
            return None
        return f"{point.short_names([key])[key]}={show(result.record.labels.get(key))}"

    def _uncounted(self, winner: MeasuredResult) -> Iterator[str]:
        key, record = self._tuning.size_key, winner.record
        if key is None or record.counts or is_latency(record):
            return
        if self._batch_key:
            each = " for each backward pass," if has_own_setup(record.config) else ""
            yield f"The workload counts no work, so throughput is {key}{each} over the step's time."
        else:
            yield (
                "The workload counts no work, so settings are ranked by the step's time. If "
                f"{key} is a batch size, add tune.batch={key}."
            )

    def _no_winner(self) -> str:
        tuning = self._tuning
        outcomes = {self._results[key].outcome for key in tuning.tried if key in self._results}
        if tuning.unfinished:
            return "No setting within the limits has been found so far."
        if tuning.drifting:
            return f"Nothing that fits is shown to be within tune.max_drift={tuning.max_drift:g}."
        if "oom" in outcomes and outcomes <= {"oom", "skipped"}:
            which = "Even the smallest size" if tuning.size_key else "Every setting"
            return f"Nothing fits. {which} ran out of memory."
        return "No setting ran. The reasons are above."

    def _ruled_out(self) -> Iterator[str]:
        tuning = self._tuning
        by_cause: dict[str, list[str]] = {}
        for key, drift in tuning.drifting.items():
            by_cause.setdefault(self._cause(drift), []).append(self._with_drift(key, drift))
        for title, reason in tuning.refused.items():
            by_cause.setdefault(f"Refused ({reason.rstrip('.')})", []).append(title)
        for cause, names in by_cause.items():
            yield f"{cause}: {_some(names)}."

    def _cause(self, drift: Drift) -> str:
        if drift.value is None:
            return f"Left out, since the drift is unknown ({drift.reason})"
        return f"Over tune.max_drift={self._tuning.max_drift:g} in {drift.column}"

    def _with_drift(self, key: str, drift: Drift) -> str:
        name = self._names.get(key, key)
        return name if drift.value is None else f"{name} ({text.number(float(drift.value))})"

    def _extent(self) -> Iterator[str]:
        tuning = self._tuning
        if tuning.tried:
            yield f"Tried {len(tuning.tried):,} of {text.count(tuning.settings, 'setting')}."
        if tuning.unfinished:
            left = "; ".join(_UNFINISHED[part] for part in tuning.unfinished)
            yield (
                f"Unfinished: {left}. Resume the folder to go on, with more than "
                f"tune.seconds={tuning.seconds:g} if the trials are slow."
            )


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _is_tie(lead: stats.Estimate) -> bool:
    """Whether the winner's lead is not shown. With no interval, a small one counts as none."""
    if lead.low is None:
        return lead.value < 1 + 2 * stats.SAME_WITHIN
    return lead.low <= 1 + stats.MIN_EFFECT
