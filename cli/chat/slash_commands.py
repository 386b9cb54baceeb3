"""What each slash command does."""

import os
import shlex
from contextlib import closing
from dataclasses import replace

from dspark.cli.chat.attaching import read_attachments
from dspark.cli.chat.attachments import join_message, split_message
from dspark.cli.chat.autosave import AUTOMATIC_NAME, Autosave
from dspark.cli.chat.chat_options import SETTABLE, preset_values
from dspark.cli.chat.conversation import Conversation, Dropped, Message
from dspark.cli.chat.editor import CONTINUATION, PROMPT, PlainEditor, unquoted
from dspark.cli.chat.interrupts import Interrupts
from dspark.cli.chat.reply_notes import acceptance, speed
from dspark.cli.chat.reply_view import ReplyView
from dspark.cli.chat.saved_chats import chat_names, chat_path, find_chat, load_chat, save_chat
from dspark.cli.chat.session import Session
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.settings.table import flag_name

COMMANDS = {
    "/file": ("[PATH...|off]", "add files or folders to your next message"),
    "/retry": ("", "get another reply to your last message"),
    "/edit": ("[TEXT]", "change your last message, and send it again"),
    "/undo": ("", "remove your last message and its reply"),
    "/clear": ("", "start again, with the same system prompt"),
    "/think": ("[on|off]", "let the model reason before it answers"),
    "/system": ("[TEXT|off]", "show, set or remove the system prompt"),
    "/model": ("[MODEL]", "show the model, or go on with another"),
    "/set": ("[NAME VALUE]", "show or change the temperature and other options"),
    "/tools": ("", "list the tools that the model may call"),
    "/save": ("[NAME]", "save the conversation, under a name or as a .json file"),
    "/load": ("[NAME]", "go on with a saved conversation, or list them"),
    "/stats": ("", "show the last reply's speed, and how full the context is"),
    "/help": ("", "show this"),
}
"""Each command's arguments and help. `SlashCommands` has a method of the same name."""
LEAVE = ("/bye", "/exit", "/quit")
KEYS_HELP = '''\
Enter sends. Alt-Enter adds a line, as does Enter between """ and """.
Ctrl-C stops a reply. Up and Ctrl-R recall earlier input, and Tab completes.
A line that starts with a space is no command, and stays out of the history.'''
OLLAMA_OPTIONS = {"num_ctx": "ctx", "num_predict": "max_tokens"}
RECALLED_MESSAGES = 4
LISTED_AUTOMATIC_CHATS = 10


