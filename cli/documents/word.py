"""A Word document as Markdown."""

from pathlib import Path

import mammoth

from dspark.cli.documents.archives import check_archive
from dspark.cli.documents.html import markdown_of
from dspark.runtime.console import REPORTER

WITH_COMMENTS = "comment-reference => sup"


def read_word(path: Path) -> str:
    check_archive(path)
    without_pixels = mammoth.images.img_element(lambda image: {})
    with path.open("rb") as file:
        result = mammoth.convert_to_html(file, style_map=WITH_COMMENTS, convert_image=without_pixels)
    if any("oMath" in warning.message for warning in result.messages):
        REPORTER.note(f"Warning: {path} has equations, which are not read. Save it as PDF to include them.")
    return markdown_of(result.value)
