"""--install-completion and --show-completion. Click writes each shell's script, and answers it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from dspark.runtime.errors import DsparkError


class Place(NamedTuple):
    """Where a shell's script goes, under the home folder, and the line that makes the shell load it."""

    script: str
    startup_file: str | None = None
    """PowerShell is asked for its own."""
    line: str = ""


PLACES = {
    "bash": Place(".bash_completions/dspark.sh", ".bashrc", "source '{script}'"),
    "zsh": Place(".zfunc/_dspark", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": Place(".config/fish/completions/dspark.fish"),
    "powershell": Place(".dspark-completion.ps1", line=". '{script}'"),
    "pwsh": Place(".dspark-completion.ps1", line=". '{script}'"),
}


def completion_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag, action, text in (
        ("--show-completion", _show, "Print that script instead."),
        ("--install-completion", _install, "Set up the script that completes commands with Tab."),
    ):
        command = click.option(flag, is_flag=True, is_eager=True, expose_value=False, callback=action, help=text)(
            command
        )
    return command


def _shell() -> str:
    import shellingham

    try:
        name = str(shellingham.detect_shell()[0])
    except (shellingham.ShellDetectionFailure, RuntimeError):
        name = Path(os.environ.get("SHELL", "this shell")).stem
    if name not in PLACES:
        raise DsparkError(f"There is no completion for {name}.", "Run the command in bash, zsh, fish or PowerShell.")
    return name


def _script(context: click.Context, shell: str) -> str:
    from click.shell_completion import get_completion_class

    completer = get_completion_class("powershell" if shell == "pwsh" else shell)
    assert completer
    return completer(context.command, {}, "dspark", "_DSPARK_COMPLETE").source()


def _show(context: click.Context, parameter: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        print(_script(context, _shell()))
        context.exit()


def _install(context: click.Context, parameter: click.Parameter, is_asked: bool) -> None:
    if not is_asked or context.resilient_parsing:
        return
    place = PLACES[shell := _shell()]
    (script := Path.home() / place.script).parent.mkdir(parents=True, exist_ok=True)
    script.write_text(_script(context, shell), encoding="utf-8")
    if place.line:
        _add_line(Path.home() / (place.startup_file or _profile(shell)), place.line.format(script=script))
    print(f"Completion for {shell} is installed in {script}. It works in each new terminal.")
    context.exit()


def _profile(powershell: str) -> Path:
    import subprocess

    asking = "[Console]::OutputEncoding = [Text.Encoding]::UTF8; $PROFILE"
    answer = subprocess.run([powershell, "-NoProfile", "-Command", asking], capture_output=True, check=False)
    if not (profile := answer.stdout.decode("utf-8-sig").strip()):
        raise DsparkError("PowerShell did not name its profile.", "Add the output of --show-completion to it yourself.")
    return Path(profile)


def _add_line(file: Path, line: str) -> None:
    """Appends, so that the user's own lines are never rewritten."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists() or os.fsencode(line) not in file.read_bytes():
        with file.open("ab") as stream:
            stream.write(os.fsencode(f"\n{line}\n"))
