"""Writes each row with its answer, as CSV or JSONL."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from dspark.cli.batch.answers import ERROR, Answer
from dspark.cli.batch.inputs import CSV_SUFFIXES, JSONL_SUFFIXES, Input, Row
from dspark.cli.batch.template import cell_text
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError

FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in CSV_SUFFIXES + JSONL_SUFFIXES or path.is_dir():
        raise DsparkError(f"{path} cannot be the output.", "Name a file that ends in .csv, .tsv or .jsonl.")
    if not path.parent.is_dir():
        raise DsparkError(f"There is no folder {path.parent} for the output.", "Make it first.")


def as_text(cell: str) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe, and does not run it."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def added_columns(fields: list[str], source: Input) -> list[str]:
    """The names of the answer's columns and then of the error's, none of which the input has."""
    names: list[str] = []
    for wanted in (*fields, ERROR):
        choices = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        names.append(next(name for name in choices if name not in source.columns and name not in names))
        if names[-1] != wanted:
            REPORTER.note(f"There is already a column {wanted}, so the new one is {names[-1]}.")
    return names


class JsonlOutput:
    def __init__(self, file: TextIO, fields: list[str], added: list[str]) -> None:
        self._file = file
        self._names, self._error = dict(zip(fields, added, strict=False)), added[-1]

    def write(self, row: Row, answer: Answer) -> None:
        values = {name: answer.values.get(field) for field, name in self._names.items()}
        self._write_cells(row.cells | values | ({self._error: answer.error} if answer.error else {}))

    def _write_cells(self, cells: dict[str, Any]) -> None:
        # Some readers end a line at these three, which JSON allows in a string.
        line = re.sub(
            "[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(cells, ensure_ascii=False)
        )
        self._file.write(line + "\n")


class CsvOutput(JsonlOutput):
    """Saved as the input was, so that the same spreadsheet program opens it."""

    def __init__(self, file: TextIO, fields: list[str], added: list[str], source: Input, separator: str) -> None:
        super().__init__(file, fields, added)
        self._columns, self._writer = [*source.columns, *added], csv.writer(file, delimiter=separator)
        if source.has_mark:
            file.write(codecs.BOM_UTF8.decode())
        self._write_texts(self._columns)

    def _write_cells(self, cells: dict[str, Any]) -> None:
        self._write_texts(cell_text(cells.get(name)) for name in self._columns)

    def _write_texts(self, texts: Iterable[str]) -> None:
        self._writer.writerow(map(as_text, texts))


def start_output(path: Path, file: TextIO, fields: list[str], source: Input) -> JsonlOutput:
    added, suffix = added_columns(fields, source), path.suffix.lower()
    if suffix in JSONL_SUFFIXES:
        return JsonlOutput(file, fields, added)
    separator = "\t" if suffix == ".tsv" else source.separator.replace("\t", ",")
    return CsvOutput(file, fields, added, source, separator)
