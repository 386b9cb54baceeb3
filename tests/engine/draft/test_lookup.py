"""Drafting from the text so far, alone or beside a draft."""

import pytest
from draft_log import CHEAP_STEPS, DRAFTED, NO_DRAFT, ROUND
from harness import dspark

CODE = "\n".join(f"def scale_{name}(value):\n    return value * {size}\n" for size, name in enumerate("abcdef", 2))
EDIT = f"```python\n{CODE}```\nThe same file again:\n```python\ndef scale_a(value):"


def test_copied_text_is_drafted_and_the_answer_is_the_same(serve, demo):
    def replies(**settings):
        with serve(demo.target, **settings) as server:
            return [server.complete(EDIT, 70, temperature=temperature) for temperature in (0, 1)]

    plain, fixed, auto = replies(), replies(lookup=True, draft_length="7"), replies(lookup=True)
    for drafted in (fixed, auto):
        assert [reply["tokens"] for reply in drafted] == [reply["tokens"] for reply in plain]
        assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in drafted)
    assert fixed[0]["timings"]["draft_n_accepted"] > 45
    assert "draft_n" not in plain[0]["timings"]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("pair", ["small", "ordinary"])
def test_a_long_match_stands_in_for_the_draft(request, serve, tmp_path, pair, temperature):
    """A random model copies nothing, so a grammar makes it. The stored costs keep the clock out of the choice."""
    pair, line = request.getfixturevalue(pair), "THE QUICK BROWN FOX JUMPS OVER A LAZY DOG"
    (costs := tmp_path / "costs.txt").write_text("dspark-costs 1\n1 0 0 900 0.001\n1 0 7 900 0.0011\n")
    settings = {"temperature": temperature, "grammar": f'root ::= ([a-z] "{line}"){{8}}'}
    with serve(pair.target, pair.draft, "--verbose", "--draft-costs", costs, threads=1) as server:
        drafted, plain = (server.complete(line, 300, **settings, **off) for off in ({}, NO_DRAFT))
        from_the_model = len(DRAFTED.findall(server.log))
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["timings"]["draft_n_accepted"] > 150
    assert from_the_model < drafted["timings"]["draft_n"]


@pytest.mark.parametrize(("flags", "longest"), [((), range(32, 48)), (("--spec-draft-n-max", 5), [5])])
def test_a_long_copy_is_verified_in_long_steps(serve, small, tmp_path, flags, longest):
    """The third reply is a copy of the second. The stored costs decide its first round."""
    (costs := tmp_path / "costs.txt").write_text(CHEAP_STEPS)
    settings = {"temperature": 2, "n_probs": 2, "grammar": "root ::= [a-z] root"}
    with serve(small.target, None, "--verbose", "--draft-costs", costs, *flags, lookup=True) as server:
        plain, _, drafted = (server.complete("Go", 60, **settings, **off) for off in (NO_DRAFT, {}, {}))
        assert max(int(verified) for _, verified in ROUND.findall(server.log)) in longest
    assert drafted["completion_probabilities"] == plain["completion_probabilities"]


def test_lookup_runs_alone_for_models_without_a_draft(engine, small):
    def has_lookup(*flags):
        return "ngram-simple" in dspark("serve", small.target, *flags, "--print-command").stdout

    assert [has_lookup(), has_lookup("--no-draft"), has_lookup("--draft", small.draft)] == [True, False, False]
