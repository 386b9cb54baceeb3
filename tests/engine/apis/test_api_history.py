"""Past turns reach the model whole, however a client spells them, and each result stands where its call does."""

import itertools
import json
import re

import jinja2
import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, ROUTES
from harness import request

OLLAMA = "/api/chat"
WAIT = {"role": "user", "content": "Wait."}


def calls(route, letters, ids=None):
    """A turn with a call for each letter, which is its tool's name too."""
    listed = [(id_, letter, {"k": f"CALL_{letter}"}) for id_, letter in zip(ids or letters, letters, strict=True)]
    if route == RESPONSES:
        return [{"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)} for i, n, a in listed]
    if route == MESSAGES:
        blocks = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in listed]
        return [{"role": "assistant", "content": blocks}]
    made = [{"function": {"name": n, "arguments": a}} | ({"id": i} if route == CHAT else {}) for i, n, a in listed]
    return [{"role": "assistant", "tool_calls": made}]


def result(route, letter, id_=None, content=None):
    id_, content = id_ or letter, content or f"RESULT_{letter}"
    return {
        CHAT: {"role": "tool", "tool_call_id": id_, "content": content},
        RESPONSES: {"type": "function_call_output", "call_id": id_, "output": content},
        MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id_, "content": content}]},
        OLLAMA: {"role": "tool", "tool_name": letter, "content": content},
    }[route]


def shown(apis, route, turns):
    if route != OLLAMA:
        return apis.prompt(route, [ASK, *turns])
    body = {"messages": [ASK, *turns], "stream": False, "options": {"num_predict": 1}}
    return apis.prompt_of(lambda: request(apis.url + route, body))


def results_in(prompt):
    return "".join(letter or "-" for letter in re.findall(r"<tool_response>\n(?:RESULT_(\w))?", prompt))


@pytest.mark.parametrize("route", [*ROUTES, OLLAMA])
def test_results_in_any_order_give_the_same_prompt(apis, route):
    (prompt,) = {
        shown(apis, route, [*calls(route, "ABC"), *(result(route, letter) for letter in order)])
        for order in itertools.permutations("ABC")
    }
    assert results_in(prompt) == "ABC"


@pytest.mark.parametrize("route", [*ROUTES, OLLAMA])
def test_a_message_between_results_or_a_missing_one_shifts_none(apis, route):
    assert results_in(shown(apis, route, [*calls(route, "AB"), result(route, "B"), WAIT, result(route, "A")])) == "AB"
    assert results_in(shown(apis, route, [*calls(route, "ABC"), result(route, "B")])) == "-B"
    assert results_in(shown(apis, route, [*calls(route, "A"), WAIT, *calls(route, "B"), result(route, "B")])) == "B"


@pytest.mark.parametrize("route", ROUTES)
def test_ids_that_return_in_every_turn_and_results_that_come_late(apis, route):
    turns = [*calls(route, "AB", "01"), result(route, "B", "1"), result(route, "A", "0")]
    turns += [*calls(route, "CD", "01"), result(route, "D", "1"), result(route, "C", "0")]
    assert results_in(shown(apis, route, turns)) == "ABCD"

    begun = [*calls(route, "AB"), result(route, "B")]
    assert results_in(shown(apis, route, [*begun, *calls(route, "C"), result(route, "C"), result(route, "A")])) == "ABC"
    answered = [ASK, *begun, {"role": "assistant", "content": "So far."}, result(route, "A")]
    assert "could not pair" in apis.refusal(route, answered)


def test_results_that_name_no_call_take_those_that_are_left(apis):
    turns = [*calls(CHAT, "ABC"), result(CHAT, "B", "x"), result(CHAT, "C", "y"), result(CHAT, "A")]
    assert results_in(shown(apis, CHAT, turns)) == "ABC"


@pytest.mark.parametrize("route", [*ROUTES, OLLAMA])
@pytest.mark.parametrize("data", [{"hour": 12, "é": None}, [1, {"a": 2}], ["a", "b"], 12, True])
def test_a_result_may_be_data(apis, route, data):
    prompt = shown(apis, route, [*calls(route, "A"), result(route, "A", content=data)])
    assert json.loads(re.search(r"<tool_response>\n(.*)\n", prompt)[1]) == data


@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning_content": "Hm."},
        {"reasoning_content": "", "reasoning": "Hm."},
        {"reasoning_text": "Hm."},
        {"thinking": "Hm."},
        {
            "reasoning_details": [
                {"type": "reasoning.text", "text": "Hm."},
                {"type": "reasoning.encrypted", "data": "x"},
            ]
        },
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]},
        {"content": "<think>\nHm.\n</think>\n\nNoon."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Noon."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Noon."]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "output_text", "text": "Noon."}]},
    ],
)
def test_a_past_reply_in_any_spelling_is_what_the_vendors_template_makes_of_it(apis, scripted, spelling):
    arguments = {"items": ["a"], "get": 1, "function": "x"}  # names that a template might take for its own
    call, reply = {"name": "f", "arguments": arguments}, {"role": "assistant", "content": "Noon."}
    answered = {"role": "tool", "content": "Done."}
    template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(scripted.template)
    expected = template.render(
        bos_token="<s>",
        messages=[ASK, reply | {"reasoning_content": "Hm.", "tool_calls": [call]}, answered],
        add_generation_prompt=True,
        enable_thinking=False,
    )
    for made in (call, {"function": call}, {"function": call | {"arguments": json.dumps(arguments)}}):
        assert shown(apis, CHAT, [reply | spelling | {"tool_calls": [made]}, answered]) == expected


@pytest.mark.parametrize(
    ("spelt", "meant"), [(None, {}), ("", {}), ("null", {}), ([], {}), (json.dumps('{"k": "v"}'), {"k": "v"})]
)
def test_arguments_that_are_empty_or_encoded_twice(apis, spelt, meant):
    def prompt(arguments):
        called = {"role": "assistant", "tool_calls": [{"function": {"name": "A", "arguments": arguments}}]}
        return shown(apis, CHAT, [called, result(CHAT, "A")])

    assert prompt(spelt) == prompt(meant)


@pytest.mark.parametrize(
    "text",
    ["Put it between <think> and </think> tags.", "<think>Hm.</think>It ends with </think>, see.", "A <tool_sep> B"],
)
def test_a_past_reply_that_mentions_the_templates_separators_loses_nothing(apis, text):
    (turn,) = calls(CHAT, "A")
    prompt = shown(apis, CHAT, [turn | {"content": text}, result(CHAT, "A")])
    assert text.removeprefix("<think>Hm.</think>") in prompt
