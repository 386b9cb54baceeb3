"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.settings import RunSettings

ENGINE_ARGUMENTS = "dspark.engine_arguments"


class EngineCommand(TyperCommand):
    """Sets aside what follows `--`, which the parser would take for MODEL."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[ENGINE_ARGUMENTS] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])


ModelArgument = Annotated[
    str,
    typer.Argument(metavar="[MODEL]", help="A pinned name such as demo, a Hub repository, a folder or a GGUF file."),
]
BackendOption = Annotated[Backend, typer.Option(help="Where to compute; auto takes a GPU that works, or else the CPU.")]
RUN_OPTIONS = {
    "draft": Annotated[str | None, typer.Option(metavar="MODEL", help="A DSpark draft made for the model.")],
    "no_draft": Annotated[bool, typer.Option("--no-draft", help="Decode with neither a draft nor n-gram lookup.")],
    "draft_length": Annotated[
        str, typer.Option(metavar="auto|N", help="Drafted tokens per round, 0 to 7; auto follows measured speed.")
    ],
    "ctx": Annotated[int, typer.Option(metavar="N", min=16, max=2**24, help="Context size in tokens.")],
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

    @functools.wraps(command)
    def run(**values: Any) -> None:
        chosen = {name: values.pop(name) for name in RUN_OPTIONS}
        command(settings_for=lambda model: RunSettings(model, **chosen), **values)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings_for"]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(RunSettings, name), annotation=option)
        for name, option in RUN_OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return run
