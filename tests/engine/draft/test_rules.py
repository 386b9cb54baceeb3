"""Drafts under a request's grammar and biases. test_small_model.py shows that they follow its penalties and noise."""

import json
import urllib.error

import pytest
from draft_log import CHEAP_STEPS, DRAFTED, NO_DRAFT, proposals

FIELDS = ("family_name_of_the_buyer", "town_where_they_live", "thing_that_was_bought", "colour_of_that_thing")
SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in FIELDS}, "required": FIELDS}
RECORD = f"Ann Lee of Oslo bought a red kite. Give that as JSON, with {', '.join(FIELDS)}."


@pytest.fixture
def costs(tmp_path):
    (tmp_path / "costs.txt").write_text(CHEAP_STEPS)
    return "--draft-costs", tmp_path / "costs.txt"


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_block_holds_only_what_the_rules_allow(serve, demo, temperature):
    with serve(demo.target, demo.draft, "--verbose", draft_length="7") as server:
        digits = {server.call("/tokenize", {"content": digit})["tokens"][0] for digit in "0123456789"}
        rules = {"grammar": "root ::= [0-9] root", "logit_bias": [[min(digits), False]], "temperature": temperature}
        drafted, plain = (server.complete("Her name is", 30, **rules, **off) for off in ({}, NO_DRAFT))
        tokens = [int(token) for _, token, *_ in DRAFTED.findall(server.log)]
    assert drafted["tokens"] == plain["tokens"]
    assert len(tokens) > 30
    assert set(tokens) <= digits - {min(digits)}


def test_forced_text_needs_no_model(serve, small, costs):
    grammar = 'root ::= [a-z] "QUICK BROWN FOX" [a-z] "JUMPS OVER THE LAZY DOG"'
    with serve(small.target, None, "--verbose", *costs, lookup=True) as server:
        drafted, plain = (server.complete("Go", 60, grammar=grammar, temperature=1, **off) for off in ({}, NO_DRAFT))
        assert any(letters.startswith("f" * 14) for letters in proposals(server))
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["timings"]["draft_n_accepted"] > 0


@pytest.mark.parametrize("is_block", [True, False])
def test_a_proposal_joins_forced_keys_and_drafted_values(serve, demo, costs, is_block):
    with serve(demo.target, demo.draft if is_block else demo.target, "--verbose", *costs) as server:
        drafted, plain = (server.chat(RECORD, 90, json_schema=SCHEMA, **off) for off in ({}, NO_DRAFT))
        sources = proposals(server)
    assert drafted["choices"] == plain["choices"]
    assert list(json.loads(drafted["choices"][0]["message"]["content"]))[:4] == list(FIELDS)
    assert any("f" in letters and "d" in letters for letters in sources)


def test_a_grammar_that_is_too_ambiguous_further_on_does_not_fail_a_shorter_reply(serve, small, costs):
    """The draft looks past the reply's end, where the target never gets."""
    forks = [f'fork{level} ::= fork{level + 1} "a" | fork{level + 1} "b"' for level in range(24)]
    grammar = "\n".join(['root ::= "ABCDEFGH" fork0', *forks, 'fork24 ::= "c"'])
    with serve(small.target, None, *costs, lookup=True) as server:
        drafted, plain = (server.complete("Go", 6, grammar=grammar, **off) for off in ({}, NO_DRAFT))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.complete("Go", 12, grammar=grammar)
    assert drafted["content"] == plain["content"] == "ABCDEF"
