"""The marks within a line of Markdown. They are read strictly, since each one that counts is a character not shown."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis, strikethrough
from rich.text import Text

MARK = re.compile(r"\*+|~~+")
OPENING, CLOSING = "([\"'`“‘«—–¿¡", ")]\"'`”’»—–.,;:!?-…"
"""The punctuation that may stand before emphasis, and after it."""
ADDRESS = re.compile(r"https?://|mailto:|www\.", re.IGNORECASE)
STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Or `handlers[0](event)` would be a link."""
        return bool(ADDRESS.match(url))

    def normalizeLink(self, url: str) -> str:
        return url


def _is_edge(neighbour: str, punctuation: str, mark: str) -> bool:
    """Whether a phrase can end here. Chinese has no spaces, but a single star between its words multiplies."""
    if neighbour.isspace() or neighbour in punctuation or (neighbour in "*~" and neighbour != mark[0]):
        return True
    return unicodedata.east_asian_width(neighbour) in "WF" and (len(mark) > 1 or not neighbour.isalnum())


def _read_mark(state: StateInline, silent: bool) -> bool:
    """Markdown also finds emphasis inside words and between underscores, which spoils 2*3*4 and __init__."""
    if not (found := MARK.match(state.src, state.pos, state.posMax)):
        return False
    mark, n_earlier = found[0], len(state.delimiters)
    if not (emphasis if mark[0] == "*" else strikethrough).tokenize(state, silent):
        return False
    before, after = state.src[found.start() - 1 : found.start()] or " ", state.src[found.end() :][:1] or " "
    may_follow = after.isalpha() or after in OPENING + "*~" if mark == "*" else after not in " ,)=/."
    for delimiter in state.delimiters[n_earlier:]:
        delimiter.open = may_follow and _is_edge(before, OPENING, mark)
        delimiter.close = before not in " \t([/\\^" and _is_edge(after, CLOSING, mark)
    return True


# Without the escape rule, LaTeX and Windows paths keep their backslashes.
PARSER = _Parser("zero").enable(["backticks", "emphasis", "strikethrough", "link"])
for rule in ("emphasis", "strikethrough"):
    PARSER.inline.ruler.at(rule, _read_mark)


def styled(source: str) -> Text:
    """A link's address is written out, so that a model cannot hide where it leads."""
    text = Text()
    opened: list[tuple[int, str]] = []
    for token in PARSER.parseInline(source)[0].children or []:
        if token.nesting > 0:
            opened.append((len(text), " ".join(map(str, token.attrs.values()))))  # a link's address and title
        elif token.nesting < 0:
            start, address = opened.pop()
            text.stylize(STYLES[token.tag], start)
            if address and address != text.plain[start:]:
                text.append(f" ({address})", "dim")
        else:
            text.append(token.content, "cyan" if token.type == "code_inline" else None)
    return text
