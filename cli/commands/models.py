"""fetch, convert and build."""

from pathlib import Path

import click

from dspark.cli import options
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build as build_engine
from dspark.runtime.engine.source import fetch_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.header import AWQ_FILE_TYPES
from dspark.runtime.models.resolve import DemoDraft, find_model
from dspark.runtime.models.store import convert_to, stored_draft, stored_gguf
from dspark.runtime.placement.backend import built_gpu_engine


@click.command(cls=options.FilesCommand)
@options.model_argument()
@options.setting_option("base")
def fetch(model: str, base: str | None) -> None:
    """Download and verify a model, its draft and the engine's source, for use offline. Prints the models' paths."""
    found = find_model(model, reporter=REPORTER, base=base)
    for source in (found.source, found.source.base, found.draft):
        if source and not isinstance(source, DemoDraft):
            with source.opened(REPORTER) as path:
                print(path, flush=True)
    fetch_source(load_lockfile().engine, REPORTER)


@click.command(cls=options.FilesCommand)
@options.model_argument()
@click.option("--output", "-o", type=options.PATH, metavar="FILE", help="Write this one file, not to dspark's store.")
@click.option(
    "--type",
    "file_type",
    metavar="TYPE",
    help="w4, portable, exact, q8_0, bf16, f16 or f32. Default: w4 for AWQ checkpoints and drafts, q8_0 for others.",
)
@click.option("--head", metavar="TYPE", help="Type of the embedding and output head; bf16 keeps them as they are.")
@options.model_option("--target", help="The target of a draft.")
@options.setting_option("base")
def convert(
    model: str, output: Path | None, file_type: str | None, head: str | None, target: str | None, base: str | None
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


@click.command()
@options.setting_option("backend")
@click.option("--stock", is_flag=True, help="Leave out our patches, for a baseline.")
def build(backend: Backend, stock: bool) -> None:
    """Compile the engine, unless it is already built. Prints the folder that holds llama-server."""
    print(built_gpu_engine(backend, stock, REPORTER) or build_engine(stock, REPORTER))
