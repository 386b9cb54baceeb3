"""chat."""

import importlib
import math
import secrets
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.chat.conversation import Conversation
from dspark.cli.chat.piped import piped_text
from dspark.cli.chat.reply_view import keys_held_back
from dspark.cli.options import RunOptions
from dspark.runtime.console import REPORTER, is_screen, printable
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.start import started
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import DEFAULT_CONTEXT
from dspark.runtime.server.private import our_server
from dspark.runtime.server.process import LOOPBACK, claim_port


def chat(
    model: options.ModelArgument = DEFAULT_MODEL,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--prompt", "-p", metavar="TEXT", help="Answer this one message, with any piped input, then exit."
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    think: Annotated[bool, typer.Option("--think", help="Let the model reason first, on standard error.")] = False,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, max=2**30, help="The limit per reply.")] = None,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 always takes the likeliest token.")] = 1.0,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**32 - 2, help="Makes replies repeat.")] = None,
    draft: options.DraftOption = None,
    no_draft: options.NoDraftOption = False,
    draft_length: options.DraftLengthOption = "auto",
    ctx: options.ContextOption = DEFAULT_CONTEXT,
    threads: options.ThreadsOption = None,
    backend: options.BackendOption = Backend.auto,
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves."""
    run = RunOptions(model, draft, no_draft, draft_length, ctx, threads, backend)
    if not math.isfinite(temperature):
        raise DsparkError(f"--temperature {temperature} is not a temperature.", "Use a number such as 0.7.")
    given = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    settings = {key: value for key, value in given.items() if value is not None}
    question = _only_question(prompt, ctx)

    with _printable_errors(), ExitStack() as stack:
        launch = run.prepare()
        engine_folder = build(reporter=REPORTER)
        # The key keeps other users of this computer off the port.
        client = Client(LOOPBACK, claim_port(LOOPBACK, 0), secrets.token_hex())
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "engine.log")

        stack.enter_context(keys_held_back())
        with _importing(["painter"] * is_screen(sys.stdout) + ["repl"] * (question is None)):
            engine = stack.enter_context(
                started([launch], lambda placed: our_server(engine_folder, *placed)(client, log), REPORTER)
            )
        conversation = Conversation(engine, launch.name, settings, system, think)
        if question is None:
            from dspark.cli.chat.repl import Repl

            Repl(conversation, launch.context).run()
        else:
            conversation.say(question, is_detailed=True)


def _only_question(prompt: str | None, context: int) -> str | None:
    """None for a chat in the terminal. Piped text comes first, so that several questions on it share its prompt state."""
    if prompt is None and sys.stdin and sys.stdin.isatty():
        return None
    parts = [piped_text(context, is_optional=bool(prompt)), prompt or ""]
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise DsparkError("The message is empty.", 'Give one with -p "TEXT", or run dspark chat in a terminal.')
    return question


@contextmanager
def _importing(modules: list[str]) -> Iterator[None]:
    """The terminal's libraries take tenths of a second, which we would spend waiting for the engine anyway."""

    def import_all() -> None:
        for module in modules:
            importlib.import_module(f"dspark.cli.chat.{module}")

    thread = threading.Thread(target=import_all)
    thread.start()
    yield
    thread.join()


@contextmanager
def _printable_errors() -> Iterator[None]:
    """An error may quote the engine's log, and through it a model's metadata."""
    try:
        yield
    except DsparkError as error:
        raise DsparkError(printable(error.cause), printable(error.remedy)) from error
