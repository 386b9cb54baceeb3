"""Asks the user whether a call may run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Answer = Literal["yes", "no", "always"]
ANSWERS: dict[str, Answer] = {"y": "yes", "yes": "yes", "a": "always", "always": "always"}


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask_to_run() -> Answer:
    """Anything but a yes is a no."""
    with _fresh_line():
        print("Run it? [y]es, [N]o, [a]lways in this chat: ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        print(file=sys.stderr)
    return ANSWERS.get(line.decode(errors="replace").strip().lower(), "no")


@contextmanager
def _fresh_line() -> Iterator[None]:
    """Echoes a line as it is typed. Keys that were pressed before the call was shown are dropped, as they are no answer."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
        yield
        return

    import termios
    import tty

    before, line_mode = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    line_mode[tty.IFLAG] |= termios.ICRNL
    line_mode[tty.LFLAG] |= termios.ICANON | termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, line_mode)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
