"""The layout of replies, and what drawing them costs."""

import io
import pty

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from dspark.cli.chat.drawing import markdown
from dspark.cli.chat.drawing.markdown import MarkdownLayout
from dspark.cli.chat.drawing.painter import LONGEST_LINE, Painter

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


@pytest.mark.parametrize(
    "line",
    [
        *("2*3*4 = 24", "a*b + c*d", "x**2 + y**2", "(a+b)*(c+d)*(e+f)", "2 *3 = 6* 1", "x*-1*y", "长*宽*高", "π*r*r"),
        *("f(*args, **kwargs)", "COUNT(*) and MAX(*)", "*.txt or *.*", "**/*.py and src/**", "/* a */ b /* c */"),
        *("__init__ and _x_", "x_{i} + y_{j}", r"\*a\* \_b\_ a\\b", "$x^*$ and $y^*$", "~5 to ~7", "1~~2~~3", "~~~^^^"),
        *("a[i](x)", "[1, 2](3/4)", "a<b>c &lt; d", ">= 5", "> 5", ">> 2", "+ 30", "+ added", "- 2x = 4", "* 12"),
        "- 2*sqrt(x)",
    ],
)
def test_every_character_of_what_only_looks_like_markdown_is_shown(line):
    assert [row.plain for row in rows(line, 80)] == [line]


@pytest.mark.parametrize(
    ("source", "shown", "marked"),
    [
        ("So **2*3*4 = 24**.", "So 2*3*4 = 24.", "2*3*4 = 24"),
        ("**x**2** (*yes*)", "x**2 (yes)", "x**2yes"),
        ("***both***, ~~gone~~ **Note:** **-5%**", "both, gone Note: -5%", "bothgoneNote:-5%"),
        ("这是**重点：**内容", "这是重点：内容", "重点："),
        ("- 3 **red** apples", "• 3 red apples", "red"),
    ],
)
def test_emphasis_around_a_phrase_is_drawn(source, shown, marked):
    (row,) = rows(source, 80)
    assert row.plain == shown
    assert "".join(char for at, char in enumerate(shown) if row.get_style_at_offset(Console(), at)) == marked


OPERANDS = st.sampled_from(["2", "0.5", "x", "n_1", "(a)", "(b-1)", "f[i]", "π"])
OPERATORS = st.sampled_from(["*", "**", " * ", " ** ", "_", "__", "~", "~~", "\\", "<", ">", " + ", "^", "*-", ""])


@given(st.lists(st.lists(st.tuples(OPERATORS, OPERANDS).map("".join), max_size=12).map("".join), min_size=20))
def test_any_arithmetic_is_shown_as_written(formulas):
    for formula in formulas:
        assert [row.plain for row in rows(f"So 1{formula} here.", 200)] == [f"So 1{formula} here."]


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
