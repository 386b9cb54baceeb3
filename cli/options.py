"""The options that several commands share, and the launch that they add up to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.background import building_in_background
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.host.cpu import default_threads
from dspark.runtime.launch.backend import check_backend, place
from dspark.runtime.launch.ranking import load_ranking
from dspark.runtime.modelfile.draft_match import check_files_match, require_target
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.server.command import Launch

DRAFT_LENGTHS = ("auto", *"01234567")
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
DraftOption = Annotated[str | None, typer.Option("--draft", metavar="MODEL", help="A DSpark draft made for the model.")]
NoDraftOption = Annotated[bool, typer.Option("--no-draft", help="Decode with neither a draft nor n-gram lookup.")]
DraftLengthOption = Annotated[
    str, typer.Option(metavar="auto|N", help="Drafted tokens per round, 0 to 7; auto follows measured speed.")
]
ContextOption = Annotated[int, typer.Option("--ctx", metavar="N", min=16, max=2**24, help="Context size in tokens.")]
ThreadsOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=512, help="CPU threads. Default: the physical performance cores.")
]
BackendOption = Annotated[Backend, typer.Option(help="Where to compute; auto takes a GPU that works, or else the CPU.")]


@dataclass(frozen=True)
class RunOptions:
    model: str
    draft: str | None
    no_draft: bool
    draft_length: str
    context: int
    threads: int | None
    backend: Backend
    parallel: int = 1
    extra: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.draft and self.no_draft:
            raise DsparkError("--draft and --no-draft contradict each other.", "Give one of them.")
        if self.draft_length not in DRAFT_LENGTHS:
            raise DsparkError(
                f"--draft-length {self.draft_length} is not a length.", "Use auto, or a number from 0 to 7."
            )

    def prepare(self, only_gpu: Backend | None = None) -> Launch:
        """Fetches, converts and builds what is missing, and chooses a backend where the model and its draft fit."""
        check_backend(self.backend)
        model = find_model(self.model)
        draft_source = find_model(self.draft).source if self.draft else None if self.no_draft else model.draft

        with building_in_background(REPORTER):
            target = stored_gguf(model.source, target=model.target)
            header = read_header(target, brief=True)
            require_target(target, header)
            draft = _usable(stored_gguf(draft_source, target=model.source), target, header) if draft_source else None
        settings = (self.draft_length, self.context, self.threads or default_threads(), self.parallel, self.extra)
        launch = Launch(model.name, target, draft, *settings, lookup=not draft_source and not self.no_draft)
        ranking = load_ranking(model.source.key())
        order = ranking.backends if ranking else GPU_BACKENDS
        return place(launch, self.backend, [each for each in order if only_gpu in (None, each) or each == Backend.cpu])


def _usable(draft: Path, target: Path, target_header: Header) -> Path | None:
    """A damaged draft only costs speed. One that was made for another target is a mistake, and stops the command."""
    try:
        header = read_header(draft, brief=True)
    except DsparkError as error:
        REPORTER.note(f"Warning: {error.cause} Continuing without the draft.")
        return None
    check_files_match(draft, header, target, target_header)
    return draft
