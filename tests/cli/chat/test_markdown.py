"""The layout of replies, and what drawing them costs."""

import io
import pty

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from dspark.cli.chat import markdown
from dspark.cli.chat.markdown import MarkdownLayout
from dspark.cli.chat.painter import LONGEST_LINE, Painter

PIECES = [
    "\n",
    "\n",
    " ",
    "    ",
    "\t",
    "```",
    "```python\n",
    "|",
    "| a | b |\n|-|-:|\n",
    "- ",
    "1. ",
    "> ",
    "# ",
    "**",
]
PIECES += ["*", "_", "`", "~~", "[", "](", ")", "<b>", "\\", '"""', "---", "模", "Q", "Q" * 30]


def layout_of(width):
    return MarkdownLayout(Console(file=io.StringIO(), width=width + 1, height=24))


def rows(source, width=30):
    layout = layout_of(width)
    return [row for line in source.split("\n") for row in layout.add(line)] + layout.end()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Roses are red,\nviolets are blue", ["Roses are red,", "violets are blue"]),
        ("10. one two three four five six seven", ["10. one two three four five", "    six seven"]),
        ("- a\n    - *b*\n\n    more **c**", ["• a", "    • b", "", "    more c"]),
        ("> quoted\n>>> 1 + 1", ["│ quoted", ">>> 1 + 1"]),
        ("Use List<String> and <br>", ["Use List<String> and <br>"]),
        (r"C:\*.txt, \(x\), a_b_c, 2 * 3", [r"C:\*.txt, \(x\), a_b_c, 2 * 3"]),
        ("[bank](http://a.test) [red]", ["bank (http://a.test) [red]"]),
        ("Run:\n\n    f(*a, *b) # __x__", ["Run:", "", "    f(*a, *b) # __x__"]),
        ("````md\n```\n# **kept**\n```\n````\n# Over", ["md", "```", "# **kept**", "```", "Over"]),
        ("1. Run\n   ```\n   ls *a*\n   ```", ["1. Run", "   ls *a*"]),
        ("| n | 模型 |\n|--:|---|\n| 100 | `a\\|b` |", ["  n   模型", "──────────", "100   a|b"]),
        ("| a |\n|---|\n| |x| |", ["| a |", "|---|", "| |x| |"]),
    ],
)
def test_layout(source, expected):
    assert [row.plain.rstrip() for row in rows(source)] == expected


@pytest.mark.parametrize(("language", "opening", "closing"), [("python", 'x = """a', '"""'), ("js", "/* a", "*/")])
def test_colours_carry_over_the_lines_of_a_string_or_comment(language, opening, closing):
    _, before, first, inside, _, after = rows(f"```{language}\nif x\n{opening}\nif x\n{closing}\nif x")
    console = Console()
    assert inside.get_style_at_offset(console, 0) == first.get_style_at_offset(console, -1)
    assert inside.get_style_at_offset(console, 0) != before.get_style_at_offset(console, 0)
    assert after.get_style_at_offset(console, 0) == before.get_style_at_offset(console, 0)


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), min_size=5, max_size=5), st.integers(4, 60)
)
def test_any_text_fits_the_screen_and_loses_no_letter(sources, width):
    for source in sources:
        shown = rows(source, width)
        assert all(cell_len(row.plain.rstrip()) <= width for row in shown)
        assert "".join(row.plain for row in shown).count("Q") == source.count("Q")


@pytest.mark.parametrize(("start", "piece"), [("", "word " * 10), ("", "x" * 50), ("```python\n", "x = 'code'\n" * 5)])
def test_the_work_of_a_frame_does_not_grow_with_the_reply(monkeypatch, start, piece):
    """Counts the characters that are laid out, which a clock would only estimate."""
    frames, wrap = [], markdown.Text.wrap
    monkeypatch.setattr(markdown.Text, "wrap", lambda text, *a, **k: frames.append(len(text)) or wrap(text, *a, **k))
    master, slave = pty.openpty()
    with open(master), open(slave, "w") as stream:
        painter = Painter(stream)
        painter.close()  # the test draws the frames itself
        monkeypatch.setattr(painter.screen, "print", lambda *a, **k: None)
        monkeypatch.setattr(painter.screen, "control", lambda *a: None)
        painter.write(start + piece * 200)
        painter.draw_frame()
        for _ in range(50):
            frames.clear()
            painter.write(piece)
            painter.draw_frame()
            assert 0 < sum(frames) <= LONGEST_LINE + 2 * len(piece)
