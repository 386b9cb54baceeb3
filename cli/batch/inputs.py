"""The rows of a CSV file, a JSONL file or a folder, one at a time."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dspark.cli.documents.csv_reader import CsvReader
from dspark.cli.documents.finding import find_files
from dspark.cli.documents.reading import read_document
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.schemas import parse_json
from dspark.runtime.text import open_text

CSV_SUFFIXES = (".csv", ".tsv")
JSONL_SUFFIXES = (".jsonl", ".ndjson")
FILE, TEXT = "file", "text"


class Row(NamedTuple):
    cells: dict[str, Any]
    fault: str | None = None
    """Why it cannot be answered."""
    stamp: str = ""
    """Changes with what the prompt takes from elsewhere than the cells."""


class Input(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(os.path.expanduser(name))
        self.columns: list[str] = []
        """Complete once the rows have been read, like the two fields below."""
        self.separator = ","
        self.has_mark = False
        """Whether the file starts with a byte-order mark, without which Excel misreads UTF-8."""

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @property
    def template_columns(self) -> list[str]:
        return self.columns

    def template_cells(self, row: Row) -> dict[str, Any]:
        return row.cells


class CsvInput(Input):
    def rows(self) -> Iterator[Row]:
        with open_text(self.path) as file:
            reader = CsvReader(self.path, file)
            self.separator, self.has_mark = reader.separator, file.encoding != "utf-8"
            for line, cells in reader.rows():
                if not self.columns:
                    self.columns = self._header(cells)
                    continue
                width = len(self.columns)
                fault = (
                    f"Line {line} has {len(cells)} cells, and the header has {width}. "
                    f"Put a cell that holds {self.separator!r} in double quotes."
                )
                padded = dict(zip(self.columns, cells + [""] * width, strict=False))
                yield Row(padded, fault if len(cells) > width else None)

    def _header(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DsparkError(
                f"{self.name} has two columns {f'named {repeated[0]}' if repeated[0] else 'without a name'}.",
                "Give each column a name of its own in the first row.",
            )
        return names


class JsonlInput(Input):
    def rows(self) -> Iterator[Row]:
        columns: dict[str, None] = {}
        first_fault = None
        with open_text(self.path) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    row = self._row(number, line)
                    columns |= dict.fromkeys(row.cells)
                    first_fault = first_fault or row.fault
                    yield row
        if first_fault and not columns:
            raise DsparkError(f"{self.name}: {first_fault}", 'Write one object on each line, as in {"text": "Hello"}.')
        self.columns = list(columns)

    @staticmethod
    def _row(number: int, line: str) -> Row:
        try:
            cells = parse_json(line)
        except ValueError as error:
            return Row({}, f"Line {number} is not JSON: {getattr(error, 'msg', error)}.")
        return Row(cells) if isinstance(cells, dict) else Row({}, f"Line {number} is not a JSON object.")


class FolderInput(Input):
    """A row for each file. Its text is read only when its turn comes, and stays out of the output."""

    def __init__(self, name: str, output: Path) -> None:
        super().__init__(name)
        self.columns, self._output = [FILE], output.resolve()

    def rows(self) -> Iterator[Row]:
        found = find_files(self.name)
        if found.note:
            REPORTER.note(found.note)
        for path in found.files:
            if path.resolve() != self._output:
                status = path.stat()
                yield Row({FILE: str(path)}, stamp=f"{status.st_size} {status.st_mtime_ns}")

    @property
    def template_columns(self) -> list[str]:
        return [FILE, TEXT]

    def template_cells(self, row: Row) -> dict[str, Any]:
        return row.cells | {TEXT: read_document(Path(row.cells[FILE]))}


def open_input(name: str, output: Path) -> Input:
    path = Path(os.path.expanduser(name))
    if path.is_dir() or not path.exists():  # or a wildcard
        return FolderInput(name, output)
    if output.exists() and output.samefile(path):
        raise DsparkError(f"{name} is both the input and the output.", "Name another file after -o.")
    if path.suffix.lower() in CSV_SUFFIXES:
        return CsvInput(name)
    if path.suffix.lower() in JSONL_SUFFIXES:
        return JsonlInput(name)
    raise DsparkError(
        f"{name} is not a folder, and its name does not end in .csv, .tsv or .jsonl.",
        "Save the rows as CSV or JSONL. For documents, name their folder, or a wildcard in quotes.",
    )
