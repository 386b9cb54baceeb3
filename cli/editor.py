"""The prompt: line editing, history, several lines and completion."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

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

from dspark.cli.console import REPORTER
from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file
from dspark.runtime.saved_chats import chat_names, well_formed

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


class Editor:
    def __init__(self, commands: Iterable[str]) -> None:
        self.output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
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
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C on an empty line."""
        with create_app_session(output=self.output):
            return self.session.prompt()

    def confirm(self, question: str) -> bool:
        with create_app_session(output=self.output), suppress(EOFError, KeyboardInterrupt):
            return PromptSession[str](f"{question} [y/N] ").prompt().strip().lower() in ("y", "yes")
        return False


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
        text = event.current_buffer.text.removeprefix("/system").strip()
        if text.startswith(QUOTES) and text.count(QUOTES) % 2:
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
