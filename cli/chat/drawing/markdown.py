"""Lays out Markdown one source line at a time, so that a finished row never changes and a reply can scroll away.

rich's own Markdown class needs the whole text, and drops what it takes for HTML, such as `List<String>`.
"""

import re
from contextlib import suppress

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich import box
from rich.console import Console, JustifyMethod
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from dspark.cli.chat.drawing.inline import styled

MARGIN = re.compile(r"(?P<quotes>(?: *>(?: |$))*)(?P<indent> *)(?P<marker>(?:[-*+]|\d{1,9}[.)]) +)?")
WORD = re.compile(r"[^\W\d_]{3}|[^\W\d\0-\u2e7f]")
"""Three letters, or one character of Chinese, Japanese or Korean."""
FENCE = re.compile(r"(`{3,}(?!.*`)|~{3,}(?= *[\w+#-]* *$)) *([\w+#-]*)")
HEADING = re.compile(r"(#{1,6}) +(.*)")
RULE = re.compile(r" *([-*_])(?: *\1){2,} *")
TABLE_ROW = re.compile(r" *\|")
ALIGNMENT = re.compile(r"(:?)-+(:?)")
JUSTIFY: dict[tuple[str, ...], JustifyMethod] = {(":", ":"): "center", ("", ":"): "right"}

CODE_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own palette, which suits its background
CODE_CONTEXT_LINES = 100
NARROWEST_COLUMN = 8


class PlainLayout:
    """Turns source lines into rows that fit the screen."""

    def __init__(self, console: Console, style: str = "") -> None:
        self.console = console
        self.style = style

    def add(self, line: str) -> list[Text]:
        """Takes a complete line, and returns the rows that are now final."""
        return self._wrapped(Text(line, self.style))

    def preview(self, line: str) -> list[Text]:
        """The rows that may still change, with this unfinished line last."""
        return self._wrapped(Text(line, self.style)) if line else []

    def end(self) -> list[Text]:
        """The rows that were held back."""
        return []

    @property
    def width(self) -> int:
        # The spare column absorbs an emoji that the terminal draws wider than rich expects.
        return max(2, self.console.width - 1)

    def _wrapped(self, text: Text, first: str = "", later: str = "") -> list[Text]:
        """`first` and `later` are margins of equal width."""
        if len(first) > self.width // 2:
            text, first, later = Text(first) + text, "", ""
        rows = text.wrap(self.console, self.width - len(first), overflow="fold")
        return [Text(later if number else first) + row for number, row in enumerate(rows)]


class CodeBlock:
    def __init__(self, fence: str, language: str) -> None:
        self.fence = fence
        self.lexer: Lexer | None = None
        with suppress(ClassNotFound):
            self.lexer = get_lexer_by_name(language, stripnl=False)
        self.unclosed: list[str] = []
        """The lines of a string or comment that is still open. The next line's colours depend only on these."""

    def ends_at(self, line: str) -> bool:
        return bool(re.fullmatch(f"[ >]*{self.fence}{self.fence[0]}* *", line))

    def highlight(self, line: str, is_complete: bool) -> Text:
        text = Text(line)
        if not self.lexer:
            return text
        before = "".join(f"{earlier}\n" for earlier in self.unclosed)
        goes_on = False
        # Many lexers know a block comment only once it is closed.
        for index, kind, value in self.lexer.get_tokens_unprocessed(f"{before}{line}\n*/\n"):
            start, end = index - len(before), index - len(before) + len(value)
            if start <= len(line) and end > 0:
                text.stylize(CODE_THEME.get_style_for_token(kind), max(start, 0), end)
                goes_on = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
        if is_complete:
            self.unclosed = [*self.unclosed, line] if goes_on and len(self.unclosed) < CODE_CONTEXT_LINES else []
        return text


class MarkdownLayout(PlainLayout):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self.code: CodeBlock | None = None
        self.in_list = False
        self.table: list[str] = []
        """The lines of a table. They are held until it ends, since a later row can widen a column."""
        self.table_preview: list[Text] = []

    def add(self, line: str) -> list[Text]:
        if self.code and self.code.ends_at(line):
            self.code = None
            return []
        if self.code:
            return self._wrapped(self.code.highlight(line, is_complete=True))
        if TABLE_ROW.match(line):
            self.table.append(line)
            self.table_preview = []
            return []

        rows = self.end()
        margin = _margin(line)
        if margin["marker"] or line[:1].strip():
            self.in_list = bool(margin["marker"])
        if fence := FENCE.match(line, margin.end()):
            self.code = CodeBlock(fence[1], fence[2])
            label = line[: margin.end()] + line[fence.end(1) :]
            return rows + (self._wrapped(Text(label, "dim")) if label.strip() else [])
        return rows + self._prose(line)

    def preview(self, line: str) -> list[Text]:
        if self.table and not self.table_preview:
            self.table_preview = self._table(self.table[:2] + self.table[2:][-self.console.height :])
        if not line.strip("`~ "):  # perhaps a fence
            return self.table_preview
        if self.code:
            return self._wrapped(self.code.highlight(line, is_complete=False))
        return self.table_preview + self._prose(line)

    def end(self) -> list[Text]:
        rows = self._table(self.table) if self.table else []
        self.table, self.table_preview = [], []
        return rows

    def _prose(self, line: str) -> list[Text]:
        if RULE.fullmatch(line):
            return [Text("─" * self.width, "dim")]
        margin = _margin(line)
        marker, content = margin["marker"] or "", line[margin.end() :]
        if len(margin["indent"]) >= 4 and not marker and not self.in_list:
            return self._wrapped(Text(line))  # code without a fence

        text = styled(heading[2] if (heading := HEADING.fullmatch(content)) else content)
        if heading:
            text.stylize("bold underline" if len(heading[1]) <= 2 else "bold")
        left = "│ " * margin["quotes"].count(">") + margin["indent"]
        bullet = re.sub(r"[-*]", "•", marker)  # "+" is far more often a sum's or a diff's than a bullet
        if _is_formula(content):  # so what begins the line may be an operator
            left, bullet = margin["quotes"] + margin["indent"], marker
        return self._wrapped(text, left + bullet, left + " " * len(marker))

    def _table(self, lines: list[str]) -> list[Text]:
        """A ragged table, or one that cannot fit, is shown as it was written."""
        header, *cells = map(_cells, lines)
        alignments = [found for cell in cells[0] if (found := ALIGNMENT.fullmatch(cell))] if cells else []
        is_ragged = {len(alignments), *map(len, cells)} != {len(header)}
        if is_ragged or len(header) * NARROWEST_COLUMN > self.width:
            return [row for line in lines for row in self._wrapped(styled(line))]

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title, alignment in zip(header, alignments, strict=True):
            table.add_column(styled(title), justify=JUSTIFY.get(alignment.groups(), "left"), overflow="fold")
        for row in cells[1:]:
            table.add_row(*map(styled, row))
        rendered = self.console.render_lines(table, self.console.options.update_width(self.width), pad=False)
        return [Text.assemble(*((part.text, part.style or "") for part in row)) for row in rendered]


def _is_formula(text: str) -> bool:
    if WORD.search(text):
        return bool(re.match(r"\(?[\d.]+\w?([*/^+=]| [*/^+=] )", text))
    return bool(re.search(r"\d| [-+*/=<>] ", text))


def _margin(line: str) -> re.Match[str]:
    margin = MARGIN.match(line)
    assert margin  # each part is optional
    return margin


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]
