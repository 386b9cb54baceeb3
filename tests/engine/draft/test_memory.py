"""Drafting from earlier replies. A random model's sampled text can be foreseen in no other way."""

import pytest
from draft_log import CHEAP_STEPS, NO_DRAFT, PROMPT, proposals
from harness import request

USUAL = {"max_tokens": 60, "temperature": 2, "seed": 1, "ignore_eos": True}
PROMPTS = {"/completion": {"prompt": PROMPT}, "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]}}


@pytest.fixture
def ask(serve, small, tmp_path):
    """Returns the reply, and whether the memory offered much of it.

    A private request silences the log. The stored costs then make sure that a good first offer is taken.
    """
    (costs := tmp_path / "costs.txt").write_text(CHEAP_STEPS)

    def ask(key="ann", route="/completion", **fields):
        body, n_rounds = USUAL | PROMPTS[route] | fields, len(proposals(server))
        reply = request(server.engine.client.url + route, body, {"Authorization": f"Bearer {key}"})
        is_logged = any("m" * 20 in letters for letters in proposals(server)[n_rounds:])
        return reply, is_logged or reply["timings"].get("draft_n_accepted", 0) >= 15

    with serve(small.target, None, "--api-key", "ann,bob", "--draft-costs", costs, "-v", lookup=True) as server:
        yield ask


def test_a_request_seen_before_is_drafted_and_the_answer_is_the_same(ask):
    replies, were_drafted = zip(ask(**NO_DRAFT), ask(), ask(), strict=True)
    assert were_drafted == (False, False, True)
    assert len({reply["content"] for reply in replies}) == 1


def test_another_prompt_profits_where_its_reply_says_the_same(ask):
    """At this temperature the noise alone decides."""
    said = {"grammar": "root ::= [A-Z] root", "ignore_eos": False, "temperature": 1e6, "top_p": 1}
    (first, at_first), (other, was_drafted) = ask(**said), ask(**said, prompt=PROMPT[::-1])
    assert first["content"] == other["content"]
    assert (at_first, was_drafted) == (False, True)


@pytest.mark.parametrize("route", PROMPTS)
def test_one_keys_replies_never_speed_up_anothers(ask, route):
    assert [ask(key, route)[1] for key in ("ann", "bob", "ann")] == [False, False, True]


@pytest.mark.parametrize(("field", "may_read"), [("store_prompt", True), ("cache_prompt", False)])
def test_a_request_can_stay_out_of_the_memory(ask, field, may_read):
    assert [ask(**fields)[1] for fields in ({field: False}, {}, {field: False})] == [False, False, may_read]
