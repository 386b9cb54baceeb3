"""GGUF files for sources: fetched and converted on first use, then kept under the home."""

from contextlib import nullcontext
from pathlib import Path

from dspark.cli.console import REPORTER
from dspark.cli.sources import Source, gguf_path
from dspark.runtime import paths
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.header import FORMAT_VERSION


def convert_to(source: Source, output: Path, file_type: str | None, head: str | None, target: Source | None) -> None:
    from dspark.convert.conversion import convert

    with source.opened() as folder, target.opened() if target else nullcontext() as target_path:
        convert(folder, output, file_type, head, target_path, source.origin, REPORTER)


def stored_gguf(
    source: Source, file_type: str | None = None, head: str | None = None, target: Source | None = None
) -> Path:
    """`target` is given for a draft."""
    if ready := gguf_path(source):
        return ready

    key = short_hash(source.key(), target and target.key(), file_type, head, FORMAT_VERSION)
    output = paths.stored("models") / ("-".join(filter(None, (source.name[:80], file_type, key))) + ".gguf")
    if not output.is_file():
        with exclusive(paths.stored("locks") / f"{key}.lock", REPORTER, f"converting {source.name}"):
            if not output.is_file():
                convert_to(source, output, file_type, head, target)
    return output
