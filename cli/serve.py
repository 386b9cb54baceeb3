"""serve."""

import ipaddress
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.console import REPORTER
from dspark.cli.options import Backend, RunOptions
from dspark.cli.sources import DEFAULT_MODEL
from dspark.runtime.build import build
from dspark.runtime.client import Client
from dspark.runtime.command import DEFAULT_CONTEXT, server_command
from dspark.runtime.engine import LOOPBACK, claim_port, running
from dspark.runtime.errors import DsparkError

OUR_FLAGS = ("--host", "--port", "--api-key", "--api-key-file")


def serve(
    context: typer.Context,
    model: options.ModelArgument = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(metavar="H", help="Any address but loopback needs an API key.")] = LOOPBACK,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="F", help="Holds the key that clients must send. Or set DSPARK_API_KEY.")
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Requests at once; more wait.")] = 2,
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
    """Serve a model over the OpenAI and Anthropic APIs. Arguments after -- go to llama-server."""
    run = RunOptions(model, draft, no_draft, draft_length, ctx, threads, backend)
    extra = context.meta[options.ENGINE_ARGUMENTS]
    if taken := [flag for flag in OUR_FLAGS if flag in extra]:
        raise DsparkError(
            f"{taken[0]} cannot go to llama-server directly.", "Use --host, --port and --api-key-file before --."
        )
    key = _api_key(api_key_file)
    if not key and not _is_loopback(host):
        raise DsparkError(
            f"--host {host} would let anyone on the network use the server.",
            "Give it a key with --api-key-file or DSPARK_API_KEY.",
        )
    if not print_command:
        claim_port(host, port)  # before minutes of downloading and compiling

    launch = replace(run.prepare(), parallel=parallel, extra=extra)
    engine_folder = build(reporter=REPORTER)
    if print_command:
        _print_command(server_command(engine_folder, launch, host, port), api_key_file, key)
        return

    port = claim_port(host, port)
    client = Client({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port, key)
    with running(server_command(engine_folder, launch, host, port), client) as engine:
        print(f"Serving {launch.name} at {client.url}/v1", flush=True)
        if engine.process.wait():
            raise engine.failure()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _api_key(file: Path | None) -> str | None:
    if file:
        data = file.read_bytes()
        key = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace").strip()
    elif not (key := os.environ.get("DSPARK_API_KEY", "").strip()):
        return None
    # llama-server reads its keys as one row of CSV.
    if not key or not key.isascii() or not key.isprintable() or set(key) & set(' ,"'):
        raise DsparkError(
            f"{file or 'DSPARK_API_KEY'} does not hold a usable API key.",
            "Give one key, in ASCII, with no space, comma or quote.",
        )
    return key


def _print_command(command: list[str], key_file: Path | None, key: str | None) -> None:
    if key_file:
        command = [*command, "--api-key-file", str(key_file.absolute())]
    line = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    print(f'LLAMA_API_KEY="${{DSPARK_API_KEY:?}}" {line}' if key and not key_file else line)
