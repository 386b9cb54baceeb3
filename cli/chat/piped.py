"""Reads the text that is piped into a command."""

import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from dspark.cli.chat.attachments import MAX_CHARACTERS_PER_TOKEN
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.text import decode_text

PATIENCE_SECONDS = 2


def piped_text(context: int, is_optional: bool) -> str:
    """Waits for a pipeline however slow it is. Optional input is not awaited from a pipe that was merely left open."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if sys.platform != "win32" and not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
        if is_optional and _left_open():
            REPORTER.note(f"Nothing came on standard input in {PATIENCE_SECONDS} seconds, so only -p is sent.")
            return ""
        REPORTER.note("Waiting for piped input." + " To go without, add </dev/null." * is_optional)

    limit = context * MAX_CHARACTERS_PER_TOKEN
    try:
        data = sys.stdin.buffer.read(limit + 1)
    except OSError:
        if is_optional:  # nohup leaves a standard input that cannot be read
            return ""
        raise
    if len(data) > limit:
        raise DsparkError(
            f"The piped input has over {limit} bytes, which is more than a context of {context} tokens can hold.",
            "Pipe in a part of it.",
        )
    text = decode_text(data, errors="replace")
    if "\0" in text:
        raise DsparkError("The piped input is not text.", "Convert it to plain text first.")
    if "\ufffd" in text:
        REPORTER.note("Warning: some of the piped input is not UTF-8, and was replaced.")
    return text.replace("\r\n", "\n").rstrip().lstrip("\n")


def _left_open() -> bool:
    """Whether the other end belongs to a program that started us, such as ssh or an editor. A shell closes its copy."""
    import psutil

    ours = os.fstat(sys.stdin.fileno())
    if stat.S_ISSOCK(ours.st_mode):
        return True
    for ancestor in psutil.Process().parents():
        with suppress(OSError):  # only Linux shows open files this way, and only the user's own
            for link in Path(f"/proc/{ancestor.pid}/fd").iterdir():
                with suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR and os.path.samestat(link.stat(), ours):
                        return True
    return False
