"""Reads CSV as spreadsheet programs save it. The first row shows which separator the file has."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from dspark.runtime.errors import DsparkError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
"""For a file of one column, whose commas a spreadsheet leaves unquoted if its own separator is the semicolon."""
SEPARATOR_LINE = re.compile(r"sep=(.)\n")
"""Excel reads this first line as the name of the separator."""


class CsvReader:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        filled = ((at, line) for at, line in enumerate(file) if line.strip(SEPARATORS + ' "\n'))
        self._skipped, first = next(filled, (0, ""))
        if named := SEPARATOR_LINE.fullmatch(first):
            found, self._skipped, lines = [named[1]], self._skipped + 1, iter(file)
        else:
            unquoted = re.sub(r'"[^"]*"', "", first)
            choices = "\t" if path.suffix.lower() == ".tsv" and "\t" in unquoted else SEPARATORS
            found = sorted(filter(unquoted.count, choices), key=unquoted.count, reverse=True)
            lines = itertools.chain([first], file)
        self.separator = found[0] if found else ","
        self.is_separator_clear = len(found) == 1

        csv.field_size_limit(2**31 - 1)
        delimiter = found[0] if found else NO_SEPARATOR
        # Spaces after a separator are part of the cell, unless the header has them too.
        self._reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its first line. Empty rows, and empty cells on the right, are left out."""
        line = self._skipped + 1
        try:
            for cells in self._reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield line, cells
                line = self._skipped + self._reader.line_num + 1
        except csv.Error as error:
            raise DsparkError(
                f"{self._path}, line {line}: the quotes of a cell do not match ({error}).",
                'Put the whole cell in double quotes, and write each quote inside it as "".',
            ) from error
