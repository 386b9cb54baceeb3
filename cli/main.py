"""The dspark command. Turns errors into a message and an exit code."""

import io
import os
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from dspark.cli.chat import chat
from dspark.cli.models import build, convert, fetch
from dspark.cli.serve import EngineCommand, serve
from dspark.runtime.errors import DsparkError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(chat)
app.command(cls=EngineCommand)(serve)
app.command()(fetch)
app.command()(convert)
app.command()(build)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"dspark {version('dspark')}")
        raise typer.Exit


@app.callback()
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


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)  # unwinds, so partial files are removed and the engine stops


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        # nohup ignores SIGHUP on purpose.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")

    try:
        app()
    except DsparkError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        sys.exit(f"Error: {where}{error.strerror or error}.\nCheck the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("Error: Out of memory.\nClose other programs, then try again.")
