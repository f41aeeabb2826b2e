"""A bisection's table and sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from mlbench.core.config import select
from mlbench.modes.bisect.history import Bisection, Commit
from mlbench.modes.bisect.search import Level, Search, Stretch
from mlbench.report import text
from mlbench.report.table import Column, Table, table
from mlbench.results.rows import Result

_SUBJECT_WIDTH = 34
_NAMED = 3  # commits that did not run


def bisect_table(results: Sequence[Result], state: Bisection) -> Table:
    search, commits = state.search(), {commit.hash: commit for commit in state.commits}
    own = [
        commits.get(key := select(r.record.config, "env.commit"), Commit(key, "")) for r in results
    ]
    first = state.commits[search.running[0] if search.running else 0]
    culprits = {state.commits[stretch.end].hash for stretch in search.culprits()}
    ratios, intervals, remarks = [], [], []
    for commit, result in zip(own, results, strict=True):
        level = state.levels.get(commit.hash)
        ratio, interval = text.ratio(*level.estimate) if level else (text.UNKNOWN, "")
        ratios.append("1" if commit == first and search.whole else ratio)
        intervals.append(interval)
        remark = "" if result.is_measured else result.outcome
        remarks.append("culprit" if commit.hash in culprits else remark)
    plain = table([_shortened(result, commit) for result, commit in zip(results, own, strict=True)])
    is_time = state.metric == "time"
    columns = [Column("ratio", ratios), *([Column("95% interval", intervals)] if is_time else [])]
    name, header = ("step_ms", "step ms") if is_time else ("peak_mib", "peak MiB")
    columns.append(Column(header, [text.number(r.values.get(name)) for r in results]))
    columns.append(Column("", remarks, numeric=False))
    legend = (
        f"ratio: {'step time' if is_time else 'peak memory'} ÷ that of {first.short}, measured "
    )
    return replace(
        plain,
        question=f"Which of {len(state.commits) - 1:,} commits made the step {_worse(state)}?",
        labels=[
            Column("commit", [commit.short for commit in own], numeric=False),
            Column("subject", [_cut(commit.subject) for commit in own], numeric=False),
        ],
        columns=[[column] for column in columns],
        legend=[f"{legend}in the same rounds"],
        answer=list(_sentences(state, search)),
    )


def _shortened(result: Result, commit: Commit) -> Result:
    notes = [note for note in result.record.notes if note != f"commit {commit.hash[:12]}"]
    record = msgspec.structs.replace(result.record, notes=notes)
    return replace(result, record=record, labels=result.labels | {"revision": commit.short})


def _cut(subject: str) -> str:
    return subject if len(subject) <= _SUBJECT_WIDTH else f"{subject[: _SUBJECT_WIDTH - 1]}…"


def _worse(state: Bisection) -> str:
    return "slower" if state.metric == "time" else "larger"


def _sentences(state: Bisection, search: Search) -> Iterator[str]:
    commits, worse = state.commits, _worse(state)
    broken = [commit for commit in commits if commit.hash in state.broken]
    if not search.has_ends:
        yield (
            f"There is nothing to compare, since {broken[-1].title} does not run: "
            f"{state.broken[broken[-1].hash]}"
        )
        yield "Correct the command, or give a range whose ends run."
        return
    if search.whole is None:
        yield "The ends have yet to be compared."
        return
    first, last = commits[search.running[0]], commits[search.running[-1]]
    stretches, culprits = search.stretches(), search.culprits()
    for stretch in culprits:
        yield _culprit(stretch, state)
    whole = f"{last.short} is {_times(search.whole, state)} {first.short}"
    unclear, rest = search.unclear(), search.unexplained()
    bound = f"{search.least:.0%}"
    if search.next():
        yield f"The search is not finished. {whole}."
    elif unclear:
        for start, end, level, *_ in unclear:
            yield (
                f"Between {commits[start].short} and {commits[end].short} it is unclear: "
                f"{_times(level, state)} the earlier one. Resume with "
                f"measure.seconds={3 * state.seconds:g}, or on a quieter machine."
            )
    elif len(stretches) == 1 and not culprits:
        yield f"The ends do not differ by a rise of {bound} or more: {whole}. No commit is blamed."
    elif not culprits:
        yield f"The rise is gradual. {whole}, but no single commit made it {bound} {worse}."
    elif not search.is_explained():
        yield f"{whole}. Of the other {rest - 1:.0%}, no single commit added {bound}."
    else:
        yield f"That explains the whole rise: {whole}."
    if broken:
        named = ", ".join(commit.title for commit in broken[:_NAMED])
        more = f" and {len(broken) - _NAMED} more" if len(broken) > _NAMED else ""
        yield f"Skipped, since they do not run: {named}{more}."


def _culprit(stretch: Stretch, state: Bisection) -> str:
    commit, before = state.commits[stretch.end], state.commits[stretch.start]
    amount = f"made the step {_worse(state)}: {_times(stretch.level, state)}"
    if skipped := stretch.end - stretch.start - 1:
        those = (
            "the commit before it, which does"
            if skipped == 1
            else f"one of the {skipped} before it, which do"
        )
        return f"{commit.title}, or {those} not run, {amount} {before.short}."
    return f"{commit.title} {amount} its parent."


def _times(level: Level, state: Bisection) -> str:
    ratio, interval = text.ratio(*level.estimate)
    return f"{ratio}× ({interval})" if state.metric == "time" else f"{ratio}×"
