"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.config import COMMAND_SETTINGS, default_model, load_settings, model_of, read_tables
from dspark.runtime.launch.settings import RunSettings, run_settings
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.server.command import KvType

ALIASES = {"run": "chat", "pull": "fetch", "ls": "list"}
NEED_ONLY_FILES = ("fetch", "convert", "quantize")
"""To these commands, a preset means its model."""
ENGINE_ARGUMENTS = "dspark.engine_arguments"


class Command(TyperCommand):
    """Fills in what was not typed from the variables and the settings file."""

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
        command = ALIASES.get(self.name or "", self.name or "")
        if command in NEED_ONLY_FILES:
            fill("base", load_settings(ctx.params.get("target") or ctx.params.get("model"), ["base"]).get("base"))
            named = [name for name in ("model", "base", "target") if ctx.params.get(name)]
            ctx.params |= {name: model_of(ctx.params[name]) for name in named}
        if names := COMMAND_SETTINGS.get(command):
            for name, value in load_settings(
                ctx.params.get("model") or next(iter(ctx.params.get("models") or ()), None), names
            ).items():
                fill(name, value)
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


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A pinned name such as demo, a preset, a Hub repository, a folder, a GGUF file, or ollama:NAME.",
        autocompletion=model_names,
    ),
]
BackendOption = Annotated[Backend, typer.Option(help="Where to compute; auto takes a GPU only if it beats the CPU.")]
BaseOption = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The base of a LoRA adapter, in place of the one that it names.")
]
RUN_OPTIONS = {
    "base": BaseOption,
    "draft": Annotated[
        str | None, typer.Option(metavar="MODEL", help="A DSpark draft, or a small model of the same family.")
    ],
    "no_draft": Annotated[bool, typer.Option("--no-draft", help="Decode with neither a draft nor n-gram lookup.")],
    "draft_length": Annotated[
        str, typer.Option(metavar="auto|N", help="Drafted tokens per round, 0 to 7; auto follows measured speed.")
    ],
    "ctx": Annotated[
        str, typer.Option(metavar="auto|N", help="Context size in tokens; auto takes up to 32768, as memory allows.")
    ],
    "kv_type": Annotated[
        KvType,
        typer.Option(
            case_sensitive=False, help="The context's cache; auto takes q8_0 only if f16 would not fit in memory."
        ),
    ],
    "threads": Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=512, help="CPU threads. Default: the physical performance cores."),
    ],
    "backend": BackendOption,
}
SettingsFor = Callable[[str], RunSettings]
"""The settings that the named model runs with."""


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command RUN_OPTIONS in place of its parameter `settings_for`."""

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings_for"]
    takes_context = any(parameter.name == "context" for parameter in own)
    if not takes_context:
        own.insert(0, inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        context = values["context"] if takes_context else values.pop("context")
        given = {name: values.pop(name) for name in RUN_OPTIONS}
        typed = {name: value for name, value in given.items() if is_typed(context, name)}
        command(settings_for=functools.partial(run_settings, **typed), **values)

    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(RunSettings, name), annotation=option)
        for name, option in RUN_OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return run
