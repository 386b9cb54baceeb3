"""serve."""

import json
import os
import shlex
import subprocess
import sys
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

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
from dspark.runtime.server.process import ServerProcess
from dspark.runtime.server.registry import key_header_path
from dspark.runtime.settings.layers import settings_or_defaults
from dspark.runtime.settings.table import SERVE_SETTINGS

LOG_FLAGS = {"-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"}
FIRST_REQUESTS: dict[Embedding | None, tuple[str, dict[str, object]]] = {
    None: ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    Embedding.reranker: ("rerank", {"query": "a greeting", "documents": ["Ferns", "Hello"]}),
}


@options.with_settings(*SERVE_SETTINGS)
def serve(
    settings_for: options.SettingsFor,
    given: dict[str, Any],
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help=f"As for chat; the default is {DEFAULT_MODEL}. With several, a request's model field chooses.",
            autocompletion=options.model_names,
        ),
    ] = None,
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
    models = list(dict.fromkeys(models or [DEFAULT_MODEL]))
    serving = settings_or_defaults(models[0], SERVE_SETTINGS, **given)
    key_file = serving["api_key_file"]
    launches, address = prepare_serving(
        [settings_for(model) for model in models],
        REPORTER,
        **serving,
        extra=context.meta[options.ENGINE_ARGUMENTS],
        needs_port=not print_command,
        ui=ui,
    )

    def when_ready(placed: Sequence[Launch], server: ServerProcess) -> None:
        _announce(placed, server, key_file)
        if ui:
            webbrowser.open(server.client.url)

    if print_command:
        print(_command_line([*command_for(launches), *address.flags], key_file, address.key))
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
    count = f"{launch.threads} to {launch.most_threads}" if launch.most_threads else str(launch.threads)
    threads = f"{count} thread{'s' * (count != '1')}"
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


def _announce(launches: Sequence[Launch], server: ServerProcess, key_file: str | None) -> None:
    """Standard output gets two lines, the URL and a request, which scripts read."""
    line = _first_request(launches, server.url)
    if key_file and (header := key_header_path(server.process.pid)).exists():
        line += " " + _shell_line(["-H", f"@{header}"])
    elif server.client.key:
        line += ' -H "Authorization: Bearer $DSPARK_API_KEY"'
    rows = [row for launch in launches for row in _facts(launch)]
    rows += [["  Chat app", server.client.url]] if launches[0].web_app else []
    rows += [["  Log", str(server.log or "standard error")]]
    REPORTER.note("")
    print(printable(f"Serving {', '.join(launch.alias for launch in launches)} at {server.url}"), flush=True)
    REPORTER.note(f"{table(rows)}\n")
    print(line, flush=True)
    REPORTER.note("")


def _command_line(command: list[str], key_file: str | None, key: str | None) -> str:
    if not key_file:
        return 'LLAMA_API_KEY="${DSPARK_API_KEY:?}" ' * bool(key) + _shell_line(command)
    if key and key.startswith("#"):
        raise DsparkError(
            f"The key in {key_file} starts with #, which llama-server takes for a comment.",
            "Choose another key, or give this one in DSPARK_API_KEY.",
        )
    return _shell_line([*command, "--api-key-file", str(Path(key_file).absolute())])
