"""What lookup and the layout of forced text foresee, on text alone."""

import json

import numpy as np
import pytest
from simulation import Simulation, load_library

FILE = '''def weigh(parcels, limit):
    """Returns the "heavy" ones."""
    total = sum(parcel.grams for parcel in parcels)
    if total < limit * 1000:
        print("all is well:", total, end="\\n")
    heavy = [each for each in parcels if each.grams > total / 2]
    return heavy or subtotal(parcels), total
'''
NUMBERED = "".join(f"{number:6}\t{line}" for number, line in enumerate(FILE.splitlines(keepends=True), 8))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return load_library(tmp_path_factory.mktemp("native"))


def missed(library, prompt, reply):
    """The reply's bytes that were not foreseen, from when the copy is 12 bytes under way."""
    data = reply.encode()
    is_missed = np.zeros(len(data), bool)
    library.mark_misses(prompt.encode(), data, is_missed.ctypes)
    is_missed[: data.index(b"def weigh") + 12] = False
    return np.frombuffer(data, np.uint8)[is_missed].tobytes().decode(errors="replace")


@pytest.mark.parametrize(
    ("given", "reply"),
    [
        (FILE, FILE),
        (FILE, json.dumps({"code": FILE})[:-2]),
        (json.dumps({"output": FILE}), f"<![CDATA[{FILE}"),
        (json.dumps({"output": FILE}), json.dumps({"code": FILE})[:-2]),
        (NUMBERED, FILE),
        (NUMBERED, json.dumps({"code": FILE})[:-2]),
        (NUMBERED, NUMBERED),
    ],
    ids=["plain", "escaped", "unescaped", "both escaped", "line numbers", "line numbers, escaped", "both numbered"],
)
def test_a_copy_is_followed_in_any_wrapping(library, given, reply):
    assert len(missed(library, f"Here it is:\n{given}\nSave it.\n", reply)) <= (reply is NUMBERED) * 3


@pytest.mark.parametrize("new", ["mass", "total_grams", "to", "重量"])
@pytest.mark.parametrize("wrap", [str, lambda text: json.dumps({"code": text}, ensure_ascii=False)[:-2]])
def test_a_changed_name_is_missed_only_the_first_time(library, new, wrap):
    renamed = FILE.replace(" total", f" {new}")
    assert "subtotal" in renamed
    assert len(missed(library, FILE + "Rename it.\n", wrap(renamed)).encode()) <= 3 * len(new) + 3


def test_a_new_indentation_is_missed_only_the_first_time(library):
    assert len(missed(library, FILE + "Indent it.\n", FILE.replace("\n", "\n    ").rstrip())) <= 6


def test_a_change_that_is_not_made_again_is_given_up(library):
    assert len(missed(library, FILE + "Fix it.\n", FILE.replace("total", "mass", 1))) <= 7


@pytest.mark.parametrize(
    ("edit", "most"),
    [(lambda lines: lines[:3] + lines[5:], 4), (lambda lines: [*lines[:3], "    x = 1\n", *lines[3:]], 11)],
    ids=["lines left out", "a line added"],
)
def test_the_place_is_found_again(library, edit, most):
    assert len(missed(library, FILE + "Edit it.\n", "".join(edit(FILE.splitlines(keepends=True))))) <= most


@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_white_space_is_laid_out_as_the_reply_began(library, options):
    text = json.dumps({"a": "x", "b": "y", "c": {"d": "z", "e": {"f": "w"}, "g": "v"}, "h": "u"}, **options)
    server = Simulation(library)
    for end in range(text.index('"b"'), len(text)):
        rest = text[end:].lstrip()
        if text[:end].count('"') % 2 == 0:
            guessed = library.space_before(server.handle, text[:end].encode(), ord(rest[0])).decode()
            assert text[:end] + guessed + rest == text
