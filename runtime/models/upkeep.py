"""Makes a file of the store when it is missing, and again when it is damaged or the converter has improved."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive
from dspark.runtime.modelfile.draft_match import is_dspark_draft
from dspark.runtime.modelfile.header import is_gguf, read_header
from dspark.runtime.models.checksums import checksum_path, is_intact, record_checksum
from dspark.runtime.models.resolve import Source
from dspark.runtime.progress import Reporter


class DamagedFile(DsparkError):
    """A stored file is damaged, and could not be made again."""


def ensure_stored(
    output: Path, make: Callable[[], None], sources: Sequence[Source], reporter: Reporter, rereads: bool = False
) -> Path:
    """`make` writes `output` whole, from `sources`. With `rereads`, a stored file's every byte is checked."""

    def is_sound() -> bool:
        return output.is_file() and is_intact(output, rereads)

    if is_sound():
        if _is_outdated(output, sources[0]):
            _convert_again(output, make, sources, reporter)
        return output

    with _lock(output, sources[0], reporter):
        if is_sound():  # another process has made it
            return output
        is_damaged = output.is_file()
        if is_damaged:
            reporter.note(f"{output} is damaged. Making it again.")
            if not output.is_symlink() and not is_gguf(output):
                output.unlink()  # conversion replaces nothing but a GGUF file
        try:
            _make(output, make)
        except DsparkError as error:
            if is_damaged:
                raise DamagedFile(
                    f"{output} is damaged, and cannot be made again. {error.cause}", error.remedy
                ) from error
            raise
    return output


def require_intact(path: Path) -> Path:
    """Refuses a damaged file of the store that was named by its path, as a path does not say how to make it again."""
    if path.parent == paths.home() / "models" and checksum_path(path).exists() and not is_intact(path):
        raise DamagedFile(f"{path} is damaged.", "Repeat the dspark convert or dspark quantize command that made it.")
    return path


def _lock(output: Path, source: Source, reporter: Reporter) -> AbstractContextManager[None]:
    key = output.stem.rpartition("-")[2]
    return exclusive(paths.stored("locks") / f"{key}.lock", reporter, f"converting {source.name}")


def _make(output: Path, make: Callable[[], None]) -> None:
    paths.stored("models")
    make()
    if output.is_file():
        record_checksum(output)


def _is_outdated(output: Path, source: Source) -> bool:
    from dspark.convert.versions import VERSION_KEY, converter_version

    if source.is_gguf and "-portable-" not in output.name:  # such a copy is ours, though its source is a GGUF file
        return False
    header = read_header(output, brief=True)
    current = converter_version(is_dspark_draft(header), header.fields.get("dspark.type"))
    return bool(header.fields.get(VERSION_KEY, 1) < current)


def _convert_again(output: Path, make: Callable[[], None], sources: Sequence[Source], reporter: Reporter) -> None:
    """The old file still runs, so this starts no download, and no failure stops the command."""
    outdated = f"{sources[0].name} was converted by an earlier dspark"
    try:
        if absent := [source for source in sources if not source.is_at_hand()]:
            commands = " and ".join(f"dspark fetch {source.argument}" for source in absent)
            reporter.note(f"{outdated}, and runs as it is. To have it converted again, run {commands}")
            return
        with _lock(output, sources[0], reporter):
            if _is_outdated(output, sources[0]):
                reporter.note(f"{outdated}. Converting it again, once.")
                _make(output, make)
    except (DsparkError, OSError) as error:
        reporter.note(f"Warning: {outdated}, and runs as it is, because converting it again failed: {error}")
