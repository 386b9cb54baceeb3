"""The interface through which slow jobs report their progress, so that they need not print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[int], None]
"""Takes the amount done so far."""


class Reporter:
    """Reports nothing. The command line overrides it."""

    def note(self, text: str) -> None:
        pass

    def waiting(self) -> None:
        """Called several times a second while a job waits for another process. It may raise to end the wait."""

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Update]:
        yield lambda done: None


SILENT = Reporter()
