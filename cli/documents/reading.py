"""Turns a file into text, by its format. Each format's library is imported only for a file of that format."""

import importlib
import re
from pathlib import Path

from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge, EmptyDocument
from dspark.runtime.errors import DsparkError
from dspark.runtime.text import decode_text, read_text

READERS = {
    ".pdf": "pdf:read_pdf",
    **dict.fromkeys((".docx", ".docm"), "word:read_word"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html:read_html"),
    **dict.fromkeys((".xlsx", ".xlsm"), "spreadsheets:read_xlsx"),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), "spreadsheets:read_other_workbook"),
    ".csv": "tables:read_csv",
}
HEAD_BYTES = 8192


def read_document(path: Path) -> str:
    """The whole text, without blank lines around it. A pipe will do, as plain text."""
    try:
        text = _read(path)
    except FileNotFoundError as error:
        raise DsparkError(f"There is no file at {path}.", "Check the path.") from error
    except OSError as error:
        raise DsparkError(f"Cannot read {path}: {error.strerror or error}.", "Check its permissions.") from error
    if not text.strip():
        raise EmptyDocument(path)
    return text.rstrip().lstrip("\n").encode(errors="replace").decode()  # a PDF can hold half a surrogate pair


def is_binary(path: Path) -> bool:
    """Whether a regular file is neither a document nor text. Text in an old encoding still counts as text."""
    if _reader_of(path):
        return False
    text = decode_text(_head(path), errors="replace")
    return "\0" in text or ("\ufffd" in text and bool(re.search(r"[\x01-\x06\x0e-\x19]", text)))


def is_blank(path: Path) -> bool:
    """Whether a regular file holds nothing, or only a little white space."""
    head = _head(path)
    return len(head) < HEAD_BYTES and not decode_text(head, errors="replace").strip()


def read_plain(path: Path) -> str:
    if len(text := read_text(path, UNPACKED_BYTES + 1)) > UNPACKED_BYTES:
        raise DocumentTooLarge(path)
    return text


def _read(path: Path) -> str:
    if not path.is_file():
        return read_plain(path)
    if is_blank(path):
        return ""
    if is_binary(path):
        raise DsparkError(
            f"{path} is not text, nor a document that dspark reads.",
            "Save it as PDF, Word (.docx), HTML, a spreadsheet or plain text. Models cannot read images.",
        )
    if not (reader := _reader_of(path)):
        return read_plain(path)
    module, function = reader.split(":")
    read = getattr(importlib.import_module(f"dspark.cli.documents.{module}"), function)
    try:
        return str(read(path))
    except (DsparkError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own, and a damaged file also brings out Python's
        raise DsparkError(
            f"{path} is damaged, or is not what its name says: {str(error).rstrip('.') or type(error).__name__}.",
            "Open it in the program that made it, and save it again.",
        ) from error


def _reader_of(path: Path) -> str | None:
    """A downloaded PDF often lacks its suffix."""
    return READERS.get(".pdf" if _head(path).startswith(b"%PDF-") else path.suffix.lower())


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
