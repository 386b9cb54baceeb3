"""quantize."""

from pathlib import Path

import click

from dspark.cli import options
from dspark.runtime.console import REPORTER
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import quantize_to, stored_quantized


@click.command(cls=options.FilesCommand)
@options.model_argument("A pinned name, a Hub repository, a folder or a 16-bit GGUF file.", required=True)
@click.option(
    "--type",
    "file_type",
    metavar="TYPE",
    required=True,
    help="w4 for dspark's kernels, or a llama.cpp type such as q4_k_m.",
)
@click.option("--imatrix", type=options.PATH, metavar="FILE", help="An importance matrix from llama-imatrix, as GGUF.")
@click.option(
    "--calibrate",
    type=options.PATH,
    metavar="TEXT-FILE",
    help="Measure importance on this text. Default for w4: a built-in text.",
)
@click.option("--output", "-o", type=options.PATH, metavar="FILE", help="Write this file, not to dspark's store.")
@options.model_option("--target", help="The target of a draft.")
@options.setting_option("base")
def quantize(
    model: str,
    file_type: str,
    imatrix: Path | None,
    calibrate: Path | None,
    output: Path | None,
    target: str | None,
    base: str | None,
) -> None:
    """Quantize a target or a draft to w4, or to one of llama.cpp's types. Prints the file's path."""
    from dspark.convert.conversion import check_output
    from dspark.convert.quantize.recipe import Recipe

    recipe = Recipe.read(file_type, imatrix, calibrate)
    found = find_model(model, unquantized=True, base=None if target else base)
    source, its_target = found.source, find_model(target, base=base).source if target else found.target

    if output:
        check_output(output)
        quantize_to(source, output, recipe, its_target, REPORTER)
    print(output or stored_quantized(source, recipe, its_target, REPORTER, rereads=True))
