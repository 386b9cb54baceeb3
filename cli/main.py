"""The dspark command. Turns errors into a message and an exit code."""

import copy
import gc
import importlib
import io
import os
import signal
import sys
from types import FrameType, ModuleType
from typing import Any

import click

from dspark import __version__
from dspark.cli.shell_completion import completion_options
from dspark.runtime.console import printable
from dspark.runtime.errors import DsparkError, did_you_mean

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
ALIASES = {"run": "chat", "pull": "fetch", "ls": "list"}
UNWIND_SECONDS = 15
"""Well over what an engine is given to stop."""


class _Commands(click.Group):
    """Imports only the command that was asked for, which keeps a start short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *ALIASES]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (place := COMMANDS.get(ALIASES.get(cmd_name, cmd_name))):
            return None
        module, function = place.split(":")
        command: click.Command = copy.copy(getattr(_imported(f"dspark.cli.{module}"), function))
        # Click's own summary would be cut off at the terminal's width.
        first_sentence = " ".join((command.help or "").split()).partition(". ")[0].rstrip(".")
        command.short_help = f"The same as {ALIASES[cmd_name]}." if cmd_name in ALIASES else f"{first_sentence}."
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in (names := self.list_commands(ctx)) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {did_you_mean(args[0], names)}".strip())
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


def _imported(module: str) -> ModuleType:
    """What an import creates lasts until the end, so searching it for garbage, now and at exit, only takes time."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, message="dspark %(version)s", help="Print the version.")
@completion_options
def app() -> None:
    """Run MiniCPM5-2B fast on a laptop. Each command fetches, converts and builds what it needs.

    \b
      dspark chat demo     try it with a small model
      dspark chat          chat with MiniCPM5-2B
      dspark serve         serve it to local apps
    """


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
        app(prog_name="dspark")
    except DsparkError as error:
        sys.exit(printable(f"Error: {error}"))  # it may quote a log, or a model's metadata
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        sys.exit(f"Error: {where}{error.strerror or error}.\nCheck the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("Error: Out of memory.\nClose other programs, then try again.")
