"""The options that several commands share."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.settings.file import read_tables
from dspark.runtime.settings.layers import default_model, load_settings, model_of
from dspark.runtime.settings.run import RunSettings, run_settings
from dspark.runtime.settings.table import DEFAULTS, RUN_SETTINGS, SETTINGS, flag_name, parse_settings

ALIASES = {"run": "chat", "pull": "fetch", "ls": "list"}
NEED_ONLY_FILES = ("fetch", "convert", "quantize")
"""To these commands, a preset means its model."""
ENGINE_ARGUMENTS = "dspark.engine_arguments"


class Command(TyperCommand):
    """Fills in a model that was not typed from the variables and the settings file."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # the shell is asking for completions
            return rest
        unset = {param.name: param for param in self.params if param.name and not is_typed(ctx, param.name)}

        def fill(name: str, value: Any) -> None:
            if name in unset:
                ctx.params[name] = unset[name].process_value(ctx, value)

        if unset.keys() & {"model", "models"}:
            fill("model", model := default_model())
            fill("models", [model])
        if ALIASES.get(self.name or "", self.name) in NEED_ONLY_FILES:
            fill("base", load_settings(ctx.params.get("target") or ctx.params.get("model"), ["base"]).get("base"))
            named = [name for name in ("model", "base", "target") if ctx.params.get(name)]
            ctx.params |= {name: model_of(ctx.params[name]) for name in named}
        return rest


class EngineCommand(Command):
    """Sets aside what follows `--`, which the parser would take for MODEL."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[ENGINE_ARGUMENTS] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])


def is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def pinned_names() -> list[str]:
    lock = load_lockfile()
    return [*lock.pairs, *lock.checkpoints]


def model_names(incomplete: str) -> list[str]:
    """For the shell's completion, which offers files when no name matches, and cannot show a mistake in the settings."""
    from dspark.runtime.models.other_stores.lookup import borrowed_files

    names = [*pinned_names(), *borrowed_files()]
    with suppress(DsparkError, OSError):
        names += read_tables().presets
    return [name for name in names if name.startswith(incomplete)]


def _annotation(name: str, help: str | None = None) -> Any:
    """A setting as typer declares an option."""
    setting, flags, limits = SETTINGS[name], [], dict[str, Any]()
    if setting.kind is bool:
        kind: Any = bool
        flags = [f"--{flag_name(name)}"] * name.startswith("no_")  # or typer would add its opposite
    elif isinstance(setting.default, Enum):
        kind, limits = type(setting.default), {"case_sensitive": False}
    elif setting.kind in (int, float) and not setting.choices:
        kind = setting.kind | None
        limits = {end: value for end, value in (("min", setting.low), ("max", setting.high)) if math.isfinite(value)}
    else:
        kind = (list[str] if setting.kind is list else str) | None
    return Annotated[kind, typer.Option(*flags, metavar=setting.metavar, help=help or setting.help, **limits)]


ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=SETTINGS["model"].help, autocompletion=model_names)]
if TYPE_CHECKING:
    BackendOption = Backend
    BaseOption = str | None
else:
    BackendOption, BaseOption = _annotation("backend"), _annotation("base")
SettingsFor = Callable[[str], RunSettings]
"""The settings that the named model runs with."""
Action = Callable[..., None]


def with_settings(*names: str, **helps: str) -> Callable[[Action], Action]:
    """Gives a command an option for each run setting and each of `names`. `helps` rewords some for this command.

    The command gets `settings_for`. If it has a parameter `given`, that gets those of `names` that were typed.
    """

    def decorate(command: Action) -> Action:
        wanted = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(**values: Any) -> None:
            def typed(among: Iterable[str]) -> dict[str, Any]:
                return {name: values[name] for name in among if is_typed(values["context"], name)}

            made = {"settings_for": functools.partial(run_settings, **typed(RUN_SETTINGS))}
            known = values | made | {"given": parse_settings(typed(names))}
            command(**{name: known[name] for name in wanted})

        parameters = [Parameter("context", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
        parameters += [each for name, each in wanted.items() if name not in ("context", "settings_for", "given")]
        parameters += [
            Parameter(
                name, Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=_annotation(name, helps.get(name))
            )
            for name in (*names, *RUN_SETTINGS)
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
