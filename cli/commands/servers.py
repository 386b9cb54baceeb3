"""ps and stop."""

import os
from typing import Annotated

import typer

from dspark.cli.json_output import JsonOption, print_json
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.command import alias_of
from dspark.runtime.server.registry import Registration, running_servers

NONE_RUNNING = "No server is running."


def ps(as_json: JsonOption = False) -> None:
    """List the models that dspark serve has running."""
    running = [
        {
            "model": model.name,
            "url": each.server().url,
            "backend": model.backend,
            "context": model.context,
            "kv_type": model.kv_type,
            "pid": each.pid,
            "log": each.log,
        }
        for each in running_servers()
        for model in each.models
    ]
    if as_json:
        print_json(running)
    elif running:
        rows = [[str(value or "-") for value in facts.values()] for facts in running]
        print(printable(table([["MODEL", "URL", "BACKEND", "CONTEXT", "KV", "PID", "LOG"], *rows])))
    else:
        REPORTER.note(f"{NONE_RUNNING} To start one in the background: dspark serve --detach")


def _served_names(incomplete: str) -> list[str]:
    return [model.name for each in running_servers() for model in each.models if model.name.startswith(incomplete)]


def stop(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A model or a port that dspark ps shows. Default: all.",
            autocompletion=_served_names,
        ),
    ] = None,
) -> None:
    """Stop the servers that run a model, or all of them."""
    servers = [each for each in running_servers() if name is None or _answers_to(each, name)]
    if not servers and name is not None:
        raise DsparkError(f"No server is running '{name}'.", "dspark ps lists those that run.")
    if not servers:
        REPORTER.note(NONE_RUNNING)
    for each in servers:
        each.stop()
        print(printable(f"Stopped {', '.join(model.name for model in each.models)} at {each.server().url}"), flush=True)


def _answers_to(registration: Registration, name: str) -> bool:
    """A folder or a file is served under the last part of its name."""
    last = os.path.basename(os.path.abspath(name)) if name else ""
    typed = {alias_of(each).lower() for each in (name, last, last.removesuffix(".gguf"))}
    return bool(typed & {str(registration.port), *(model.name.lower() for model in registration.models)})
