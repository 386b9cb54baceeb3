"""A workbook as one comma-separated table for each sheet."""

import datetime
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dspark.cli.documents.archives import check_archive
from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge, EncryptedDocument
from dspark.cli.documents.tables import table_text

Sheet = tuple[str, Iterable[list[str]]]


def read_xlsx(path: Path) -> str:
    """calamine reads this format too, but shows neither formulas nor how a number is formatted."""
    from openpyxl import load_workbook

    check_archive(path)
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # about what saving it again would lose
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        return _workbook_text(
            path, ((sheet.title, _xlsx_rows(sheet, formulas[sheet.title])) for sheet in values.worksheets)
        )


def read_other_workbook(path: Path) -> str:
    from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum

    if path.suffix.lower() != ".xls":
        check_archive(path)
    elif path.stat().st_size > UNPACKED_BYTES:
        raise DocumentTooLarge(path)

    def rows(name: str) -> Iterator[list[str]]:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        for row in sheet.iter_rows(preserve_errors=True) if sheet.height else ():
            yield [_shown(getattr(cell, "value", cell)) for cell in row]  # an error's value is its name

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            return _workbook_text(path, ((name, rows(name)) for name in names))
    except PasswordError as error:
        raise EncryptedDocument(path) from error


def _workbook_text(path: Path, sheets: Iterable[Sheet]) -> str:
    parts = []
    for name, rows in sheets:
        if text := table_text(path, rows):
            parts.append(f"[Sheet: {name}]\n{text}")
        if sum(map(len, parts)) > UNPACKED_BYTES:
            raise DocumentTooLarge(path)
    return "\n".join(parts)


def _xlsx_rows(values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs store too small a size, which would cut the sheet
    for cells, sources in zip(values.iter_rows(), formulas.iter_rows(values_only=True), strict=True):
        yield [_xlsx_cell(cell, source) for cell, source in zip(cells, sources, strict=True)]


def _xlsx_cell(cell: Any, source: Any) -> str:
    if cell.value is None:
        # A formula has no result until a spreadsheet program has saved the file. The type "str" marks an empty result.
        return "" if source is None or cell.data_type == "str" else str(getattr(source, "text", source))
    if type(cell.value) in (int, float):
        if cell.number_format.endswith("0%"):
            return f"{_shown(cell.value * 100)}%"
        if re.fullmatch("00+", cell.number_format):  # a postcode's leading zeros
            return _shown(cell.value).zfill(len(cell.number_format))
    return _shown(cell.value)


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that spreadsheets keep
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
