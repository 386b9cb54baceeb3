"""GGUF files for sources: fetched and converted on first use, then kept under the home."""

import re
from contextlib import nullcontext, suppress
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.modelfile.header import FORMAT_VERSION, OUR_TYPE_IDS, read_header
from dspark.runtime.models.resolve import LocalSource, Source, gguf_path
from dspark.runtime.progress import SILENT, Reporter


def convert_to(
    source: Source,
    output: Path,
    file_type: str | None,
    head: str | None,
    target: Source | None,
    reporter: Reporter = SILENT,
) -> None:
    with source.opened(reporter) as folder:
        _convert(source, folder, output, file_type, head, target, reporter)


def _convert(
    source: Source,
    folder: Path,
    output: Path,
    file_type: str | None,
    head: str | None,
    target: Source | None,
    reporter: Reporter,
) -> None:
    from dspark.convert.conversion import convert

    with target.opened(reporter) if target else nullcontext() as target_path:
        convert(folder, output, file_type, head, target_path, source.origin, reporter)


def stored_gguf(
    source: Source,
    file_type: str | None = None,
    head: str | None = None,
    target: Source | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """`target` is given for a draft. A source's default type has one file, whether or not `file_type` names it."""
    if source.is_gguf:
        return gguf_path(source) or _linked(source, reporter)

    default, output = (_place(source, kind, head, target) for kind in (None, file_type))
    if file_type and _stored_type(default) == file_type:
        return default
    if output.is_file():
        return output

    from dspark.convert.checkpoint import Checkpoint
    from dspark.convert.conversion import default_type

    with source.opened(reporter) as folder:
        if file_type and file_type == default_type(Checkpoint(folder)):
            output = default
        with exclusive(_lock_for(output), reporter, f"converting {source.name}"):
            if not output.is_file():
                _convert(source, folder, output, file_type, head, target, reporter)
    return output


def has_our_types(path: Path) -> bool:
    return any(tensor.type_id in OUR_TYPE_IDS for tensor in read_header(path).tensors.values())


def portable_gguf(path: Path, reporter: Reporter = SILENT) -> Path:
    """The same weights for a backend without our kernels: the file itself, or an exact copy in the store."""
    source = LocalSource(re.sub(r"-[0-9a-f]{12}$", "", path.stem), path)
    output = _place(source, "portable")
    if not output.is_file():
        if not has_our_types(path):
            return path
        from dspark.convert.portable import write_portable

        with exclusive(_lock_for(output), reporter, f"converting {source.name}"):
            if not output.is_file():
                write_portable(path, output, reporter)
    return output


def _lock_for(output: Path) -> Path:
    return paths.stored("locks") / f"{output.stem.rpartition('-')[2]}.lock"


def _place(source: Source, file_type: str | None = None, head: str | None = None, target: Source | None = None) -> Path:
    key = short_hash(source.key(), target and target.key(), file_type, head, FORMAT_VERSION)
    return paths.stored("models") / ("-".join(filter(None, (source.name[:80], file_type, key))) + ".gguf")


def _stored_type(path: Path) -> object:
    with suppress(OSError, DsparkError):
        return read_header(path, brief=True).fields.get("dspark.type")
    return None


def _linked(source: Source, reporter: Reporter) -> Path:
    """A link into the Hub cache, made once the file is verified, so that later starts do not hash it again."""
    link = _place(source)
    if link.is_file():
        return link
    with source.opened(reporter) as file:
        with suppress(OSError):  # Windows allows links only in developer mode
            link.unlink(missing_ok=True)
            link.symlink_to(file.absolute())
        return link if link.is_file() else file
