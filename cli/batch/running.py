"""Keeps the server's slots busy with rows, and writes the answers in the rows' order."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from dspark.cli.batch.answers import Answer, Question
from dspark.cli.batch.inputs import Input, Row
from dspark.cli.batch.journal import Journal
from dspark.cli.batch.outputs import JsonlOutput
from dspark.cli.batch.template import Template
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Client
from dspark.runtime.settings.run import RunSettings

TILE_TOKENS = 8
"""The kernels multiply each weight with this many tokens at once. From there on, arithmetic binds a step."""
ROWS_TOGETHER = 2 * TILE_TOKENS
"""Two tiles share one reading of the weights. More would gain little, and each row takes room in the context."""
WAITING_ROWS = 2
"""In the server's queue, so that a slot which comes free misses no step."""


def settings_for_rows(settings: RunSettings, slots: int, slot_folder: Path) -> RunSettings:
    """In a full step, a guessed token only takes the place of a real one. A draft that the user named is kept."""
    no_draft = settings.no_draft or (slots >= TILE_TOKENS and not settings.draft)
    return replace(settings, parallel=slots, no_draft=no_draft, slot_folder=slot_folder)


@dataclass
class Writer:
    """Moves answers from the journal to the output, as far as there is no gap."""

    journal: Journal
    file: TextIO
    output: JsonlOutput
    written: int = 0
    failed: int = 0
    cut: int = 0
    first_failure: str = ""

    def catch_up(self) -> None:
        while found := self.journal.answered(self.written + 1):
            row, answer = found
            self.output.write(row, answer)
            self.written += 1
            self.cut += answer.is_cut
            if answer.error:
                self.failed += 1
                self.first_failure = self.first_failure or f"Row {self.written}: {answer.error}"
        self.file.flush()


@dataclass(frozen=True)
class Job:
    source: Input
    template: Template
    question: Question

    def answers(self, rows: Iterator[tuple[int, Row]], client: Client, slots: int) -> Iterator[dict[int, Answer]]:
        """By the rows' numbers, as they come."""
        pool, running = ThreadPoolExecutor(slots + WAITING_ROWS), dict[Future[Answer], int]()
        try:
            for number, row in rows:
                try:
                    running[pool.submit(self.question.ask, client, self._prompt(row))] = number
                except DsparkError as error:
                    yield {number: Answer({}, error.cause)}
                if len(running) == slots + WAITING_ROWS:
                    yield from _next_answers(running)
            while running:
                yield from _next_answers(running)
        finally:
            pool.shutdown(wait=False)  # requests that still run end with the server

    def _prompt(self, row: Row) -> str:
        if row.fault:
            raise DsparkError(row.fault, "Correct the input.")
        return self.template.fill(self.source.template_cells(row))


def _next_answers(running: dict[Future[Answer], int]) -> Iterator[dict[int, Answer]]:
    """Answers that arrived together with a failure of the server come before it, so that they are kept."""
    done: set[Future[Answer]] = set()
    while not done:
        done, _ = wait(running, 0.5, FIRST_COMPLETED)  # on Windows, Ctrl-C cannot end an endless wait
    yield {running.pop(future): future.result() for future in done if not future.exception()}
    for future in done:
        future.result()
