"""Checks the zip archive that an office document is, before a library unpacks it."""

import zipfile
from pathlib import Path

from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge, EncryptedDocument

COMPOUND_FILE = bytes.fromhex("d0cf11e0")
ENCRYPTED_PART = "EncryptedPackage".encode("utf-16-le")
"""Office wraps an archive that has a password in a compound file, under this name."""
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif")


def check_archive(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(COMPOUND_FILE)) == COMPOUND_FILE and ENCRYPTED_PART in file.read(UNPACKED_BYTES):
            raise EncryptedDocument(path)
    with zipfile.ZipFile(path) as archive:
        if sum(map(_counted_bytes, archive.infolist())) > UNPACKED_BYTES:
            raise DocumentTooLarge(path)
        if name := archive.testzip():  # also a part that is larger than it claims
            raise zipfile.BadZipFile(f"its part {name} has a wrong checksum")


def _counted_bytes(part: zipfile.ZipInfo) -> int:
    """Photographs make an ordinary document large, so a picture counts only by how much unpacking adds to it."""
    is_picture = part.filename.lower().endswith(PICTURE_SUFFIXES)
    return max(0, part.file_size - part.compress_size) if is_picture else part.file_size
