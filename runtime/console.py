"""Progress and notes, on standard error, and what may reach a terminal."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from dspark.runtime.progress import Reporter, Update

LINE_SECONDS = 5
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Removes control characters, so that the text cannot send the terminal an escape sequence, even across chunks."""
    return CONTROL_CHARACTERS.sub("", text)


def is_screen(stream: TextIO) -> bool:
    """Whether it is a terminal that has styles and a movable cursor."""
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


class ConsoleReporter(Reporter):
    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def aside(self, text: str) -> None:
        """A note that should not draw the eye."""
        if is_screen(sys.stderr) and os.name != "nt":  # older Windows consoles would show the codes
            print(f"\x1b[2m{printable(text)}\x1b[0m", file=sys.stderr, flush=True)
        else:
            self.note(text)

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
            task = progress.add_task(escape(printable(title)), total=total)
            yield lambda done: progress.update(task, completed=done)

    @contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Update]:
        """Progress for a log: a line for each tenth of the work, but at most one every few seconds."""
        shown_tenth, shown_at = 0, time.monotonic()

        def update(done: int) -> None:
            nonlocal shown_tenth, shown_at
            if 10 * done // total > shown_tenth and time.monotonic() - shown_at > LINE_SECONDS:
                shown_tenth, shown_at = 10 * done // total, time.monotonic()
                self.note(f"{title}: {100 * done // total}%")

        self.note(f"{title}...")
        yield update


REPORTER = ConsoleReporter()
