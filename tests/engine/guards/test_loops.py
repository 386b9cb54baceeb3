"""The loop guard stops a reply that repeats itself, unless a grammar, a table or the prompt gives it cause."""

import json

import pytest

LIMIT = 40
ASK = "Go on"


@pytest.fixture(scope="module", params=["plain", "drafted"])
def server(request, serve, small):
    """After a draft, the request's own grammar is ahead of the token that is judged."""
    with serve(small.target, threads=1, context=1024, lookup=request.param == "drafted", draft_length="7") as started:
        yield started


def reply_to(server, prompt=ASK, **fields):
    return server.complete(prompt, 700, **{"loop_limit": LIMIT} | fields)


def endless(passage):
    """The passages in this file have no letters that merge, so each byte is a token."""
    return f"root ::= {json.dumps(passage, ensure_ascii=False)} root"


def stopped_at(reply):
    assert reply["stopped"] == "repetition"
    return len(reply["tokens"])


@pytest.mark.parametrize("passage", ["o", "so, ", "I know.\n", "\n", "\t", "-", "\\", "ö"])
def test_a_loop_is_stopped_at_the_limit(server, passage):
    assert stopped_at(reply_to(server, grammar=endless(passage))) == LIMIT


@pytest.mark.parametrize(
    "row", ["| no | x |\n", "no,x\n", "no\tx\n", "0 0 0\n", "0, ", "<td>x</td>", "x & y\\\\\n", '{"x": 0}, ', "null, "]
)
def test_a_table_may_go_on_for_longer_but_not_for_ever(server, row):
    assert stopped_at(reply_to(server, grammar=endless(row))) == 8 * LIMIT


@pytest.mark.parametrize(
    ("original", "copy"),
    [("I know.\n", "I know.\n"), ("I know.\n", "\tI know.\r\n"), ('I "know"\n', 'I \\"know\\"\\n'), ("\n", "\n")],
    ids=["exact", "indented", "escaped", "blank"],
)
def test_a_copy_may_be_as_long_as_the_prompt_has_it(server, original, copy):
    n_repeats = 100 if original == "\n" else 30
    length = stopped_at(reply_to(server, f"Copy: {original * n_repeats}.", grammar=endless(copy)))
    assert n_repeats * len(copy) < length <= (n_repeats + 1) * len(copy) + LIMIT


def test_a_prompt_that_only_mentions_the_passage_spares_nothing(server):
    assert stopped_at(reply_to(server, "I know. Do you? " * 30, grammar=endless("I know. "))) == LIMIT


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= "xo "{150}', "xo " * 150),
        (f'root ::= "{"xo " * 150}" "."', "xo " * 150 + "."),
        ('root ::= "xo "{150,} "."', "xo " * 150 + "."),
        ('root ::= "xo "{150,200} "."', "xo " * 150 + "."),
        ('root ::= ("xo "{20} "\\n"){8}', ("xo " * 20 + "\n") * 8),
        *((f'root ::= "x"{{{count},}} "."', "x" * count + ".") for count in (LIMIT - 1, LIMIT, LIMIT + 1)),
    ],
    ids=range(8),
)
def test_what_a_grammar_requires_is_written_whole(server, grammar, text):
    reply = reply_to(server, grammar=grammar, logit_bias=[[".", 100]])
    assert (reply["content"], reply["stop_type"]) == (text, "eos")


def test_a_required_matrix_may_be_longer_than_a_table(server):
    row = {"type": "array", "items": {"const": 0}, "minItems": 15, "maxItems": 15}
    schema = {"type": "array", "items": row, "minItems": 15, "maxItems": 15}
    reply = reply_to(server, json_schema=schema, logit_bias=[[blank, False] for blank in (" ", "  ", "\n", "\t")])
    assert reply["content"] == json.dumps([[0] * 15] * 15, separators=(",", ":"))
    assert len(reply["tokens"]) > 8 * LIMIT


@pytest.mark.parametrize(
    ("grammar", "most"),
    [
        ('root ::= "x"* "."', LIMIT),
        ('root ::= "x"{1,600} "."', LIMIT),
        ('root ::= "xx"* "."', LIMIT),
        ('root ::= "x"{100000} "."', LIMIT),
        ('root ::= "x"{100,} "."', 2 * 100 + LIMIT),
    ],
    ids=["free", "a maximum", "pairs", "beyond the context", "beyond the minimum"],
)
def test_what_a_grammar_only_allows_is_a_loop(server, grammar, most):
    assert stopped_at(reply_to(server, grammar=grammar, logit_bias=[["x", 100]])) <= most
