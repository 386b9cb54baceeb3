"""Compiles the engine while models are fetched and converted."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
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

    def build_later() -> None:
        if not has_ended.wait(DELAY_SECONDS):
            build(reporter=background)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(build_later)
        try:
            yield
            has_ended.set()
            if wait([job], 0.2).not_done:
                with reporter.task("Compiling", WHOLE) as update:
                    while wait([job], 0.2).not_done:
                        update(background.done)
            job.result()
        finally:
            has_ended.set()
            background.stop.set()
