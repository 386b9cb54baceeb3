"""A web page as Markdown, which keeps its headings, lists, tables and links in far fewer tokens."""

import warnings
from pathlib import Path

from bs4 import BeautifulSoup, UnicodeDammit, UnusualUsageWarning
from markdownify import ATX, MarkdownConverter

from dspark.cli.documents.errors import UNPACKED_BYTES, DocumentTooLarge

BLOCKS = ("title", "header", "footer", "nav", "main", "aside", "address", "summary", "legend", "option", "center")
"""The converter does not know that these stand on lines of their own, and would join their words."""
CONVERTER = MarkdownConverter(
    heading_style=ATX,
    escape_asterisks=False,
    escape_underscores=False,
    table_infer_header=True,
    sub_symbol="<sub>",
    sup_symbol="<sup>",
)


def read_html(path: Path) -> str:
    if path.stat().st_size > UNPACKED_BYTES:
        raise DocumentTooLarge(path)
    return markdown_of(UnicodeDammit(path.read_bytes(), user_encodings=["utf-8"], is_html=True).unicode_markup or "")


def markdown_of(html: str) -> str:
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(html, "lxml")
    for image in page.find_all("img"):  # its address may be the whole picture
        image.replace_with(f"[Image: {image['alt']}]" if image.get("alt") else "")
    for block in page.find_all(BLOCKS):
        block.name = "div"
    return str(CONVERTER.convert_soup(page))
