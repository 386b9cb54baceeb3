"""serve."""

import json
import os
import shlex
import subprocess
import sys
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.serving import prepare_serving, serve_detached, serve_in_foreground
from dspark.runtime.launch.start import command_for
from dspark.runtime.modelfile.embedding import Embedding
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server import arguments
from dspark.runtime.server.command import Launch
from dspark.runtime.server.process import LOOPBACK, Server

LOG_FLAGS = {"-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"}
FIRST_REQUESTS: dict[Embedding | None, tuple[str, dict[str, object]]] = {
    None: ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    Embedding.reranker: ("rerank", {"query": "a greeting", "documents": ["Ferns", "Hello"]}),
}


@options.with_run_options
def serve(
    settings_for: options.SettingsFor,
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            help=f"As for chat; the default is {DEFAULT_MODEL}. With several, a request's model field chooses.",
            autocompletion=options.model_names,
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
    ui: Annotated[
        bool | None,
        typer.Option(help="Serve a chat app, and open it in the browser. It is built once, with your Node.js."),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background, until dspark stop.")] = False,
    print_command: Annotated[
        bool, typer.Option("--print-command", help="Print the llama-server command instead of running it.")
    ] = False,
) -> None:
    """Serve models over the OpenAI, Anthropic and Ollama APIs. Arguments after -- go to llama-server."""
    if detach and print_command:
        raise DsparkError("--print-command starts nothing, so there is nothing to --detach.", "Give one of them.")
    launches, address = prepare_serving(
        [settings_for(model) for model in dict.fromkeys(models or [DEFAULT_MODEL])],
        REPORTER,
        host=host,
        port=port,
        api_key_file=api_key_file,
        allow_origin=allow_origin,
        parallel=parallel,
        idle=idle,
        extra=context.meta[options.ENGINE_ARGUMENTS],
        needs_port=not print_command,
        ui=ui,
    )

    def when_ready(placed: Sequence[Launch], server: Server) -> None:
        _announce(placed, server, api_key_file)
        if ui:
            webbrowser.open(server.client.url)

    if print_command:
        print(_command_line([*command_for(launches), *address.flags], api_key_file, address.key))
    elif detach:
        when_ready(*serve_detached(launches, address, REPORTER))
        REPORTER.note("It runs in the background until dspark stop.")
    else:
        # In a terminal, the log would bury the banner. A service manager or a redirection wants it on standard error.
        logs_to_file = sys.stderr.isatty() and not LOG_FLAGS & set(arguments.flags(launches[0].extra))
        serve_in_foreground(launches, address, REPORTER, when_ready, logs_to_file)


def _shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _facts(launch: Launch) -> list[list[str]]:
    threads = f"{launch.threads} thread{'s' * (launch.threads != 1)}"
    draft = str(launch.draft or ("n-gram lookup" if launch.lookup else "none"))
    gives = "scores, for reranking" if launch.embedding == Embedding.reranker else "embeddings"
    return [
        ["  Model", f"{launch.alias} ({launch.target})"],
        ["  Gives", gives] if launch.embedding else ["  Draft", draft],
        ["  Context", f"{launch.context} tokens, {launch.kv_type.upper()} cache"],
        ["  Backend", f"{launch.backend}, {launch.gpu.name if launch.gpu else threads}"],
    ]


def _first_request(launches: Sequence[Launch], url: str) -> str:
    launch = next((launch for launch in launches if not launch.embedding), launches[0])
    route, fields = FIRST_REQUESTS.get(launch.embedding, ("embeddings", {"input": "Hello"}))
    body = json.dumps({"model": launch.alias, **fields}, ensure_ascii=False)
    return _shell_line(["curl", f"{url}/{route}", "-H", "Content-Type: application/json", "-d", body])


def _announce(launches: Sequence[Launch], server: Server, key_file: Path | None) -> None:
    """Standard output gets two lines, the URL and a request, which scripts read."""
    line = _first_request(launches, server.url)
    if server.client.key:
        # tr drops what an editor adds to a key: a byte-order mark, the zero bytes of UTF-16, spaces and line ends.
        key = f"$(LC_ALL=C tr -cd '!-~' <{shlex.quote(str(key_file.absolute()))})" if key_file else "$DSPARK_API_KEY"
        line += f' -H "Authorization: Bearer {key}"'
    rows = [row for launch in launches for row in _facts(launch)]
    rows += [["  Chat app", server.client.url]] if launches[0].web_app else []
    rows += [["  Log", str(server.log or "standard error")]]
    REPORTER.note("")
    print(printable(f"Serving {', '.join(launch.alias for launch in launches)} at {server.url}"), flush=True)
    REPORTER.note(f"{table(rows)}\n")
    print(line, flush=True)
    REPORTER.note("")


def _command_line(command: list[str], key_file: Path | None, key: str | None) -> str:
    if not key_file:
        return 'LLAMA_API_KEY="${DSPARK_API_KEY:?}" ' * bool(key) + _shell_line(command)
    if key and key.startswith("#"):
        raise DsparkError(
            f"The key in {key_file} starts with #, which llama-server takes for a comment.",
            "Choose another key, or give this one in DSPARK_API_KEY.",
        )
    return _shell_line([*command, "--api-key-file", str(key_file.absolute())])
