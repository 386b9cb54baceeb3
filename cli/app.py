"""The list of commands, as a Typer app."""

import importlib
from typing import Annotated

import typer

from dspark import __version__
from dspark.cli.options import ALIASES, Command, EngineCommand

COMMANDS = {
    "chat": "chat.command:chat",
    "batch": "batch.command:batch",
    "serve": "commands.serve:serve",
    "launch": "commands.launch:launch",
    "ps": "commands.servers:ps",
    "stop": "commands.servers:stop",
    "fetch": "commands.models:fetch",
    "convert": "commands.models:convert",
    "quantize": "commands.quantize:quantize",
    "build": "commands.models:build",
    "bench": "bench.command:bench",
    "eval": "commands.evaluate:evaluate",
    "list": "commands.storage:list_models",
    "show": "commands.show:show",
    "rm": "commands.storage:remove",
    "clean": "commands.storage:clean",
    "config": "commands.config:config",
    "doctor": "commands.doctor:doctor",
}
TAKE_ENGINE_ARGUMENTS = ("serve", "launch", "bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dspark {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run MiniCPM5-2B fast on a laptop. Each command fetches, converts and builds what it needs.

    \b
      dspark chat demo     try it with a small model
      dspark chat          chat with MiniCPM5-2B
      dspark serve         serve it to local apps
    """


def make_app(first_argument: str | None) -> typer.Typer:
    """Imports only the command that was asked for, which keeps a start short."""
    is_known = first_argument in (*COMMANDS, *ALIASES)
    app = typer.Typer(
        context_settings={"help_option_names": ["-h", "--help"]},
        add_completion=not is_known,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name in [first_argument] if first_argument and is_known else [*COMMANDS, *ALIASES]:
        module, function = COMMANDS[ALIASES.get(name, name)].split(":")
        command = getattr(importlib.import_module(f"dspark.cli.{module}"), function)
        # Typer's own summary would be cut off at the terminal's width.
        first_sentence = " ".join((command.__doc__ or "").split()).partition(". ")[0].rstrip(".")
        summary = f"The same as {ALIASES[name]}." if name in ALIASES else f"{first_sentence}."
        app.command(name, cls=EngineCommand if name in TAKE_ENGINE_ARGUMENTS else Command, short_help=summary)(command)
    return app
