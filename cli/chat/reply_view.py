"""Shows a reply as it arrives: drawn on a terminal, and plain anywhere else."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol, TextIO

from dspark.runtime.console import REPORTER, is_screen, printable
from dspark.runtime.server.client import PromptProgress

if TYPE_CHECKING:
    from dspark.cli.chat.drawing.prompt_progress import PromptBar

LONG_PROMPT_TOKENS = 512
"""The server reports once per batch of this size, so a shorter prompt has no progress to show."""


class Writer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class PlainWriter:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.ends_line = True

    def write(self, text: str) -> None:
        if text:
            print(text, end="", file=self.stream, flush=True)
            self.ends_line = text.endswith("\n")

    def close(self) -> None:
        if not self.ends_line:
            self.write("\n")


class ReplyView:
    """Thinking goes to standard error, and the answer to standard output."""

    def __init__(self) -> None:
        self.is_thinking = False
        self.bar: PromptBar | None = None
        self.writer: Writer | None = _writer(is_thinking=False)  # a terminal shows a spinner until text comes

    def write(self, text: str, is_thinking: bool = False) -> None:
        if not self.writer or is_thinking != self.is_thinking:
            self.close()
            if self.is_thinking and is_screen(sys.stdout):
                REPORTER.note("")
            self.writer, self.is_thinking = _writer(is_thinking), is_thinking
        self.writer.write(printable(text))

    def show_progress(self, progress: PromptProgress) -> None:
        if not self.bar and progress.total > LONG_PROMPT_TOKENS:
            from dspark.cli.chat.drawing.prompt_progress import PromptBar

            self.close()
            self.bar = PromptBar()
        if self.bar:
            self.bar.update(progress)

    def note(self, text: str) -> None:
        self.close()
        REPORTER.note(text)

    def close(self) -> None:
        writer, self.writer = self.writer, None
        bar, self.bar = self.bar, None
        for shown in (writer, bar):
            if shown:
                shown.close()


def _writer(is_thinking: bool) -> Writer:
    stream = sys.stderr if is_thinking else sys.stdout
    # While the answer is piped, the next program may be writing to the same terminal.
    if not (is_screen(stream) and is_screen(sys.stdout)):
        return PlainWriter(stream)

    from dspark.cli.chat.drawing.painter import Painter

    return Painter(stream, is_thinking)


@contextmanager
def echo_off() -> Iterator[None]:
    """Turns off the echo of keys, which would garble a reply as it is drawn. The keys wait for the next prompt."""
    if sys.platform == "win32" or not is_screen(sys.stdout) or not _in_foreground():
        yield
        return

    import termios
    import tty

    terminal = sys.stdout.fileno()
    settings = termios.tcgetattr(terminal)
    try:
        tty.setcbreak(terminal, termios.TCSANOW)
        yield
    finally:
        if _in_foreground():  # false too once the terminal has hung up
            termios.tcsetattr(terminal, termios.TCSANOW, settings)


def _in_foreground() -> bool:
    """A background job that changes the terminal's settings is stopped."""
    if sys.platform != "win32":
        with suppress(OSError):
            return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return False
