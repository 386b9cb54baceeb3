"""The loop of a chat in a terminal: it reads a message or a command, carries it out, and saves the conversation."""

import re

from dspark.cli.chat.autosave import Autosave
from dspark.cli.chat.editor import open_editor, unquoted
from dspark.cli.chat.interrupts import Interrupts
from dspark.cli.chat.session import Session
from dspark.cli.chat.slash_commands import COMMANDS, LEAVE, SlashCommands
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Disconnected

COMMAND = re.compile(r"(/[a-z?]+|/$)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


class Repl:
    def __init__(self, session: Session, autosave: Autosave, chat_name: str | None) -> None:
        """`chat_name` is the name that /save uses when it is given none."""
        self.session = session
        self.autosave = autosave
        interrupts = Interrupts()
        self.editor = open_editor(interrupts, [*COMMANDS, LEAVE[0]], autosave.keeps_history)
        self.commands = SlashCommands(session, autosave, self.editor, interrupts, chat_name)
        self.save_error: str | None = None

    def run(self) -> None:
        launch, server = self.session.connect()
        if self.session.conversation.turns:
            self.commands.show_loaded()
        where = f" at {server.url}" * self.session.is_shared
        REPORTER.note(f"Chatting with {launch.name}{where}. /help lists the commands, and Ctrl-D leaves.")
        if self.session.attachments:
            self.commands.run("/file", "")
        try:
            while self._next_input():
                pass
        finally:
            self._save()
        if self.session.conversation.turns and self.autosave.keeps_history and not self.save_error:
            REPORTER.aside("To go on with this chat: dspark chat --continue")

    def _next_input(self) -> bool:
        """False when the user leaves."""
        try:
            text = self.editor.read()
        except EOFError:
            return False
        except KeyboardInterrupt:
            REPORTER.aside("Ctrl-D or /bye leaves.")
            return True
        if text.rstrip().lower() in LEAVE:
            return False
        if text.strip():
            self._handle(text)
            self._save()
            REPORTER.note("")
        return True

    def _handle(self, text: str) -> None:
        try:
            if command := COMMAND.fullmatch(text):
                self.commands.run(command[1].lower(), (command[2] or "").strip())
            elif (question := unquoted(text)).strip():
                self.commands.send(question)
        except KeyboardInterrupt:
            REPORTER.aside("[stopped]")
        except Disconnected as error:
            if self.session.is_shared or not self.autosave.keeps_history:
                # Leaving would lose a conversation that is not being saved, and a shared server may simply be stopped.
                self.session.close()
                REPORTER.note(f"{error.cause}\n/retry loads the model and sends your last message again.")
                return
            self._save()
            if self.session.conversation.turns and not self.save_error:
                name = self.autosave.automatic_name
                REPORTER.note(f"The conversation is saved. To go on with it:\n  dspark chat --load {name}")
            raise
        except DsparkError as error:
            REPORTER.note(f"{error}")
        except OSError as error:
            if not error.filename:
                raise
            REPORTER.note(f"{error.filename}: {error.strerror}.\nCheck the path and its permissions.")

    def _save(self) -> None:
        """A failure is reported once, and the chat goes on."""
        try:
            self.autosave.update(self.session.conversation)
        except DsparkError as error:
            if error.cause != self.save_error:
                REPORTER.note(f"Warning: the conversation was not saved. {error.cause}\n/save PATH saves it elsewhere.")
            self.save_error = error.cause
