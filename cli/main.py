"""The dspark command. Turns errors into a message and an exit code."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

from dspark.runtime.console import printable
from dspark.runtime.errors import DsparkError

UNWIND_SECONDS = 15
"""Well over what an engine is given to stop."""


def _load_app() -> Callable[..., object]:
    """What an import creates lasts until the end, so searching it for garbage, now and at exit, only takes time."""
    gc.disable()
    try:
        from dspark.cli.app import make_app

        return make_app(next(iter(sys.argv[1:]), None))
    finally:
        gc.freeze()
        gc.enable()


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    if sys.platform != "win32":
        # The exception can leave Popen's lock held, so that unwinding waits for ever. Another one ends that wait.
        signal.signal(signal.SIGALRM, lambda *_: _exit_on_signal(number, None))
        signal.alarm(UNWIND_SECONDS)
    raise SystemExit(128 + number)  # unwinds, so partial files are removed and the engine stops


def _fill_closed_streams() -> None:
    """Opens the null device for each closed standard stream, so that no file takes its number and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115


def main() -> None:
    _fill_closed_streams()
    for name in ("SIGTERM", "SIGHUP"):
        # nohup ignores SIGHUP on purpose.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.platform == "win32":  # a pipe or a file would get the ANSI code page, which lacks most characters
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        elif sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="replace")
        elif sys.stdout.encoding == "ascii":  # the C locale, which only means that nobody chose one
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)

    try:
        _load_app()(prog_name="dspark")
    except DsparkError as error:
        sys.exit(printable(f"Error: {error}"))  # it may quote a log, or a model's metadata
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        sys.exit(f"Error: {where}{error.strerror or error}.\nCheck the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("Error: Out of memory.\nClose other programs, then try again.")
