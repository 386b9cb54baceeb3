"""Tells whether a file in the store is still as it was written, without reading it at every start."""

import math
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.records import read_record, write_record

RECORD_VERSION = 1


@dataclass(frozen=True)
class Checksum:
    size: int
    mtime_ns: int
    crc32: int
    """It is for accidents, and several times quicker than a cryptographic hash."""


def checksum_path(file: Path) -> Path:
    return paths.home() / "checksums" / f"{file.stem}.json"


def is_recorded(file: Path) -> bool:
    return read_record(checksum_path(file), Checksum, RECORD_VERSION) is not None


def record_checksum(file: Path) -> None:
    _write(file, _measure(file))


def is_intact(file: Path, rereads: bool = False) -> bool:
    """Reads the contents only if the file's time has changed, or with `rereads`."""
    known, status = read_record(checksum_path(file), Checksum, RECORD_VERSION), file.stat()
    if known and not rereads and (known.size, known.mtime_ns) == (status.st_size, status.st_mtime_ns):
        return True
    if not has_full_length(file):
        return False
    found = _measure(file)
    if known and known.crc32 != found.crc32:
        return False
    _write(file, found)
    return True


def has_full_length(file: Path) -> bool:
    """A file from an earlier release has no record, and must reach the end of its last tensor."""
    if known := read_record(checksum_path(file), Checksum, RECORD_VERSION):
        return known.size == file.stat().st_size
    from dspark.convert.encodings import BY_ID

    try:
        last = max(read_header(file).tensors.values(), key=lambda tensor: tensor.offset)
    except (DsparkError, ValueError):
        return False
    n_bytes = BY_ID[last.type_id].row_bytes(math.prod(last.shape)) if last.type_id in BY_ID else 1
    return last.offset + n_bytes <= file.stat().st_size


def _measure(file: Path) -> Checksum:
    status, crc32 = file.stat(), 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            crc32 = zlib.crc32(block, crc32)
    return Checksum(status.st_size, status.st_mtime_ns, crc32)


def _write(file: Path, checksum: Checksum) -> None:
    with suppress(DsparkError):  # a read-only home must still run its models
        write_record(paths.stored("checksums") / checksum_path(file).name, checksum, RECORD_VERSION)
