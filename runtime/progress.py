"""The interface through which slow jobs report their progress, so that they need not print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[int], None]
"""Takes the amount done so far."""


class Reporter:
    """Reports nothing. The command line overrides it."""

    def note(self, text: str) -> None:
        pass

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Update]:
        yield lambda done: None


SILENT = Reporter()
