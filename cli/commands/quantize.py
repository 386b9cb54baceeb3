"""quantize."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.modelfile.header import FORMAT_VERSION
from dspark.runtime.models.resolve import find_model


def quantize(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A pinned name, a Hub repository, a folder or a 16-bit GGUF file."),
    ],
    file_type: Annotated[
        str,
        typer.Option("--type", metavar="TYPE", help="w4 for dspark's kernels, or a llama.cpp type such as q4_k_m."),
    ],
    imatrix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An importance matrix from llama-imatrix, GGUF or .dat.")
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="TEXT-FILE", help="Measure importance on this text. Default for w4: a built-in text."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write this file, not to dspark's store.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="MODEL", help="The target of a draft.")] = None,
) -> None:
    """Quantize a target or a draft to w4, or to one of llama.cpp's types. Prints the file's path."""
    from dspark.convert.conversion import check_output
    from dspark.convert.quantize import pipeline
    from dspark.convert.quantize.recipe import Recipe

    recipe = Recipe.read(file_type, imatrix, calibrate)
    found = find_model(model, unquantized=True)
    source, its_target = found.source, find_model(target).source if target else found.target

    if output:
        check_output(output)
        path, key = output, short_hash(str(output.resolve()))
    else:
        key = short_hash(source.key(), its_target and its_target.key(), recipe.key(), FORMAT_VERSION)
        path = paths.stored("models") / f"{source.name[:80]}-{recipe.file_type}-{key}.gguf"

    with exclusive(paths.stored("locks") / f"{key}.lock", REPORTER, f"writing {path.name}"):
        if output or not path.is_file():
            with (
                source.opened(REPORTER) as opened,
                its_target.opened(REPORTER) if its_target else nullcontext() as target_path,
            ):
                pipeline.quantize(opened, path, recipe, target_path, source.origin, REPORTER)
    print(path)
