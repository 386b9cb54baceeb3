"""The prompt: line editing, history, several lines and completion."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from dspark.cli.chat.interrupts import Interrupts
from dspark.cli.chat.saved_chats import chat_names, well_formed
from dspark.runtime import paths
from dspark.runtime.console import REPORTER, is_screen
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file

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
        """Makes the file, or halves it if it has grown large."""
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


class CommandCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self.commands = list(commands)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        command, space, argument = document.text_before_cursor.partition(" ")
        if command.startswith("/"):
            names = chat_names() if command in ("/load", "/save") else []
            typed, choices = (argument, names) if space else (command, self.commands)
            yield from (Completion(choice, -len(typed)) for choice in choices if choice.startswith(typed))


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


class Editor(PlainEditor):
    def __init__(self, stream: TextIO, interrupts: Interrupts, commands: Iterable[str]) -> None:
        super().__init__(stream, interrupts)
        self.output = create_output(stream)
        with create_app_session(output=self.output):
            self.session: PromptSession[str] = PromptSession(
                PROMPT,
                multiline=True,
                prompt_continuation=CONTINUATION,
                history=_history(),
                key_bindings=_bindings(),
                completer=CommandCompleter(commands),
                complete_style=CompleteStyle.READLINE_LIKE,
                complete_while_typing=False,
                enable_suspend=True,
            )

    def read(self) -> str:
        with create_app_session(output=self.output):
            return self.session.prompt(handle_sigint=False)  # here Ctrl-C comes as a key

    def ask(self, prompt: str) -> str:
        with create_app_session(output=self.output):
            return PromptSession[str](prompt).prompt(handle_sigint=False)


def open_editor(interrupts: Interrupts, commands: Iterable[str]) -> PlainEditor:
    stream = sys.stdout if sys.stdout.isatty() else sys.stderr
    return Editor(stream, interrupts, commands) if is_screen(stream) else PlainEditor(stream, interrupts)


def _is_unclosed(text: str) -> bool:
    text = text.removeprefix("/system").strip()
    return text.startswith(QUOTES) and text.count(QUOTES) % 2 == 1


def unquoted(text: str) -> str:
    inner = text.strip()
    is_quoted = len(inner) >= 2 * len(QUOTES) and inner.startswith(QUOTES) and inner.endswith(QUOTES)
    return inner[len(QUOTES) : -len(QUOTES)].strip("\n") if is_quoted else text


def _history() -> History:
    if not os.environ.get("DSPARK_NO_HISTORY"):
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
