"""quantize."""

from pathlib import Path
from typing import Annotated

import typer

from dspark.cli.options import BaseOption
from dspark.runtime.console import REPORTER
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import quantize_to, stored_quantized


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
        Path | None, typer.Option(metavar="FILE", help="An importance matrix from llama-imatrix, as GGUF.")
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="TEXT-FILE", help="Calibrate on this text. For w4, the model writes its own too."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Make a smaller, less exact w4 file in about a tenth of the time.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write this file, not to dspark's store.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="MODEL", help="The target of a draft.")] = None,
    base: BaseOption = None,
) -> None:
    """Quantize a target or a draft to w4, or to one of llama.cpp's types. Prints the file's path."""
    from dspark.convert.conversion import check_output
    from dspark.convert.quantize.recipe import Recipe
    from dspark.runtime.measure.calibration import write_passages

    recipe = Recipe.read(file_type, imatrix, calibrate, quick)
    found = find_model(model, unquantized=True, base=None if target else base)
    source, its_target = found.source, find_model(target, base=base).source if target else found.target

    if output:
        check_output(output)
        quantize_to(source, output, recipe, its_target, REPORTER, write_passages)
    print(output or stored_quantized(source, recipe, its_target, REPORTER, rereads=True, write_passages=write_passages))