class SlashCommands:
    def __init__(
        self, session: Session, autosave: Autosave, editor: PlainEditor, interrupts: Interrupts, chat_name: str | None
    ) -> None:
        self.session = session
        self.autosave = autosave
        self.editor = editor
        self.interrupts = interrupts
        self.chat_name = chat_name
        """The name under which this conversation was last saved or loaded."""
        self.unanswered: str | None = None
        """The last message, if it failed or was stopped before its reply began, and so is not in the conversation."""
        self.retries = 0

    def run(self, name: str, argument: str) -> None:
        name = "/help" if name in ("/", "/?") else name
        if argument and name in ("/retry", "/undo", "/clear", "/stats", "/tools", *LEAVE):
            raise DsparkError(f"{name} takes nothing after it.", "To send this as a message, start with a space.")
        if name not in COMMANDS:
            remedy = "/help lists them. To send this as a message, start with a space."
            raise DsparkError(f"{name} is not a command.", did_you_mean(name, [*COMMANDS, *LEAVE], 0.7) + remedy)
        getattr(self, f"_{name[1:]}")(argument)

    def send(self, question: str) -> None:
        before, self.retries = self.session.conversation, 0
        try:
            with self.interrupts.allowed():
                self.session.ask(question)
        finally:
            self.unanswered = question if self.session.conversation is before else None

    def show_loaded(self) -> None:
        chat = self.session.conversation
        for turn in chat.turns[-RECALLED_MESSAGES:]:
            _show_message(turn)
        other_model = f", written with {chat.model}" if chat.model not in ("", self.session.connect()[0].name) else ""
        REPORTER.note(f"Loaded {len(chat.turns)} messages{other_model}. Thinking is {'on' if chat.think else 'off'}.")

    def _last_exchange(self) -> tuple[Conversation, str]:
        """The conversation before the user's last message, and that message."""
        conversation = self.session.conversation
        if self.unanswered:
            return conversation, self.unanswered
        if conversation.last_question is None:
            raise DsparkError("There is no message yet.", "Type one, and press Enter.")
        return conversation.without_last_exchange(), conversation.last_question

    def _resend(self, earlier: Conversation, content: str) -> None:
        before = self.session.conversation
        try:
            with self.interrupts.allowed():
                self.session.ask(content, earlier, self.retries)
        finally:
            if self.unanswered:
                self.unanswered = content if self.session.conversation is before else None

    def _begin(self, conversation: Conversation, name: str | None = None) -> None:
        self.session.conversation, self.session.summary = conversation, None
        self.chat_name, self.unanswered = name, None
        self.autosave.begin(conversation, name)

    def _file(self, argument: str) -> None:
        session = self.session
        if argument.lower() == "off":
            session.attachments = []
        elif argument:
            with self.interrupts.allowed():
                files = read_attachments(_file_names(argument), session.connect()[0].context)
                for file, size in zip(files, session.attach(files), strict=True):
                    REPORTER.note(f"Added {file.name} ({size} tokens) to your next message.")
            return
        names = ", ".join(file.name for file in session.attachments)
        REPORTER.note(f"Your next message includes {names or 'no files. Add one with /file PATH'}.")

    def _retry(self, argument: str) -> None:
        earlier, content = self._last_exchange()
        if not self.unanswered:
            self.retries += 1
            if self.session.options.request_fields().get("temperature") == 0:
                REPORTER.note("At temperature 0 the model always gives the same reply. Try /set temperature 0.7")
        self._resend(earlier, content)

    def _edit(self, argument: str) -> None:
        earlier, content = self._last_exchange()
        files, question = split_message(content)
        if (edited := unquoted(argument or self.editor.revise(question))).strip():
            self._resend(earlier, join_message(files, edited))
        else:
            REPORTER.note("The message stays as it was.")

    def _undo(self, argument: str) -> None:
        self.session.conversation, content = self._last_exchange()
        self.session.summary = None
        REPORTER.note(f"Removed your last message{'' if self.unanswered else ' and its reply'}: {_preview(content)}")
        self.unanswered = None

    def _clear(self, argument: str) -> None:
        self._begin(replace(self.session.conversation, turns=(), dropped=Dropped()))
        self.session.attachments = []
        REPORTER.note("The conversation is cleared.")

    def _think(self, argument: str) -> None:
        choice = {"": not self.session.conversation.think, "on": True, "off": False}.get(argument.lower())
        if choice is None:
            raise DsparkError(f"/think takes on or off, not '{argument}'.", "Send your message on a line of its own.")
        self.session.conversation = replace(self.session.conversation, think=choice)
        REPORTER.note(f"Thinking is {'on' if choice else 'off'}.")
        if choice and "think" not in self.session.properties().get("chat_template", ""):
            REPORTER.note("This model's chat template does not support thinking, so its replies will not change.")

    def _system(self, argument: str) -> None:
        if not argument:
            REPORTER.note(self.session.conversation.system or "There is no system prompt. Set one with /system TEXT.")
            return
        system = None if argument.lower() == "off" else unquoted(argument)
        self.session.conversation = replace(self.session.conversation, system=system)
        REPORTER.note(f"The system prompt is {'set' if system else 'removed'}.")

    def _model(self, argument: str) -> None:
        with self.interrupts.allowed():
            if argument:
                self.session.set_options(self.session.options.with_model(_without_quotes(argument)))
                self.session.conversation = replace(
                    self.session.conversation, **preset_values(self.session.options.model)
                )
            name = self.session.connect()[0].name
        REPORTER.note(f"Chatting with {name}." + " To go on with another: /model MODEL" * (not argument))

    def _set(self, argument: str) -> None:
        name, _, value = argument.removeprefix("parameter ").strip().partition(" ")  # Ollama's form works too
        if name in ("system", "think", "nothink"):
            self.run(f"/{name.removeprefix('no')}", value.strip() or {"think": "on", "nothink": "off"}.get(name, ""))
            return
        name, _, value = f"{name} {value}".replace("=", " ").strip().partition(" ")
        name = name.lower().lstrip("-").replace("-", "_")
        name = OLLAMA_OPTIONS.get(name, name)
        if name and name not in SETTABLE:
            remedy = f"{did_you_mean(name, map(flag_name, SETTABLE), 0.5)}/set alone lists the options."
            raise DsparkError(f"{name} is not an option that /set can change.", remedy)
        with self.interrupts.allowed():
            if value := value.strip():
                self.session.set_options(self.session.options.with_value(name, None if value == "default" else value))
            REPORTER.note(table([self._option_row(each) for each in ([name] if name else SETTABLE)]))

    def _option_row(self, name: str) -> tuple[str, str]:
        values = self.session.options.request_fields() | {"ctx": self.session.connect()[0].context}
        if name in values:
            return flag_name(name), f"{values[name]}"
        if name in ("seed", "max_tokens"):
            return flag_name(name), "random (default)" if name == "seed" else "no limit (default)"
        defaults = self.session.properties()["default_generation_settings"]["params"]
        return flag_name(name), f"{defaults[name]:g} (default)"

    def _tools(self, argument: str) -> None:
        with self.interrupts.allowed():
            if not self.session.can_use_tools():
                raise DsparkError("This model cannot use tools.", "Go on with another: /model MODEL")
            tools = self.session.toolbox.tools.values() if self.session.toolbox else ()
        rows = [
            (tool.full_name, "allowed" if tool.is_allowed else "asks", _preview(tool.description)) for tool in tools
        ]
        REPORTER.note(table(rows) if rows else "There are no tools. Name MCP servers in the settings, or with --mcp.")

    def _save(self, argument: str) -> None:
        if not (name := _without_quotes(argument) or self.chat_name):
            raise DsparkError("This conversation has no name yet.", "Give one: /save NAME")
        if (existing := find_chat(name)).exists():
            try:
                load_chat(existing)
            except DsparkError as error:
                cause = f"{existing} exists, and is not a chat to replace."
                raise DsparkError(cause, "Choose another name.") from error
            is_this_chat = self.chat_name and existing == find_chat(self.chat_name)
            if not is_this_chat and not self.editor.confirm(f"Replace the saved chat {printable(existing.stem)}?"):
                REPORTER.note("Nothing was saved.")
                return
        save_chat(chat_path(name), self.session.conversation)
        self.chat_name = name
        REPORTER.note(f"Saved {len(self.session.conversation.turns)} messages to {chat_path(name)}")

    def _load(self, argument: str) -> None:
        if name := _without_quotes(argument):
            self._begin(load_chat(find_chat(name)), name)
            self.show_loaded()
            return
        names = chat_names()
        older = [name for name in names if AUTOMATIC_NAME.fullmatch(name)][LISTED_AUTOMATIC_CHATS:]
        rows = [(name, _first_question(name)) for name in reversed(names) if name not in older]
        if older:
            REPORTER.note(f"Older chats are left out ({len(older)}). Tab after /load completes their names.")
        REPORTER.note(table(rows) if rows else "There are no saved chats. Save this one with /save NAME.")

    def _stats(self, argument: str) -> None:
        conversation, last, (launch, _) = self.session.conversation, self.session.summary, self.session.connect()
        dropped = conversation.for_context(launch.context).dropped.messages
        unseen = f", of which the first {dropped} no longer fit" if dropped else ""
        rows = {"Model": launch.name, "Messages": f"{len(conversation.turns)}{unseen}"}
        rows["Context"] = f"{launch.context} tokens"
        if last:
            rows["Context"] = f"{last.prompt_tokens + last.tokens} of {launch.context} tokens"
            rows["Prompt"] = f"{last.prompt_tokens} tokens, {last.cached_tokens} reused, {last.prompt_seconds:.2f} s"
            rows["Reply"] = speed(last)
            if last.drafted:
                rows["Draft"] = acceptance(last)
        REPORTER.note("\n".join(f"{name:<10}{value}" for name, value in rows.items()))

    def _help(self, argument: str) -> None:
        rows = [(f"{name} {arguments}", text) for name, (arguments, text) in COMMANDS.items()]
        REPORTER.note(f"{table([*rows, (LEAVE[0], 'leave, as Ctrl-D does')])}\n\n{KEYS_HELP}")


