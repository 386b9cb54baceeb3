"""fetch, convert and build."""

from pathlib import Path
from typing import Annotated

import typer

from dspark.cli.options import BackendOption, BaseOption, ModelArgument
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build as build_engine
from dspark.runtime.engine.source import fetch_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.header import AWQ_FILE_TYPES
from dspark.runtime.models.resolve import DEFAULT_MODEL, DemoDraft, find_model
from dspark.runtime.models.store import convert_to, stored_draft, stored_gguf
from dspark.runtime.placement.backend import built_gpu_engine


def fetch(model: ModelArgument = DEFAULT_MODEL, base: BaseOption = None) -> None:
    """Download and verify a model, its draft and the engine's source, for use offline. Prints the models' paths."""
    found = find_model(model, reporter=REPORTER, base=base)
    for source in (found.source, found.source.base, found.draft):
        if source and not isinstance(source, DemoDraft):
            with source.opened(REPORTER) as path:
                print(path, flush=True)
    fetch_source(load_lockfile().engine, REPORTER)


def convert(
    model: ModelArgument = DEFAULT_MODEL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write this one file, not to dspark's store.")
    ] = None,
    file_type: Annotated[
        str | None,
        typer.Option(
            "--type",
            metavar="TYPE",
            help="w4, portable, exact, q8_0, bf16, f16 or f32. "
            "Default: w4 for AWQ checkpoints and drafts, q8_0 for others.",
        ),
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Type of the embedding and output head; bf16 keeps them as they are."),
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="MODEL", help="The target of a draft.")] = None,
    base: BaseOption = None,
) -> None:
    """Convert a target, an AWQ checkpoint, a LoRA adapter or a draft to GGUF. Prints each file's path."""
    from dspark.convert.conversion import check_output, check_types

    file_type, head = file_type and file_type.lower(), head and head.lower()
    check_types(file_type, head)
    found = find_model(model, file_type not in (None, *AWQ_FILE_TYPES), REPORTER, None if target else base)
    if found.source.is_gguf:
        raise DsparkError(
            f"{model} is a GGUF model, and convert takes a checkpoint folder.",
            f"A GGUF file runs as it is: dspark chat {model}",
        )
    its_target = find_model(target, reporter=REPORTER, base=base).source if target else found.target

    if output:
        check_output(output)
        convert_to(found.source, output, file_type, head, its_target, REPORTER)
        print(output)
        return
    print(stored_gguf(found.source, file_type, head, its_target, REPORTER, rereads=True), flush=True)
    if found.draft:
        print(stored_draft(found.draft, found.source, file_type, REPORTER, rereads=True))


def build(
    backend: BackendOption = Backend.auto,
    stock: Annotated[bool, typer.Option("--stock", help="Leave out our patches, for a baseline.")] = False,
) -> None:
    """Compile the engine, unless it is already built. Prints the folder that holds llama-server."""
    print(built_gpu_engine(backend, stock, REPORTER) or build_engine(stock, REPORTER))
