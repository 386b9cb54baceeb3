"""Lets only the first Ctrl-C raise. People press it several times, and later presses would interrupt the clean-up."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    """From now on, SIGINT does nothing outside `allowed`."""

    def __init__(self) -> None:
        self.is_allowed = False
        signal.signal(signal.SIGINT, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.is_allowed:
            self.is_allowed = False
            raise KeyboardInterrupt

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self.is_allowed = True
        try:
            yield
        finally:
            self.is_allowed = False
