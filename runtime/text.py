"""Text as people save it."""

import io
import json
from pathlib import Path

from dspark.runtime.errors import DsparkError


def read_text(path: Path, limit: int = -1) -> str:
    """Up to `limit` characters of a file in UTF-8, UTF-16 or UTF-32, with any line ends. A pipe will do."""
    with path.open("rb") as file:
        try:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])).read(limit)
        except UnicodeError as error:
            raise DsparkError(f"{path} is not text in UTF-8 or UTF-16.", "Save it as UTF-8.") from error
    if "\0" in text:
        raise DsparkError(f"{path} is not text in UTF-8 or UTF-16.", "Save it as UTF-8.")
    return text
