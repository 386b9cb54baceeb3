"""Progress and notes, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dspark.runtime.progress import Reporter, Update

LINE_SECONDS = 5


class ConsoleReporter(Reporter):
    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Update]:
        with (self._bar if sys.stderr.isatty() else self._lines)(title, max(total, 1)) as update:
            yield update

    @contextmanager
    def _bar(self, title: str, total: int) -> Iterator[Update]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            task = progress.add_task(escape(title), total=total)
            yield lambda done: progress.update(task, completed=done)

    @contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Update]:
        """For logs: a line per tenth of the work, and none in quick succession."""
        shown_tenth, shown_at = 0, time.monotonic()

        def update(done: int) -> None:
            nonlocal shown_tenth, shown_at
            if 10 * done // total > shown_tenth and time.monotonic() - shown_at > LINE_SECONDS:
                shown_tenth, shown_at = 10 * done // total, time.monotonic()
                self.note(f"{title}: {100 * done // total}%")

        self.note(f"{title}...")
        yield update


REPORTER = ConsoleReporter()
