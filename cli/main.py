"""The dspark command. Turns errors into a message and an exit code."""

import importlib
import io
import os
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from dspark import __version__
from dspark.cli.options import ALIASES, Command, EngineCommand
from dspark.runtime.console import printable
from dspark.runtime.errors import DsparkError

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
UNWIND_SECONDS = 15
"""Well over what an engine is given to stop."""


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


def _app(first_argument: str | None) -> typer.Typer:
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


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    if sys.platform != "win32":
        # The exception can leave Popen's lock held, so that unwinding waits for ever. Another one ends that wait.
        signal.signal(signal.SIGALRM, lambda *_: _exit_on_signal(number, None))
        signal.alarm(UNWIND_SECONDS)
    raise SystemExit(128 + number)  # unwinds, so partial files are removed and the engine stops


def _fill_closed_streams() -> None:
    """Opens the null device for each closed standard stream, so that no file takes its number and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115


def main() -> None:
    _fill_closed_streams()
    for name in ("SIGTERM", "SIGHUP"):
        # nohup ignores SIGHUP on purpose.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.platform == "win32":  # a pipe or a file would get the ANSI code page, which lacks most characters
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        elif sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="replace")
        elif sys.stdout.encoding == "ascii":  # the C locale, which only means that nobody chose one
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)

    try:
        _app(next(iter(sys.argv[1:]), None))(prog_name="dspark")
    except DsparkError as error:
        sys.exit(printable(f"Error: {error}"))  # it may quote a log, or a model's metadata
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        sys.exit(f"Error: {where}{error.strerror or error}.\nCheck the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("Error: Out of memory.\nClose other programs, then try again.")
