"""The text of a PDF, page by page."""

import logging
from collections.abc import Iterator
from pathlib import Path

from pypdf import PageObject, PdfReader
from pypdf.errors import LimitReachedError
from pypdf.generic import DictionaryObject, StreamObject

from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge, EncryptedDocument
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it logs each flaw that it repairs


def read_pdf(path: Path) -> str:
    with path.open("rb") as file:
        reader = PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):  # one that only forbids editing opens without a password
            raise EncryptedDocument(path)
        try:
            _check_size(path, reader)
            texts = [page.extract_text().strip() for page in reader.pages]
        except LimitReachedError as error:
            raise DocumentTooLarge(path) from error
        if not any(texts):
            raise DsparkError(
                f"{path} has no text: its pages are scanned images, or blank.",
                "Add text to it with an OCR program, such as OCRmyPDF.",
            )
        pages = list(enumerate(zip(reader.pages, texts, strict=True), 1))
        if scanned := [str(number) for number, (page, text) in pages if not text and len(page.images)]:
            REPORTER.note(f"Warning: {path} has pages that are only images, and are not read: {', '.join(scanned)}.")
        parts = [f"[Page {number}]\n{text or '(no text)'}" for number, (_, text) in pages] if pages[1:] else texts
        return "\n\n".join([*parts, _filled_fields(reader)])


def _check_size(path: Path, reader: PdfReader) -> None:
    """Unpacking is quick and extracting is slow, so all pages are measured first."""
    unpacked = 0
    for page in reader.pages:
        for content in _contents(page):
            if (unpacked := unpacked + len(content.get_data())) > UNPACKED_BYTES:
                raise DocumentTooLarge(path)


def _contents(page: PageObject) -> Iterator[StreamObject]:
    """The page's drawing instructions, and those of the forms that it can draw."""
    if (own := page.get_contents()) is not None:
        yield own
    holders: list[DictionaryObject] = [page]
    seen = set()
    while holders:
        resources = _entry(holders.pop(), "/Resources")
        for drawn in (each.get_object() for each in _entry(resources, "/XObject").values()):
            if isinstance(drawn, StreamObject) and drawn.get("/Subtype") == "/Form" and id(drawn) not in seen:
                seen.add(id(drawn))
                holders.append(drawn)
                yield drawn


def _entry(holder: DictionaryObject, key: str) -> DictionaryObject:
    value = holder[key] if key in holder else None  # noqa: SIM401, as only [] follows a reference
    return value if isinstance(value, DictionaryObject) else DictionaryObject()


def _filled_fields(reader: PdfReader) -> str:
    """What was typed into a form is not part of any page's text."""
    values = {name: field.value for name, field in (reader.get_fields() or {}).items() if field.get("/FT") != "/Sig"}
    lines = [f"{name}: {str(value).removeprefix('/')}" for name, value in values.items() if value]
    return "\n".join(["[Form fields]", *lines]) if lines else ""
