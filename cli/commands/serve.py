"""serve."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.options import RunOptions
from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.start import started
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server.access import allowed_origins, api_key, require_key_beyond_loopback
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import DEFAULT_CONTEXT, Launch, router_command, server_command
from dspark.runtime.server.memory import count_fitting_together
from dspark.runtime.server.process import LOOPBACK, claim_port, running

OUR_FLAGS = ("--host", "--port", "--api-key", "--api-key-file")


def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help=f"As for chat; the default is {DEFAULT_MODEL}. With several, a request's model field chooses.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(metavar="H", help="Any address but loopback needs an API key.")] = LOOPBACK,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="F", help="Holds the key that clients must send. Or set DSPARK_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="O", help="Let web pages from this origin call the server. Repeatable.")
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Requests at once; more wait.")] = 2,
    idle: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, max=2_000_000, help="Free the memory when unused; 0 is never.")
    ] = 0,
    print_command: Annotated[
        bool, typer.Option("--print-command", help="Print the llama-server command instead of running it.")
    ] = False,
    draft: options.DraftOption = None,
    no_draft: options.NoDraftOption = False,
    draft_length: options.DraftLengthOption = "auto",
    ctx: options.ContextOption = DEFAULT_CONTEXT,
    threads: options.ThreadsOption = None,
    backend: options.BackendOption = Backend.auto,
) -> None:
    """Serve models over the OpenAI and Anthropic APIs. Arguments after -- go to llama-server."""
    extra = context.meta[options.ENGINE_ARGUMENTS]
    runs = [
        RunOptions(model, draft, no_draft, draft_length, ctx, threads, backend, parallel, extra)
        for model in dict.fromkeys(models or [DEFAULT_MODEL])
    ]
    if draft and len(runs) > 1:
        raise DsparkError("--draft belongs to one model, and there are several.", "Serve that model on its own port.")
    if taken := [word for word in extra if word.partition("=")[0].replace("_", "-") in OUR_FLAGS]:
        raise DsparkError(
            f"{taken[0].partition('=')[0]} cannot go to llama-server directly.",
            "Use --host, --port and --api-key-file before --.",
        )
    key = api_key(api_key_file)
    require_key_beyond_loopback(host, key)
    origins = allowed_origins(allow_origin or (), key)
    if not print_command:
        claim_port(host, port)  # before minutes of downloading and compiling

    prompts = paths.stored("prompts")
    prompts.chmod(0o700)
    launches: list[Launch] = []
    for run in runs:
        shared_gpu = next((launch.backend for launch in launches if launch.gpu), None)  # a server has one engine
        launches.append(replace(run.prepare(shared_gpu), prompt_cache=prompts, idle_seconds=idle, origins=origins))
    engine_folder = build(reporter=REPORTER)
    if print_command:
        _print_command(_command(engine_folder, launches, host, port), api_key_file, key)
        return

    port = claim_port(host, port)
    client = Client({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port, key)
    with started(
        launches, lambda placed: running(_command(engine_folder, placed, host, port), client), REPORTER
    ) as engine:
        print(f"Serving {', '.join(launch.alias for launch in launches)} at {client.url}/v1")
        print(_line_to_paste(client, launches[0].alias, api_key_file), flush=True)
        if engine.process.wait():
            raise engine.failure()


def _command(engine: Path, launches: Sequence[Launch], host: str, port: int) -> list[str]:
    if len(launches) == 1:
        return server_command(engine, launches[0], host, port)
    names = [launch.alias for launch in launches]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DsparkError(
            f"Two models are named {repeated[0]}, so requests could not choose.", "Rename one's file or folder."
        )
    return router_command(engine, launches, count_fitting_together(launches), host, port)


def _shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _line_to_paste(client: Client, model: str, key_file: Path | None) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}]}, ensure_ascii=False)
    line = _shell_line(
        ["curl", f"{client.url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    )
    key = f"$(cat {shlex.quote(str(key_file.absolute()))})" if key_file else "$DSPARK_API_KEY"
    return f'{line} -H "Authorization: Bearer {key}"' if client.key else line


def _print_command(command: list[str], key_file: Path | None, key: str | None) -> None:
    line = _shell_line([*command, "--api-key-file", str(key_file.absolute())] if key_file else command)
    print(f'LLAMA_API_KEY="${{DSPARK_API_KEY:?}}" {line}' if key and not key_file else line)
