"""chat."""

import importlib
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.chat.conversation import Conversation
from dspark.cli.chat.piped import piped_text
from dspark.cli.chat.reply_view import keys_held_back
from dspark.runtime.console import REPORTER, is_screen
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.start import reuse_or_start
from dspark.runtime.models.resolve import DEFAULT_MODEL


@options.with_run_options
def chat(
    settings_for: options.SettingsFor,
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
) -> None:
    """Chat in the terminal. Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves."""
    run = settings_for(model)
    if not math.isfinite(temperature):
        raise DsparkError(f"--temperature {temperature} is not a temperature.", "Use a number such as 0.7.")
    given = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    settings = {key: value for key, value in given.items() if value is not None}
    question = _only_question(prompt, run.ctx)

    with ExitStack() as stack:
        stack.enter_context(keys_held_back())
        with _importing(["painter"] * is_screen(sys.stdout) + ["repl"] * (question is None)):
            launch, server = stack.enter_context(reuse_or_start(run, REPORTER))
        conversation = Conversation(server, launch.name, settings, system, think)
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
