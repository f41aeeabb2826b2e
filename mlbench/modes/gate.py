"""Is my change slower than that revision? Measure, judge, and explain what does not pass."""

from dataclasses import replace

from mlbench.core.errors import UserError
from mlbench.plan.grammar import quoted
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.plan.validate import FROM_ZERO, POSITIVE
from mlbench.report.gate import PASSED, Limits, gate
from mlbench.results.reading import RECORD
from mlbench.results.rows import result_of
from mlbench.results.schema import Record
from mlbench.run.session import Mode, Outcome, Session

_EXAMPLE = "python -m mlbench gate main -- train.py"
_HELP = f"""\
Measure your files against a revision, judge them, and name the lines to blame if they do not pass.

usage: python -m mlbench gate REVISION [key=value ...] [flags] [-- train.py arguments]

The keys are a sweep's: see python -m mlbench --help.

  --max-ratio R           the limit on step time over the revision's; 1.05 by default
  --max-memory-ratio R    the same for peak memory; by default none
  --max-new-host-reads N  the limit on further waits for a GPU in a step; by default none
  --format md             Markdown, for a pull request or a job's summary

The exit code is 0 if it passes, 1 if it fails, and 3 if the timings cannot decide.

Example:
  {_EXAMPLE}"""
_KEYS = {
    "max_ratio": POSITIVE.or_null(),
    "max_memory_ratio": POSITIVE.or_null(),
    "max_new_host_reads": FROM_ZERO.or_null(),
}


class Gate(Mode):
    name, help, needs_words = "gate", _HELP, True

    def make_grid(self, request: Request) -> Grid:
        revisions = [word for word in request.overrides if "=" not in word and word[:1] != "~"]
        keys = [word for word in request.overrides if word not in revisions]
        if len(revisions) != 1 or any(
            word.lstrip("+").startswith("env.revision=") for word in keys
        ):
            raise UserError(f"gate takes the one revision to compare with, as in: {_EXAMPLE}")
        keys.append(f"env.revision={quoted(revisions[0])},worktree")
        grid = Grid(replace(request, overrides=keys), own_section="gate")
        grid.request = request
        if grid.launcher != "basic" or len(grid.cells) > 2 or grid.baseline:
            raise UserError(
                "gate makes one comparison, on this machine. For more, run a sweep over "
                "env.revision, and then: python -m mlbench report --max-ratio 1.05"
            )
        limits = grid.section("gate", _KEYS, "gate.max_ratio=1.05")
        self._limits = Limits(*(limits[key] for key in _KEYS))
        if all(limit is None for limit in self._limits):
            raise UserError("gate has no limit to judge by. Give one, as in --max-ratio 1.05.")
        return grid

    def run(self, session: Session) -> None:
        def is_in_doubt(record: Record) -> bool:
            result = result_of(session.folder.of(record.id) / RECORD, record)
            return bool(record.baseline) and gate([result], [], self._limits)[0] != PASSED

        session.measure_grid(self._limits.new_host_reads is not None, is_in_doubt)

    def verdict(self, outcome: Outcome) -> tuple[int, list[str]]:
        return gate(outcome.results, [], self._limits)


MODE = Gate
