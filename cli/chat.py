"""chat."""

import math
import re
import secrets
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from dspark.cli import options
from dspark.cli.console import REPORTER
from dspark.cli.options import Backend, RunOptions
from dspark.cli.sources import DEFAULT_MODEL
from dspark.runtime.build import build
from dspark.runtime.client import Client, Disconnected, Summary
from dspark.runtime.command import DEFAULT_CONTEXT, server_command
from dspark.runtime.engine import LOOPBACK, Engine, claim_port, running
from dspark.runtime.errors import DsparkError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
DRAFT_WARNING = re.compile(r"(the draft '.*|failed to .*without the draft|the draft failed.*)")


def chat(
    model: options.ModelArgument = DEFAULT_MODEL,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this one message, then exit.")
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
    """Chat in the terminal. Ctrl-C stops a reply, and Ctrl-D leaves."""
    run = RunOptions(model, draft, no_draft, draft_length, ctx, threads, backend)
    if not math.isfinite(temperature):
        raise DsparkError(f"--temperature {temperature} is not a temperature.", "Use a number such as 0.7.")
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
    if prompt is not None and not prompt.strip():
        raise DsparkError("The message is empty.", 'Give one with -p "TEXT", or run dspark chat in a terminal.')

    launch = run.prepare()
    engine_folder = build(reporter=REPORTER)
    settings = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    request: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
    request["chat_template_kwargs"] = {"enable_thinking": think}

    # The key keeps other users of this computer off the port.
    client = Client(LOOPBACK, claim_port(LOOPBACK, 0), secrets.token_hex())
    command = server_command(engine_folder, launch, client.host, client.port)
    with tempfile.TemporaryDirectory() as scratch, running(command, client, Path(scratch, "engine.log")) as engine:
        conversation = Conversation(engine, request, system)
        if prompt is None:
            REPORTER.note(f"Chatting with {launch.name}. Ctrl-C stops a reply, and Ctrl-D leaves.")
            _converse(conversation)
        else:
            conversation.say(prompt)


class Conversation:
    def __init__(self, engine: Engine, request: dict[str, Any], system: str | None) -> None:
        self.engine = engine
        self.request = request
        self.messages = [_message("system", system)] if system else []
        self.warnings: set[str] = set()

    def say(self, text: str) -> None:
        """Prints the reply. The turn joins the history once the reply has begun, even if it is then stopped."""
        asked = [*self.messages, _message("user", text)]
        answer, thoughts, summary = "", "", None
        try:
            with closing(self.engine.client.chat(self.request | {"messages": asked})) as events:
                for event in events:
                    if isinstance(event, Summary):
                        summary = event
                    elif event.is_thinking:
                        thoughts += event.text
                        print(CONTROL_CHARACTERS.sub("", event.text), end="", file=sys.stderr, flush=True)
                    else:
                        answer += event.text
                        print(CONTROL_CHARACTERS.sub("", event.text), end="", flush=True)
        except Disconnected as error:
            raise Disconnected(*_reason(self.engine, error)) from error
        finally:
            if answer or thoughts:
                self.messages = [*asked, _message("assistant", answer)]
                print(file=sys.stdout if answer else sys.stderr, flush=True)
        self._warn_of_draft()
        if summary:
            self._summarize(summary, only_thought=bool(thoughts) and not answer)

    def _warn_of_draft(self) -> None:
        for line in self.engine.log_lines():
            if (found := DRAFT_WARNING.search(line)) and found[1] not in self.warnings:
                self.warnings.add(found[1])
                REPORTER.note(f"Warning: {found[1]}")

    def _summarize(self, summary: Summary, only_thought: bool) -> None:
        if summary.finish_reason == "length":
            limit = (
                "--max-tokens" if summary.tokens == self.request.get("max_tokens") else "the end of the context (--ctx)"
            )
            REPORTER.note(f"The reply stopped at {limit}{', before its thinking was done' * only_thought}.")
        elif only_thought:
            REPORTER.note("The model ended its reply after thinking, without an answer.")

        figures = [f"{summary.tokens} tokens", f"{summary.tokens_per_second:.1f} tokens/s"]
        if summary.drafted:
            figures.append(f"{summary.tokens_per_round:.2f} tokens per round")
            figures.append(f"{summary.accepted} of {summary.drafted} draft tokens accepted")
        REPORTER.note(f"[{', '.join(figures)}]")


def _reason(engine: Engine, error: DsparkError) -> tuple[str, str]:
    if engine.has_ended():
        error = engine.failure()
    return error.cause, error.remedy


def _message(role: str, text: str) -> dict[str, str]:
    # Bytes that are not UTF-8 reach Python as lone surrogates, which JSON parsers refuse.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _converse(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and recall)

    while True:
        try:
            text = input("> ")
            if text.strip():
                conversation.say(text)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            REPORTER.note("")
        except Disconnected:
            raise
        except DsparkError as error:
            REPORTER.note(f"{error}")
