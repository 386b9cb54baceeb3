"""Draws streamed text on a terminal. It redraws only unfinished rows, so it stays fast however long the reply is."""

import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import TextIO

from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.spinner import Spinner
from rich.text import Text

from dspark.cli.chat.drawing.markdown import MarkdownLayout, PlainLayout

FRAME_SECONDS = 0.05
SPINNER_DELAY_SECONDS = 0.3
LONGEST_LINE = 2000
"""In characters. A longer line is broken, which limits the work of drawing one frame."""
ERASE_ROW_ABOVE = Control((ControlType.CURSOR_UP, 1), (ControlType.ERASE_IN_LINE, 2))


class Screen(Console):
    """Asks its own terminal for the size, where rich would ask standard input's, or believe a stale COLUMNS."""

    def measure_again(self) -> None:
        columns, lines = os.get_terminal_size(self.file.fileno())
        self.size = (columns or 80, lines or 24)


class Painter:
    """Draws in a thread of its own: text that comes just before a pause still shows, and Ctrl-C never tears a frame."""

    def __init__(self, stream: TextIO, is_thinking: bool = False) -> None:
        self.screen = Screen(file=stream, force_terminal=True)
        self.layout = PlainLayout(self.screen, "dim") if is_thinking else MarkdownLayout(self.screen)
        self.arrived: deque[str] = deque()
        self.line = ""
        self.is_empty = True
        self.unfinished: list[Text] = []
        """The rows just above the cursor that a later frame may replace."""
        self.spinner = cycle(Spinner("line" if self.screen.options.ascii_only else "dots").frames)
        self.started = time.monotonic()
        self.closing = threading.Event()
        threads = ThreadPoolExecutor(1)
        self.job = threads.submit(self._run)
        threads.shutdown(wait=False)

    def write(self, text: str) -> None:
        self.arrived.append(text)

    def close(self) -> None:
        self.closing.set()
        self.job.result()

    def draw_frame(self) -> None:
        if self.arrived:
            self._draw(self._take(), self.layout.preview(self.line))
        elif self.is_empty and time.monotonic() - self.started > SPINNER_DELAY_SECONDS:
            self._draw([], [Text(next(self.spinner), "dim")])

    def _run(self) -> None:
        # The thread would otherwise keep the process alive, if a signal came before anyone could close it.
        while not self.closing.wait(FRAME_SECONDS) and threading.main_thread().is_alive():
            self.draw_frame()
        rows = self._take()
        self._draw(rows + (self.layout.add(self.line) if self.line else []) + self.layout.end(), [])

    def _take(self) -> list[Text]:
        """Lays out the lines that are now complete."""
        self.screen.measure_again()
        text = "".join(self.arrived.popleft() for _ in range(len(self.arrived)))
        if self.is_empty:
            text = text.lstrip("\n")
            self.is_empty = not text
        *complete, self.line = [piece for line in (self.line + text).split("\n") for piece in _pieces(line)]
        return [row for line in complete for row in self.layout.add(line)]

    def _draw(self, final: list[Text], unfinished: list[Text]) -> None:
        # The cursor cannot reach a row that has scrolled away, so only a screenful is provisional.
        unfinished = unfinished[-max(1, self.screen.height - 2) :]
        rows, kept = final + unfinished, 0
        while kept < min(len(rows), len(self.unfinished)) and _same(rows[kept], self.unfinished[kept]):
            kept += 1
        with self.screen:  # one write, so nothing flickers
            self.screen.control(*[ERASE_ROW_ABOVE] * (len(self.unfinished) - kept))
            for row in rows[kept:]:
                self.screen.print(row, soft_wrap=True)
        self.unfinished = unfinished


def _same(row: Text, other: Text) -> bool:
    return row == other and row.style == other.style


def _pieces(line: str) -> list[str]:
    pieces = []
    while len(line) > LONGEST_LINE:
        end = line.rfind(" ", LONGEST_LINE // 2, LONGEST_LINE) + 1 or LONGEST_LINE
        pieces.append(line[:end])
        line = line[end:]
    return [*pieces, line]
