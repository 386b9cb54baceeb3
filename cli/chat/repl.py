"""The chat in a terminal: its loop and its slash commands."""

import difflib
import re
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from dspark.cli.chat.conversation import Conversation, acceptance, speed
from dspark.cli.chat.editor import CONTINUATION, PROMPT, open_editor, unquoted
from dspark.cli.chat.interrupts import Interrupts
from dspark.cli.chat.reply_view import ReplyView
from dspark.cli.chat.saved_chats import Message, chat_names, chat_path, load_chat, save_chat
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Disconnected

COMMAND = re.compile(r"(/[a-z?]+|/$)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
LEAVE = ("/bye", "/exit", "/quit")
RECALLED_MESSAGES = 4
HELP = '''\
/think [on|off]     let the model reason before it answers
/system [TEXT|off]  show, set or remove the system prompt
/clear              start again, with the same system prompt
/save [NAME]        save the conversation, under a name or as a .json file
/load [NAME]        go on with a saved conversation, or list them
/stats              show the last reply's speed, and how full the context is
/help               show this
/bye                leave, as Ctrl-D does

Enter sends. Alt-Enter adds a line, as does Enter between """ and """.
Ctrl-C stops a reply. Up and Ctrl-R recall earlier input, and Tab completes.
A line that starts with a space is no command, and stays out of the history.'''


class Repl:
    def __init__(self, conversation: Conversation, context: int) -> None:
        self.conversation = conversation
        self.context = context
        self.file: Path | None = None
        """Where this conversation was last saved or loaded."""
        self.commands: dict[str, Callable[[str], None]] = {
            "/think": self._think,
            "/system": self._system,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/stats": self._stats,
            "/help": self._help,
        }
        self.interrupts = Interrupts()
        self.editor = open_editor(self.interrupts, [*self.commands, LEAVE[0]])

    def run(self) -> None:
        REPORTER.note(f"Chatting with {self.conversation.model}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                text = self.editor.read()
                if text.rstrip().lower() in LEAVE:
                    return
                if text.strip():
                    self._handle(text)
                    REPORTER.note("")
            except EOFError:
                return
            except KeyboardInterrupt:
                REPORTER.aside("Ctrl-D or /bye leaves.")

    def _handle(self, text: str) -> None:
        try:
            if command := COMMAND.fullmatch(text):
                self._obey(command[1].lower(), (command[2] or "").strip())
            elif (question := unquoted(text)).strip():
                with self.interrupts.allowed():
                    self.conversation.say(question)
        except KeyboardInterrupt:
            REPORTER.aside("[stopped]")
        except Disconnected:
            self._rescue()
            raise
        except DsparkError as error:
            REPORTER.note(f"{error}")
        except OSError as error:
            if not error.filename:
                raise
            REPORTER.note(f"{error.filename}: {error.strerror}.\nCheck the path and its permissions.")

    def _obey(self, name: str, argument: str) -> None:
        if argument and name in ("/clear", "/stats", *LEAVE):
            raise DsparkError(f"{name} takes nothing after it.", "To send this as a message, start with a space.")
        if action := self.commands.get("/help" if name in ("/", "/?") else name):
            action(argument)
            return
        close = difflib.get_close_matches(name, [*self.commands, *LEAVE], n=1, cutoff=0.7)
        raise DsparkError(
            f"{name} is not a command.",
            f"Did you mean {close[0]}?"
            if close
            else "/help lists them. To send this as a message, start with a space.",
        )

    def _rescue(self) -> None:
        """The chat is about to end against the user's will."""
        if self.conversation.turns:
            name = time.strftime("recovered-%Y%m%d-%H%M%S")
            try:
                save_chat(chat_path(name), self.conversation.snapshot())
                REPORTER.note(f"The conversation is saved. To go on with it: /load {name}")
            except DsparkError as error:
                REPORTER.note(f"The conversation could not be saved. {error.cause}")

    def _think(self, argument: str) -> None:
        choice = {"": not self.conversation.think, "on": True, "off": False}.get(argument.lower())
        if choice is None:
            raise DsparkError(f"/think takes on or off, not '{argument}'.", "Send your message on a line of its own.")
        self.conversation.think = choice
        REPORTER.note(f"Thinking is {'on' if choice else 'off'}.")
        if choice and "think" not in self.conversation.server.client.call("/props").get("chat_template", ""):
            REPORTER.note("This model's chat template knows no thinking, so its replies will not change.")

    def _system(self, argument: str) -> None:
        if not argument:
            REPORTER.note(self.conversation.system or "There is no system prompt. Set one with /system TEXT.")
            return
        self.conversation.system = None if argument.lower() == "off" else unquoted(argument)
        REPORTER.note(f"The system prompt is {'set' if self.conversation.system else 'removed'}.")

    def _clear(self, argument: str) -> None:
        self.conversation.clear()
        self.file = None
        REPORTER.note("The conversation is cleared.")

    def _save(self, argument: str) -> None:
        path = _named(argument) if argument else self.file
        if not path:
            raise DsparkError("This conversation has no name yet.", "Give one: /save NAME")
        if path.exists():
            try:
                load_chat(path)
            except DsparkError as error:
                raise DsparkError(f"{path} exists, and is not a chat to replace.", "Choose another name.") from error
            if path != self.file and not self.editor.confirm(f"Replace the saved chat {printable(path.stem)}?"):
                REPORTER.note("Nothing was saved.")
                return
        save_chat(path, self.conversation.snapshot())
        self.file = path
        REPORTER.note(f"Saved {len(self.conversation.turns)} messages to {path}")

    def _load(self, argument: str) -> None:
        if not argument:
            REPORTER.note("\n".join(chat_names()) or "There are no saved chats. Save this one with /save NAME.")
            return
        chat = load_chat(path := _named(argument))
        self.conversation.restore(chat)
        self.file = path
        for turn in chat.turns[-RECALLED_MESSAGES:]:
            _recall(turn)
        earlier_model = f", written with {chat.model}" if chat.model not in ("", self.conversation.model) else ""
        REPORTER.note(f"Loaded {len(chat.turns)} messages{earlier_model}. Thinking is {'on' if chat.think else 'off'}.")

    def _stats(self, argument: str) -> None:
        conversation, last = self.conversation, self.conversation.summary
        unseen = f", of which the first {conversation.forgotten} no longer fit" if conversation.forgotten else ""
        rows = {"Model": conversation.model, "Messages": f"{len(conversation.turns)}{unseen}"}
        rows["Context"] = f"{self.context} tokens"
        if last:
            rows["Context"] = f"{last.prompt_tokens + last.tokens} of {self.context} tokens"
            rows["Prompt"] = f"{last.prompt_tokens} tokens, {last.cached_tokens} reused, {last.prompt_seconds:.2f} s"
            rows["Reply"] = speed(last)
            if last.drafted:
                rows["Draft"] = acceptance(last)
        REPORTER.note("\n".join(f"{name:<10}{value}" for name, value in rows.items()))

    def _help(self, argument: str) -> None:
        REPORTER.note(HELP)


def _named(argument: str) -> Path:
    """Terminals put quotes around a file that is dropped on them."""
    is_quoted = len(argument) > 2 and argument[0] == argument[-1] and argument[0] in "'\""
    if not argument.isprintable():
        raise DsparkError("A name cannot hold a line break or a control character.", "Choose another name.")
    try:
        return chat_path(argument[1:-1] if is_quoted else argument)
    except RuntimeError as error:
        raise DsparkError(f"{argument} starts with an unknown home folder.", "Write the path in full.") from error


def _recall(turn: Message) -> None:
    if turn["role"] == "user":
        REPORTER.note(PROMPT + turn["content"].replace("\n", f"\n{CONTINUATION}"))
        return
    with closing(ReplyView()) as view:
        view.write(turn["content"])
    REPORTER.note("")
