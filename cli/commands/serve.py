"""serve."""

import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.start import command_for, start
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server.access import allowed_origins, api_key, require_key_beyond_loopback
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch
from dspark.runtime.server.process import LOOPBACK, Address, claim_port

OUR_FLAGS = ("--host", "--port", "--api-key", "--api-key-file")


@options.with_run_options
def serve(
    settings_for: options.SettingsFor,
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
) -> None:
    """Serve models over the OpenAI and Anthropic APIs. Arguments after -- go to llama-server."""
    extra = context.meta[options.ENGINE_ARGUMENTS]
    runs = [settings_for(model) for model in dict.fromkeys(models or [DEFAULT_MODEL])]
    if context.params["draft"] and len(runs) > 1:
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

    launches: list[Launch] = []
    for run in runs:
        run = replace(run, parallel=parallel, idle=idle, origins=origins, extra=extra, keeps_prompts=True)
        shared_gpu = next((launch.backend for launch in launches if launch.gpu), None)  # a server has one engine
        launches.append(prepare(run, REPORTER, shared_gpu))
    address = Address(host, port, key)
    if print_command:
        _print_command([*command_for(launches), *address.flags], api_key_file, key)
        return

    with start(launches, REPORTER, address) as server:
        print(f"Serving {', '.join(launch.alias for launch in launches)} at {server.url}")
        print(_line_to_paste(server.client, launches[0].alias, api_key_file), flush=True)
        if server.process.wait():
            raise server.failure()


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
