"""Writes a table for the model in one form, comma-separated, however it was saved."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge
from dspark.cli.documents.reading import read_plain

SEPARATOR_LINE = re.compile(r"sep=(.)\n")
"""Excel reads this first line as the name of the separator."""


def table_text(path: Path, rows: Iterable[list[str]]) -> str:
    """Leaves out empty rows, and the empty columns on the right."""
    kept, size = [], 0
    for row in rows:
        # Cells can share one stored text, so a table may be far larger than its file unpacks to.
        if (size := size + len(row) + sum(map(len, row))) > UNPACKED_BYTES:
            raise DocumentTooLarge(path)
        while row and not row[-1].strip():
            row.pop()
        if row:
            kept.append(row)
    width = max(map(len, kept), default=0)
    if width * len(kept) > UNPACKED_BYTES:
        raise DocumentTooLarge(path)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in kept)
    return text.getvalue()


def read_csv(path: Path) -> str:
    """A file whose separator or quoting is in doubt stays as it was written, so that no cell is misread."""
    text = read_plain(path)
    named = SEPARATOR_LINE.match(text)
    body, separators = (text[named.end() :], named[1]) if named else (text, ",;\t")
    tables = [_rows(body, separator) for separator in separators if separator in body]
    best, second, *_ = sorted([*tables, [], []], key=_regular_rows, reverse=True)
    is_clear = _regular_rows(best) > max(_regular_rows(second), len(best) / 2)
    return table_text(path, best) if is_clear else text


def _rows(text: str, separator: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(io.StringIO(text), delimiter=separator, strict=True) if row]
    except (csv.Error, ValueError):
        return []


def _regular_rows(rows: list[list[str]]) -> int:
    """How many rows agree on a number of columns, of two or more."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