def _without_quotes(argument: str) -> str:
    """Terminals put quotes around a file that is dropped on them."""
    is_quoted = len(argument) > 2 and argument[0] == argument[-1] and argument[0] in "'\""
    return argument[1:-1] if is_quoted else argument


def _file_names(argument: str) -> list[str]:
    """One path, which may have spaces, or else several paths and wildcards as a shell would read them."""
    if os.path.exists(os.path.expanduser(argument)):
        return [argument]
    try:
        return shlex.split(argument.replace("\\", "/") if os.name == "nt" else argument)
    except ValueError:  # an unclosed quote
        return [argument]


def _as_typed(content: str) -> str:
    files, question = split_message(content)
    return "".join(f"[{file.name}] " for file in files) + question


def _preview(content: str) -> str:
    line = " ".join(_as_typed(content).split())
    return line if len(line) <= 50 else f"{line[:47]}..."


def _first_question(name: str) -> str:
    try:
        return next((_preview(turn["content"]) for turn in load_chat(find_chat(name)).turns), "")
    except (DsparkError, OSError):
        return "(cannot be read)"


def _show_message(turn: Message) -> None:
    if turn["role"] == "user":
        REPORTER.note(PROMPT + _as_typed(turn["content"]).replace("\n", f"\n{CONTINUATION}"))
        return
    if turn["role"] == "tool":
        REPORTER.aside(f"  {_preview(turn['content'])}")
        return
    with closing(ReplyView()) as view:
        view.write(turn["content"])
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    REPORTER.note("\n".join(f"Tool call: {call['name']} {call['arguments']}" for call in calls))
