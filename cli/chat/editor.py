"""Reads what the user types: line editing, input history and messages of several lines."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from dspark.cli.chat.completion import CommandCompleter
from dspark.cli.chat.conversation import well_formed
from dspark.cli.chat.interrupts import Interrupts
from dspark.runtime import paths
from dspark.runtime.console import REPORTER, is_screen, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file
from dspark.runtime.text import read_text

PROMPT, CONTINUATION = ">>> ", "... "
QUOTES = '"""'
HISTORY_HEADER = b"# dspark-history 1\n"
HISTORY_BYTES = 1_000_000


class PrivateHistory(FileHistory):
    def __init__(self) -> None:
        self.path = paths.home() / "history"
        super().__init__(self.path)
        self._prepare()

    def _prepare(self) -> None:
        """Creates the file, or drops its older half if it has grown large."""
        if self.path.exists() and self.path.stat().st_size <= HISTORY_BYTES:
            return
        newest = self.path.read_bytes()[-HISTORY_BYTES // 2 :] if self.path.exists() else b""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(self.path) as partial:
            partial.touch(0o600)
            partial.write_bytes(HISTORY_HEADER + b"".join(newest.partition(b"\n# ")[1:]))

    def store_string(self, string: str) -> None:
        if not string.startswith(" "):
            with suppress(OSError, DsparkError):  # a full disk should not cost the message
                self._prepare()
                super().store_string(well_formed(string))


class PlainEditor:
    """For a terminal that cannot move its cursor, such as an editor's shell."""

    def __init__(self, stream: TextIO, interrupts: Interrupts) -> None:
        self.stream = stream
        self.interrupts = interrupts

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        text = self.ask(PROMPT)
        while _is_unclosed(text):
            text += f"\n{self.ask(CONTINUATION)}"
        return text

    def ask(self, prompt: str) -> str:
        print(prompt, end="", file=self.stream, flush=True)
        with self.interrupts.allowed():
            line = sys.stdin.buffer.readline()
        if not line:
            raise EOFError
        return line.decode(errors="replace").removesuffix("\n")

    def confirm(self, question: str) -> bool:
        with suppress(EOFError, KeyboardInterrupt):
            return self.ask(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        return False

    def revise(self, text: str) -> str:
        """Lets the user change a message, in their own editor if they have named one. Empty if they cancel."""
        if not (program := os.environ.get("VISUAL") or os.environ.get("EDITOR")):
            return self._revise_at_prompt(text)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "message.md")).write_text(f"{text}\n", encoding="utf-8")
            # As for git, the variable may hold arguments too, so a shell reads it.
            line = f'{program} "{file}"' if os.name == "nt" else f"{program} {shlex.quote(str(file))}"
            if code := subprocess.call(line, shell=True, stdout=self.stream):
                raise DsparkError(
                    f"The editor ({program}) ended with exit code {code}, so the message stays as it was.",
                    "Check VISUAL and EDITOR, or use /edit TEXT.",
                )
            revised = read_text(file).rstrip()
        if revised == text.rstrip():
            return ""
        REPORTER.note(PROMPT + revised.replace("\n", f"\n{CONTINUATION}"))
        return revised

    def _revise_at_prompt(self, text: str) -> str:
        raise DsparkError("This terminal cannot edit a message in place.", "Use /edit TEXT, or set EDITOR.")


class Editor(PlainEditor):
    def __init__(self, stream: TextIO, interrupts: Interrupts, commands: Iterable[str], history: History) -> None:
        super().__init__(stream, interrupts)
        self.output = create_output(stream)
        with create_app_session(output=self.output):
            self.session: PromptSession[str] = PromptSession(
                PROMPT,
                multiline=True,
                prompt_continuation=CONTINUATION,
                history=history,
                key_bindings=_bindings(),
                completer=CommandCompleter(commands),
                complete_style=CompleteStyle.READLINE_LIKE,
                complete_while_typing=False,
                enable_suspend=True,
            )

    def read(self, initial_text: str = "") -> str:
        with create_app_session(output=self.output):
            return self.session.prompt(default=initial_text, handle_sigint=False)  # here Ctrl-C comes as a key

    def _revise_at_prompt(self, text: str) -> str:
        with suppress(EOFError, KeyboardInterrupt):
            return self.read(printable(text))
        return ""

    def ask(self, prompt: str) -> str:
        with create_app_session(output=self.output):
            return PromptSession[str](prompt).prompt(handle_sigint=False)


def open_editor(interrupts: Interrupts, commands: Iterable[str], keeps_history: bool) -> PlainEditor:
    stream = sys.stdout if sys.stdout.isatty() else sys.stderr
    if not is_screen(stream):
        return PlainEditor(stream, interrupts)
    return Editor(stream, interrupts, commands, _stored_history() if keeps_history else InMemoryHistory())


def _is_unclosed(text: str) -> bool:
    text = re.sub(r"^/(set +)?(system|edit)", "", text).strip()
    return text.startswith(QUOTES) and text.count(QUOTES) % 2 == 1


def unquoted(text: str) -> str:
    inner = text.strip()
    is_quoted = len(inner) >= 2 * len(QUOTES) and inner.startswith(QUOTES) and inner.endswith(QUOTES)
    return inner[len(QUOTES) : -len(QUOTES)].strip("\n") if is_quoted else text


def _stored_history() -> History:
    try:
        return PrivateHistory()
    except (OSError, DsparkError):
        REPORTER.note(f"Warning: the input history cannot be kept in {paths.home()}.")
        return InMemoryHistory()


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        if _is_unclosed(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add(Keys.ControlC, filter=~is_searching)
    def discard(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return bindings
