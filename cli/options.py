"""What the commands share: their kind, and the options that are made from the table of settings."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.settings.file import read_tables
from dspark.runtime.settings.layers import default_model, load_settings, model_of
from dspark.runtime.settings.run import RunSettings, run_settings
from dspark.runtime.settings.table import DEFAULTS, RUN_SETTINGS, SETTINGS, flag_name, parse_settings

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Action = Callable[..., None]
Decorator = Callable[[Action], Action]
SettingsFor = Callable[[str], RunSettings]
"""The settings that the named model runs with."""
PATH, PATH_AS_TEXT = click.Path(path_type=Path, readable=False), click.Path(readable=False)
"""The shell completes both. Whoever opens the file reports what is wrong with it."""


class Command(click.Command):
    """Fills in a model that was not typed from the variables and the settings file."""

    def invoke(self, ctx: click.Context) -> Any:
        if "model" in ctx.params and not is_typed("model"):
            ctx.params["model"] = default_model()
        if "models" in ctx.params and not ctx.params["models"]:
            ctx.params["models"] = (default_model(),)
        return super().invoke(ctx)


class FilesCommand(Command):
    """Needs only a model's files, so a preset means its model."""

    def invoke(self, ctx: click.Context) -> Any:
        params = ctx.params
        params["model"] = params["model"] if is_typed("model") else default_model()
        if not is_typed("base"):
            params["base"] = load_settings(params.get("target") or params["model"], ["base"]).get("base")
        params |= {name: model_of(params[name]) for name in ("model", "base", "target") if params.get(name)}
        return click.Command.invoke(self, ctx)


class PassingCommand(Command):
    """Gives what follows `--` to the parameter `extra`, where the parser would take it for MODEL."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.params["extra"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])


def is_typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == click.ParameterSource.COMMANDLINE


def pinned_names() -> list[str]:
    lock = load_lockfile()
    return [*lock.pairs, *lock.checkpoints]


def model_names(context: click.Context, parameter: click.Parameter, incomplete: str) -> list["CompletionItem"]:
    """For the shell's completion, which offers files when no name matches, and cannot show a mistake in the settings."""
    from click.shell_completion import CompletionItem

    from dspark.runtime.models.other_stores.lookup import borrowed_files

    names = [*pinned_names(), *borrowed_files()]
    with suppress(DsparkError, OSError):
        names += read_tables().presets
    return [CompletionItem(name) for name in names if name.startswith(incomplete)] or [
        CompletionItem(incomplete, "file")
    ]


def model_argument(
    help: str = f"{SETTINGS['model'].help} Default: {DEFAULTS['model']}.", required: bool = False
) -> Decorator:
    metavar = "MODEL" if required else "[MODEL]"
    return click.argument("model", metavar=metavar, required=required, help=help, shell_complete=model_names)


def models_argument(help: str) -> Decorator:
    return click.argument("models", metavar="[MODEL]...", nargs=-1, help=help, shell_complete=model_names)


def model_option(*flags: str, help: str) -> Decorator:
    return click.option(*flags, metavar="MODEL", help=help, shell_complete=model_names)


def setting_option(name: str, help: str | None = None) -> Decorator:
    setting, flag = SETTINGS[name], f"--{flag_name(name)}"
    details: dict[str, Any] = {"metavar": setting.metavar, "help": help or setting.help, "default": setting.default}
    if setting.kind is bool:
        details["is_flag"] = True
        flag += "" if name.startswith("no_") else f"/--no-{flag_name(name)}"
    elif isinstance(setting.default, Enum):
        details["type"] = click.Choice(type(setting.default), case_sensitive=False)
    elif setting.kind in (int, float) and not setting.choices:
        low, high = (limit if math.isfinite(limit) else None for limit in (setting.low, setting.high))
        ranged: Any = click.IntRange if setting.kind is int else click.FloatRange
        details["type"] = setting.kind if low is None and high is None else ranged(low, high)
    elif setting.kind is Path:
        details["type"] = PATH_AS_TEXT
    elif setting.kind is list:
        details["multiple"] = True
    elif setting.names_model:
        details["shell_complete"] = model_names
    return click.option(flag, **details)


def with_settings(*names: str, **helps: str) -> Decorator:
    """Gives a command an option for each of `names` and each run setting. `helps` rewords some for this command.

    In their place the command gets `settings_for`, and with any `names`, those that were typed as `given`.
    """

    def decorate(command: Action) -> Action:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            def take(among: Iterable[str]) -> dict[str, Any]:
                taken = {name: values.pop(name) for name in among}
                return {name: value for name, value in taken.items() if is_typed(name)}

            made: dict[str, Any] = {"settings_for": functools.partial(run_settings, **take(RUN_SETTINGS))}
            made |= {"given": parse_settings(take(names))} if names else {}
            command(**made, **values)

        for name in reversed((*names, *RUN_SETTINGS)):
            setting_option(name, helps.get(name))(run)
        return run

    return decorate
