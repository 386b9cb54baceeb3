"""Writes a conversation to disk after every change, and never over messages that another chat put there."""

import re
import secrets
import time

from dspark.cli.chat.conversation import Conversation, Message
from dspark.cli.chat.saved_chats import chat_path, chats_folder, find_chat, load_chat, save_chat
from dspark.runtime.errors import DsparkError

AUTOMATIC_NAME = re.compile(r"\d{4}-\d\d-\d\d-\d{4}-[0-9a-f]{4}")


def _new_name() -> str:
    return time.strftime("%Y-%m-%d-%H%M-") + secrets.token_hex(2)


class Autosave:
    """Keeps up to two files current: one that is named after the time, and the one that --save names."""

    def __init__(self, keeps_history: bool) -> None:
        self.keeps_history = keeps_history
        self.begin(Conversation())

    def begin(self, conversation: Conversation, loaded_name: str | None = None) -> None:
        """Starts on another conversation. A chat that the user named is not changed by loading it."""
        self.automatic_name = loaded_name if loaded_name and AUTOMATIC_NAME.fullmatch(loaded_name) else _new_name()
        self.chosen_name: str | None = None
        self.saved = conversation

    def also_save_as(self, name: str) -> None:
        """Checks the name at once, so that a mistake shows before the model has written a reply."""
        if (folder := chat_path(name).parent) != chats_folder() and not folder.is_dir():
            raise DsparkError(f"There is no folder {folder} to save the chat in.", "Create it, or choose another path.")
        self._require_replaceable(name, self.saved.turns)
        self.chosen_name = name
        if self.saved.turns:
            save_chat(chat_path(name), self.saved)

    def update(self, conversation: Conversation) -> None:
        if conversation == self.saved or not (conversation.turns or self.saved.turns):
            return
        try:
            if self.chosen_name:
                self._require_replaceable(self.chosen_name, conversation.turns)
                save_chat(chat_path(self.chosen_name), conversation)
        finally:
            if self.keeps_history:
                self._save_automatically(conversation)
            self.saved = conversation

    def _save_automatically(self, conversation: Conversation) -> None:
        if self._holds_other_messages(self.automatic_name, conversation.turns):
            self.automatic_name = _new_name()  # the same chat was resumed in two terminals
        if conversation.turns:
            save_chat(chat_path(self.automatic_name), conversation)
        else:
            chat_path(self.automatic_name).unlink(missing_ok=True)

    def _require_replaceable(self, name: str, turns: tuple[Message, ...]) -> None:
        if self._holds_other_messages(name, turns):
            raise DsparkError(
                f"{find_chat(name)} holds something else, which saving this chat would replace.",
                f"Choose another name, or go on with that chat: --load {name} --save {name}",
            )

    def _holds_other_messages(self, name: str, turns: tuple[Message, ...]) -> bool:
        """False if the file is missing, is as this chat left it, or is an earlier state of this chat."""
        if not (path := find_chat(name)).exists():
            return False
        try:
            stored = load_chat(path).turns
        except DsparkError:
            return True
        return stored not in (self.saved.turns, turns[: len(stored)])
