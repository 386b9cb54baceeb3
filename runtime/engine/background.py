"""Compiles the engine while models are fetched and converted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dspark.runtime.engine.build import build
from dspark.runtime.engine.cmake import WHOLE
from dspark.runtime.progress import Reporter, Update

DELAY_SECONDS = 2.0
"""A warm start, and most mistakes, are over by then."""


class _Stopped(Exception):
    pass


class _Background(Reporter):
    """Holds its progress back, as the terminal has room for one bar."""

    def __init__(self, foreground: Reporter) -> None:
        self.foreground = foreground
        self.stop = threading.Event()
        self.done = 0

    def note(self, text: str) -> None:
        self.foreground.note(text)

    def waiting(self) -> None:
        if self.stop.is_set():
            raise _Stopped

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Update]:
        def update(done: int) -> None:
            self.done = done
            self.waiting()

        yield update


@contextmanager
def building_in_background(reporter: Reporter) -> Iterator[None]:
    """If the block takes long, builds the engine beside it and then waits for that. An error stops the build."""
    background, has_ended = _Background(reporter), threading.Event()
    failures: list[Exception] = []

    def build_later() -> None:
        try:
            if not has_ended.wait(DELAY_SECONDS):
                build(reporter=background)
        except Exception as error:  # noqa: BLE001, as the block's own thread raises it
            failures.append(error)

    (job := threading.Thread(target=build_later)).start()
    try:
        yield
        has_ended.set()
        job.join(0.2)
        if job.is_alive():
            with reporter.task("Compiling", WHOLE) as update:
                while job.is_alive():
                    update(background.done)
                    job.join(0.2)
        if failures:
            raise failures[0]
    finally:
        has_ended.set()
        background.stop.set()
        job.join()
