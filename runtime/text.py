"""Text as people save it: UTF-8, or the UTF-16 and UTF-32 of Windows tools, with or without a byte-order mark."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dspark.runtime.errors import DsparkError


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Gives every kind of line end as a newline. A pipe will do."""
    with path.open("rb") as file:
        try:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
        except UnicodeError as error:
            raise _not_text(path) from error


def read_text(path: Path, limit: int = -1) -> str:
    """Up to `limit` characters."""
    with open_text(path) as file:
        if "\0" in (text := file.read(limit)):
            raise _not_text(path)
    return text


def _not_text(path: Path) -> DsparkError:
    remedy = 'In Excel, save it as "CSV UTF-8".' if path.suffix.lower() == ".csv" else "Save it as UTF-8."
    return DsparkError(f"{path} is not text in UTF-8 or UTF-16.", remedy)
