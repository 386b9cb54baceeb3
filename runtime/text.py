"""Text as people save it: UTF-8, or the UTF-16 and UTF-32 of Windows tools, with or without a byte-order mark."""

import io
import json
from pathlib import Path

from dspark.runtime.errors import DsparkError


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path, limit: int = -1) -> str:
    """Up to `limit` characters, with every kind of line end as a newline. A pipe will do."""
    remedy = 'In Excel, save it as "CSV UTF-8".' if path.suffix.lower() == ".csv" else "Save it as UTF-8."
    not_text = DsparkError(f"{path} is not text in UTF-8 or UTF-16.", remedy)
    with path.open("rb") as file:
        try:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])).read(limit)
        except UnicodeError as error:
            raise not_text from error
    if "\0" in text:
        raise not_text
    return text
