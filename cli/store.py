"""GGUF files for sources: fetched and converted on first use, then kept under the home."""

from contextlib import nullcontext, suppress
from pathlib import Path

from dspark.cli.console import REPORTER
from dspark.cli.sources import Source, gguf_path
from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.header import FORMAT_VERSION, read_header


def convert_to(source: Source, output: Path, file_type: str | None, head: str | None, target: Source | None) -> None:
    with source.opened() as folder:
        _convert(source, folder, output, file_type, head, target)


def _convert(
    source: Source, folder: Path, output: Path, file_type: str | None, head: str | None, target: Source | None
) -> None:
    from dspark.convert.conversion import convert

    with target.opened() if target else nullcontext() as target_path:
        convert(folder, output, file_type, head, target_path, source.origin, REPORTER)


def stored_gguf(
    source: Source, file_type: str | None = None, head: str | None = None, target: Source | None = None
) -> Path:
    """`target` is given for a draft. A source's default type has one file, whether or not `file_type` names it."""
    if source.is_gguf:
        return gguf_path(source) or _linked(source)

    default, output = (_place(source, kind, head, target) for kind in (None, file_type))
    if file_type and _stored_type(default) == file_type:
        return default
    if output.is_file():
        return output

    from dspark.convert.checkpoint import Checkpoint
    from dspark.convert.conversion import default_type

    with source.opened() as folder:
        if file_type and file_type == default_type(Checkpoint(folder)):
            output = default
        key = output.stem.rpartition("-")[2]
        with exclusive(paths.stored("locks") / f"{key}.lock", REPORTER, f"converting {source.name}"):
            if not output.is_file():
                _convert(source, folder, output, file_type, head, target)
    return output


def _place(source: Source, file_type: str | None = None, head: str | None = None, target: Source | None = None) -> Path:
    key = short_hash(source.key(), target and target.key(), file_type, head, FORMAT_VERSION)
    return paths.stored("models") / ("-".join(filter(None, (source.name[:80], file_type, key))) + ".gguf")


def _stored_type(path: Path) -> object:
    with suppress(OSError, DsparkError):
        return read_header(path, brief=True).fields.get("dspark.type")
    return None


def _linked(source: Source) -> Path:
    """A link into the Hub cache, made once the file is verified, so that later starts do not hash it again."""
    link = _place(source)
    if link.is_file():
        return link
    with source.opened() as file:
        with suppress(OSError):  # Windows allows links only in developer mode
            link.unlink(missing_ok=True)
            link.symlink_to(file.absolute())
        return link if link.is_file() else file
