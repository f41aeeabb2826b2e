"""What the user sees during a sweep, on standard error: a bar on a terminal, else plain lines."""

import sys
import textwrap
import threading
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column

from mlbench.report.text import WIDTH, printable
from mlbench.results.schema import Record
from mlbench.run.progress import Progress

_REFRESH_S = 0.5  # drawing takes a core from the step
_SILENCE_S = 10  # the longest that a log goes without a line
_TRACEBACK_LINES = 6


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._total = 0
        self._done = 0
        self._what = "starting"
        self._reasons: set[str] = set()  # that have been said
        self._is_over = threading.Event()
        self._end: float | None = None
        self._drawn = self._said = self._start = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False, force_jupyter=False)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True)
            ),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        else:
            threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        if not self._bar.disable:
            self._bar.stop()

    def _break_silences(self) -> None:
        """On a thread, since the sweep's own may be in git, a build or the report."""
        while not self._is_over.wait(self._said + _SILENCE_S - time.monotonic()):
            if time.monotonic() - self._said >= _SILENCE_S:
                self.say(f"{self._what}, {self._left()}" if self._end else self._what)

    def planned(self, done: int, total: int) -> None:
        self._what = f"planning: {done} of {total} points"
        self.refresh()

    def begin(self, total: int) -> None:
        self._total, self._done = total, 0

    def update(self, what: str, seconds_left: float | None) -> None:
        self._what = printable(what)
        self._end = None if seconds_left is None else time.monotonic() + seconds_left
        self._draw()

    def refresh(self) -> None:
        if time.monotonic() - self._drawn > _REFRESH_S:
            self._draw()

    def say(self, text: str) -> None:
        self._print(
            textwrap.fill(
                printable(text),
                WIDTH,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )

    def finished(self, title: str, record: Record) -> None:
        self._done += 1
        count = f"{self._done}/{self._total}" if self._total else self._done  # a search has none
        line = f"[{count}] {title}: {record.status}"
        if record.reason in self._reasons:
            self.say(f"{line}, as above")
            return
        if record.status != "ok":
            self._reasons.add(str(record.reason))
            self.say(f"{line}: {record.reason}")
        elif self._bar.disable:
            self.say(line + (f", {self._left()}" if self._end and self._done < self._total else ""))
        if record.status == "error" and record.traceback:  # without its last line, the reason
            for text in record.traceback.splitlines()[1:-1][-_TRACEBACK_LINES:]:
                self._print(f"    {printable(text)}"[:WIDTH])

    def _print(self, text: str) -> None:
        self._said = time.monotonic()
        if self._bar.disable:
            print(text, file=sys.stderr, flush=True)
        else:
            self._console.print(text)

    def _left(self) -> str:
        if self._end is None:
            return "time left unknown"
        if (seconds := round(self._end - time.monotonic())) < 0:
            return "longer than expected"
        return f"about {timedelta(seconds=seconds)} left"

    def _draw(self) -> None:
        self._drawn = now = time.monotonic()
        if not self._bar.disable:
            share = (now - self._start) / (max(self._end, now) - self._start) if self._end else 0
            count = f"{self._done}/{self._total}, {self._left()}: " if self._total else ""
            text = f"{count}{self._what}"[: self._console.width - 26]
            self._bar.update(self._task, completed=min(share, 0.99), description=text, refresh=True)
