"""The chat command: its flags, and the choice between one question and a chat in the terminal."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dspark.cli import options
from dspark.cli.chat.attachments import join_message
from dspark.cli.chat.chat_options import ChatOptions, preset_values
from dspark.cli.chat.conversation import Conversation
from dspark.cli.chat.piped import piped_text
from dspark.cli.chat.reply_view import echo_off
from dspark.cli.chat.session import Session
from dspark.runtime.console import is_screen
from dspark.runtime.errors import DsparkError
from dspark.runtime.models.local import refuse_question
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.settings.file import mcp_server_tables
from dspark.runtime.settings.layers import default_model, load_settings
from dspark.runtime.settings.table import CHAT_SETTINGS, REPLY_SETTINGS, SAMPLING

if TYPE_CHECKING:
    from dspark.cli.mcp_tools.toolbox import Toolbox


@options.with_settings(
    *CHAT_SETTINGS, *REPLY_SETTINGS, *SAMPLING, think="Let the model reason first, on standard error."
)
def chat(
    context: typer.Context,
    settings_for: options.SettingsFor,
    given: dict[str, Any],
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
        typer.Option(
            "--file", "-f", metavar="PATH", help="Add a document, a folder or a wildcard's files. Repeatable."
        ),
    ] = None,
    json: Annotated[bool, typer.Option(help="Answer with a JSON object.")] = False,
    mcp: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Use the MCP servers of this JSON file too. Repeatable.")
    ] = None,
    allow_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run this tool without asking. Repeatable.")
    ] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Start no MCP server.")] = False,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Go on with the last chat.")] = False,
    load: Annotated[str | None, typer.Option(metavar="NAME", help="Go on with a saved chat.")] = None,
    save: Annotated[str | None, typer.Option(metavar="NAME", help="Save the chat under this name as it goes.")] = None,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves.

    \b
      dspark chat demo
      dspark chat --continue
      dspark chat --file report.pdf -p "Summarize this."
      dspark chat --file letter.docx --schema sender.json -p "Who wrote this?"
    """
    typed = {name: value for name, value in context.params.items() if options.is_typed(context, name)}
    matches: list[str] = []
    if files:
        from dspark.cli.chat.attaching import read_attachments, split_words

        positional = [model, *(words or ())] if typed.pop("model", None) is not None else []
        others, matches = split_words(positional, files, has_prompt=prompt is not None)
        model, *words = others or [default_model()]
        typed |= {"model": model} if others else {}
    prompt = _one_prompt(prompt, words or [])
    loaded_name, conversation = _load(resume, load) if resume or load is not None else (None, Conversation())
    chat_options = ChatOptions.from_flags(settings_for, model, typed, conversation)
    # A resumed chat may have another model than the default, and so other settings.
    settings = load_settings(chat_options.model, CHAT_SETTINGS | REPLY_SETTINGS | SAMPLING, **given)
    no_history = settings.get("no_history", False)
    settings = {name: settings[name] for name in ("system", "think") if name in settings}
    if loaded_name:
        chosen = typed.keys() | (preset_values(model) if "model" in typed else {})
        settings = {name: value for name, value in settings.items() if name in chosen}
    conversation = replace(conversation, **settings)

    run = chat_options.run_settings()
    refuse_question(run.model)
    context_size = run.ctx_bound
    attachments = read_attachments([*files, *matches], context_size, are_matches=bool(matches)) if files else []
    question = _only_question(prompt, context_size)
    is_saved = question is None or resume or save is not None
    session = Session(chat_options, conversation, no_history or not is_saved, is_one_shot=question is not None)
    session.uses_stored_prompts |= bool(loaded_name) and not no_history
    session.opening = join_message([*conversation.files, *attachments], question or "")
    session.toolbox = _toolbox(mcp or [], allow_tool or [], no_tools, session.is_one_shot)
    if is_saved:
        from dspark.cli.chat.autosave import Autosave

        autosave = Autosave(keeps_history=not no_history and (question is None or resume))
        autosave.begin(conversation, loaded_name)
        if save is not None:
            autosave.also_save_as(save)

    with echo_off(), closing(session), ExitStack() as scope:
        if session.toolbox:
            scope.callback(session.toolbox.close)
        with _importing(["drawing.painter"] * is_screen(sys.stdout) + ["repl"] * (question is None)):
            launch, _ = session.connect()
        if (mcp or allow_tool) and not session.can_use_tools():
            raise DsparkError(f"{launch.name} cannot use tools: its chat template has none.", "Name another model.")
        if allow_tool and session.toolbox:
            session.toolbox.definitions()  # a wrong name would otherwise fail every message
        if attachments:
            session.attach(attachments)
        if question is None:
            from dspark.cli.chat.repl import Repl

            Repl(session, autosave, save or loaded_name).run()
        else:
            if is_saved:
                scope.callback(lambda: autosave.update(session.conversation))
            session.ask(question)


def _one_prompt(prompt: str | None, words: list[str]) -> str | None:
    if words and prompt is not None:
        raise DsparkError(
            f"There are two messages: one after -p, and '{' '.join(words)}'.",
            "Put the whole message in quotes. To add files, put -f before their names.",
        )
    return " ".join(words) if words else prompt


def _load(resume: bool, name: str | None) -> tuple[str, Conversation]:
    """The chat of this name, or else the last one."""
    from dspark.cli.chat.saved_chats import chat_names, find_chat, load_chat

    if resume and name is not None:
        raise DsparkError("--continue and --load each name a chat.", "Give one of them.")
    if name is None and not (name := next(iter(chat_names()), None)):
        raise DsparkError(
            "There is no chat to continue.", "Start one with dspark chat, or save one with -p and --save."
        )
    return name, load_chat(find_chat(name))


def _toolbox(files: list[str], allowed: list[str], no_tools: bool, is_one_shot: bool) -> "Toolbox | None":
    if no_tools and (files or allowed):
        raise DsparkError(f"--no-tools and {'--mcp' if files else '--allow-tool'} contradict each other.", "Give one.")
    if no_tools or not (files or allowed or mcp_server_tables()):
        return None
    from dspark.cli.mcp_tools.config import load_servers
    from dspark.cli.mcp_tools.toolbox import Toolbox

    if not (servers := load_servers(files)) and allowed:
        raise DsparkError("--allow-tool needs an MCP server.", "Name one in the settings file, or with --mcp FILE.")
    return Toolbox(servers, allowed, needs_all=is_one_shot) if servers else None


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
