"""The chat command: its flags, and the choice between one question and a chat in the terminal."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.chat.attachments import join_message, read_attachment
from dspark.cli.chat.autosave import Autosave
from dspark.cli.chat.chat_options import ChatOptions
from dspark.cli.chat.conversation import Conversation
from dspark.cli.chat.piped import piped_text
from dspark.cli.chat.reply_view import echo_off
from dspark.cli.chat.saved_chats import chat_names, find_chat, load_chat
from dspark.cli.chat.session import Session
from dspark.runtime.console import is_screen
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.config import load_settings
from dspark.runtime.models.resolve import DEFAULT_MODEL


@options.with_run_options
def chat(
    context: typer.Context,
    settings_for: options.SettingsFor,
    model: options.ModelArgument = DEFAULT_MODEL,
    words: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The same as -p TEXT.")] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--prompt", "-p", metavar="TEXT", help="Answer this one message, with any piped input, then exit."
        ),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", "-f", metavar="PATH", help="Add a text file to the first message. Repeatable."),
    ] = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Go on with the last chat.")] = False,
    load: Annotated[str | None, typer.Option(metavar="NAME", help="Go on with a saved chat.")] = None,
    save: Annotated[str | None, typer.Option(metavar="NAME", help="Save the chat under this name as it goes.")] = None,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="Write nothing of this chat to disk, except what you save by name.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    think: Annotated[bool, typer.Option(help="Let the model reason first, on standard error.")] = False,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, max=2**30, help="The limit per reply.")] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="0 always takes the likeliest token.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", min=0, max=1, help="Keep the likeliest tokens that add up to P.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", min=0, max=2**30, help="Keep the K likeliest tokens; 0 keeps all.")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(metavar="P", min=0, max=1, help="Keep tokens at least P times as likely as the best."),
    ] = None,
    repeat_penalty: Annotated[
        float | None, typer.Option(metavar="R", min=0.01, help="Above 1, makes recent tokens less likely.")
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Subtracted from the logit of each recent token.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="The same, once for each time that it occurred.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**32 - 2, help="Makes replies repeat.")] = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves.

    \b
      dspark chat demo
      dspark chat --continue
      dspark chat --file notes.md -p "Summarize this."
    """
    if words and prompt is not None:
        raise DsparkError(
            f"There are two messages: one after -p, and '{' '.join(words)}'.", "Put the whole message in quotes."
        )
    prompt = " ".join(words) if words else prompt
    loaded_name = _chat_to_load(resume, load)
    conversation = load_chat(find_chat(loaded_name)) if loaded_name is not None else Conversation()
    typed = {name: value for name, value in context.params.items() if options.is_typed(context, name)}
    chat_options = ChatOptions.from_flags(settings_for, model, typed, conversation)
    # A resumed chat may have another model than the default, and so other settings.
    names = ("system", "think", "no_history")
    settings = load_settings(chat_options.model, names) | {name: typed[name] for name in names if name in typed}
    no_history = settings.pop("no_history", False)
    conversation = replace(conversation, **{key: settings[key] for key in settings if key in typed or not loaded_name})

    context_size = chat_options.run_settings().ctx_bound
    attachments = [read_attachment(name, context_size) for name in files or ()]
    question = _only_question(prompt, context_size)
    autosave = Autosave(keeps_history=not no_history and (question is None or resume))
    autosave.begin(conversation, loaded_name)
    if save is not None:
        autosave.also_save_as(save)

    with echo_off(), closing(Session(chat_options, conversation, no_history, question is not None)) as session:
        session.opening = "".join(file.fenced() for file in conversation.files) + join_message(
            attachments, question or ""
        )
        with _importing(["painter"] * is_screen(sys.stdout) + ["repl"] * (question is None)):
            session.connect()
        session.attach(attachments)
        if question is None:
            from dspark.cli.chat.repl import Repl

            Repl(session, autosave, save or loaded_name).run()
        else:
            try:
                session.ask(question)
            finally:
                autosave.update(session.conversation)


def _chat_to_load(resume: bool, load: str | None) -> str | None:
    if not resume:
        return load
    if load is not None:
        raise DsparkError("--continue and --load each name a chat.", "Give one of them.")
    if not (names := chat_names()):
        raise DsparkError(
            "There is no chat to continue.", "Start one with dspark chat, or save one with -p and --save."
        )
    return names[0]


def _only_question(prompt: str | None, context: int) -> str | None:
    """The message from -p and from piped input, or None for a chat in the terminal.

    Piped text comes first, so that different questions about it start with the same tokens, which are cached.
    """
    if prompt is None and sys.stdin and sys.stdin.isatty():
        return None
    parts = [piped_text(context, is_optional=bool(prompt)), prompt or ""]
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise DsparkError("The message is empty.", 'Give one with -p "TEXT", or run dspark chat in a terminal.')
    return question


@contextmanager
def _importing(modules: list[str]) -> Iterator[None]:
    """Imports the terminal's libraries, which takes tenths of a second, while the block waits for the server."""

    def import_all() -> None:
        for module in modules:
            importlib.import_module(f"dspark.cli.chat.{module}")

    thread = threading.Thread(target=import_all)
    thread.start()
    yield
    thread.join()
