"""What Tab completes: commands, and their paths, chats, models and options."""

import glob
import os
from collections.abc import Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from dspark.cli.chat.chat_options import SETTABLE
from dspark.cli.chat.saved_chats import chat_names
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.settings.file import read_tables
from dspark.runtime.settings.table import flag_name


class CommandCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self.commands = list(commands)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        command, space, argument = document.text_before_cursor.partition(" ")
        if not command.startswith("/"):
            return
        typed, choices = (argument, _arguments(command, argument)) if space else (command, self.commands)
        if command == "/file" and space and not choices:  # then the last word may start a second path
            typed = argument.rpartition(" ")[2]
            choices = _paths(typed)
        yield from (Completion(choice, -len(typed)) for choice in choices if choice.startswith(typed))


def _arguments(command: str, typed: str) -> list[str]:
    if command in ("/load", "/save"):
        return _paths(typed) if "/" in typed else chat_names()
    if command == "/model":
        return _paths(typed) if "/" in typed else [*load_lockfile().pairs, *read_tables().presets]
    if command == "/set":
        return [f"{flag_name(name)} " for name in SETTABLE]
    return _paths(typed) if command == "/file" else []


def _paths(typed: str) -> list[str]:
    """The paths that start with `typed`. A folder ends in a slash, so that the next Tab goes into it."""
    start = os.path.expanduser(typed)
    found = sorted(glob.glob(f"{glob.escape(start)}*"))
    return [typed + path[len(start) :] + os.sep * os.path.isdir(path) for path in found]
