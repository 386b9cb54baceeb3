"""Writes a table for the model in one form, comma-separated, however it was saved."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from dspark.cli.documents.csv_reader import CsvReader
from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge
from dspark.cli.documents.reading import read_plain
from dspark.runtime.errors import DsparkError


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
    reader = CsvReader(path, io.StringIO(text))
    try:
        rows = [cells for _, cells in reader.rows()]
    except DsparkError:
        return text
    is_table = reader.is_separator_clear and rows and all(len(row) <= len(rows[0]) for row in rows)
    return table_text(path, rows) if is_table else text
