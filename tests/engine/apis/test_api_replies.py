"""Replies have each API's own form, streamed or whole, and can be sent back."""

import json
from dataclasses import dataclass, field

import openai
import pytest
from api_calls import (
    ASK,
    CHAT,
    FUNCTION,
    MESSAGES,
    RESPONSES,
    ROUTES,
    THINK,
    TOOL,
    body_for,
    events_of,
    open_stream,
    prefill,
)
from harness import request
from scripted import THOUGHT

OSLO = '{"city":"Oslo"}'
ENDS = {CHAT: "stop", RESPONSES: "completed", MESSAGES: "end_turn"}
CUTS = {CHAT: "length", RESPONSES: "incomplete", MESSAGES: "max_tokens"}


@dataclass
class Said:
    thinking: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    end: str | None = None


def read_whole(route, reply):
    if route == CHAT:
        message = reply["choices"][0]["message"]
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
        return Said(
            message.get("reasoning_content", ""), message["content"], calls, reply["choices"][0]["finish_reason"]
        )
    said = Said(end=reply["status" if route == RESPONSES else "stop_reason"])
    for block in reply["output" if route == RESPONSES else "content"]:
        if "name" in block:
            said.calls.append([block["name"], block.get("arguments", block.get("input"))])
        elif block["type"] in ("reasoning", "thinking"):
            said.thinking += block.get("thinking") or block["content"][0]["text"]
        else:
            said.text += block.get("text") or block["content"][0]["text"]
    return said


def read_chat_stream(events):
    assert events[0]["choices"][0]["delta"]["role"] == "assistant"
    said = Said(end=events[-1]["choices"][0]["finish_reason"])
    for delta in (event["choices"][0]["delta"] for event in events):
        said.thinking += delta.get("reasoning_content", "")
        said.text += delta.get("content") or ""
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                said.calls.append([call["function"]["name"], ""])
            said.calls[call["index"]][1] += call["function"].get("arguments", "")
    return said


def read_responses_stream(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{final['status']}")
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for item in final["output"]:
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (item["arguments"] if "name" in item else item["content"][0]["text"])
    return read_whole(RESPONSES, final)


def read_messages_stream(events):
    from anthropic.lib.streaming._messages import accumulate_event

    edges = [(event["type"], event["index"]) for event in events if "index" in event and "delta" not in event]
    assert edges == [(f"content_block_{edge}", n) for n in range(len(edges) // 2) for edge in ("start", "stop")]
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    return read_whole(MESSAGES, message.to_dict())


def agreed(apis, route, turns=(ASK,), **fields):
    """What the model said, once the stream and the whole reply are seen to agree."""
    read_stream = {CHAT: read_chat_stream, RESPONSES: read_responses_stream, MESSAGES: read_messages_stream}[route]
    said = read_whole(route, apis.whole(route, turns, **fields))
    assert read_stream(apis.events(route, turns, **fields)) == said
    return said


def as_history(route, reply):
    """The reply, and a result for each of its calls."""
    if route == CHAT:
        message = reply["choices"][0]["message"]
        calls = message.get("tool_calls", ())
        return [message, *({"role": "tool", "tool_call_id": call["id"], "content": "Noon"} for call in calls)]
    if route == RESPONSES:
        calls = [item for item in reply["output"] if "call_id" in item]
        return reply["output"] + [
            {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "Noon"} for c in calls
        ]
    results = [{"type": "tool_result", "tool_use_id": block["id"]} for block in reply["content"] if "id" in block]
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_cut_at_any_token_says_so_and_can_be_sent_back(apis, route):
    fields = {"tools": [TOOL[route]], **THINK[route]}
    for limit in range(1, 11):
        said = agreed(apis, route, limit=limit, **fields)
        assert (said.thinking, said.end) == (THOUGHT, CUTS[route])
        history = as_history(route, apis.whole(route, limit=limit, **fields))
        assert THOUGHT in apis.prompt(route, [ASK, *history, ASK], **fields)

    said = agreed(apis, route, limit=11, **fields)
    assert said.calls == [["get_time", json.loads(OSLO) if route == MESSAGES else OSLO]]
    assert said.end == {CHAT: "tool_calls", RESPONSES: "completed", MESSAGES: "tool_use"}[route]


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_a_prefill_began_arrives_whole(apis, route):
    said = agreed(apis, route, prefill('<function name="get_time"><param name="city">Oslo'), tools=[TOOL[route]])
    assert said.calls == [["get_time", json.loads(OSLO) if route == MESSAGES else OSLO]]


def test_a_cut_call_is_an_incomplete_item(apis):
    reply = apis.whole(RESPONSES, limit=8, tools=[TOOL[RESPONSES]], **THINK[RESPONSES])
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (reply["usage"]["output_tokens"], reply["usage"]["output_tokens_details"]["reasoning_tokens"]) == (8, 1)


def test_arguments_cut_at_any_character_are_shown_as_far_as_they_go(apis):
    arguments = json.dumps({"a": [1, {"b": None}], "c": 'é"\\', "d": "last"})
    for length in range(len(arguments) + 1):
        called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments[:length]}}]}
        prompt = request(f"{apis.url}/apply-template", {"messages": [ASK, called, ASK]})["prompt"]
        assert '<param name="arguments">' not in prompt, arguments[:length]
        assert ("[1, {'b': None}]" in prompt) == (length >= arguments.index("null") + 4)
        assert (">las" in prompt) == ("las" in arguments[:length])


@pytest.mark.parametrize("route", ROUTES)
def test_a_character_arrives_whole_or_not_at_all(apis, route):
    texts = [agreed(apis, route, prefill("Say"), limit=limit).text for limit in range(1, 5)]
    assert texts == ["", "", "中", "中 twice"]


@pytest.mark.parametrize("route", ROUTES)
def test_special_tokens_that_are_text_arrive(apis, route):
    assert agreed(apis, route, prefill("Open")) == Said(text=" src/thinking.py now", end=ENDS[route])


def test_raw_completions_agree_too(apis):
    for prompt, fields, expected in (
        ("Open", {}, " src/thinking.py now"),
        ("Say", {"n_predict": 2}, ""),
        ("Sing", {"n_predict": 2, "stop": [" di do"]}, " la di"),
    ):
        body = {"prompt": prompt, **fields}
        with open_stream(f"{apis.url}/completion", body) as lines:
            streamed = "".join(event["content"] for event in events_of(lines))
        assert streamed == request(f"{apis.url}/completion", body)["content"] == expected


@pytest.mark.parametrize(
    ("route", "key", "end"), [(CHAT, "stop", "stop"), (MESSAGES, "stop_sequences", "stop_sequence")]
)
def test_stop_strings(apis, route, key, end):
    assert agreed(apis, route, prefill("Sing"), **{key: [" di da"]}) == Said(text=" la", end=end)
    assert agreed(apis, route, prefill("Sing"), limit=2, **{key: [" di da"]}) == Said(text=" la di", end=CUTS[route])
    assert agreed(apis, route, tools=[TOOL[route]], **{key: ["Oslo"]}).end == end


@pytest.mark.parametrize(("route", "key"), [(CHAT, "stop"), (RESPONSES, "stop"), (MESSAGES, "stop_sequences")])
@pytest.mark.parametrize("budget", [-1, 2])
def test_stop_strings_apply_to_the_answer_alone(apis, route, key, budget):
    fields = THINK[route] | {key: ["Let", "</think>", "\n", "see.</", "Oslo"], "reasoning_budget_tokens": budget}
    said = agreed(apis, route, **fields)
    assert (said.thinking, said.text) == (THOUGHT, '<function name="get_time"><param name="city">')


def test_stop_strings_wait_for_the_end_of_thinking_that_a_prefill_began(apis):
    turns = [ASK, {"role": "assistant", "reasoning_content": "Sing"}]
    assert agreed(apis, CHAT, turns, limit=3, stop=[" di"]).thinking == " la di da"


@pytest.mark.parametrize("route", ROUTES)
def test_a_limit_of_no_tokens_gives_none(apis, route):
    assert agreed(apis, route, prefill("Sing"), limit=0) == Said(end=CUTS[route])


def test_anthropics_limits_on_thinking_and_on_calls(apis, scripted):
    endless = {"logit_bias": {scripted.ids["a"]: 500}, "limit": 9}
    assert agreed(apis, MESSAGES, thinking={"type": "enabled", "budget_tokens": 5}, **endless).thinking == "aaaa"

    eager = {"logit_bias": {scripted.ids["<|im_end|>"]: -1000, scripted.ids["<function"]: 5}, "tools": [TOOL[MESSAGES]]}
    for is_single in (False, True):
        said = agreed(apis, MESSAGES, tool_choice={"type": "any", "disable_parallel_tool_use": is_single}, **eager)
        assert (len(said.calls) == 1) == is_single


def test_an_effort_alone_does_not_make_anthropics_api_think(apis):
    assert apis.prompt(MESSAGES, output_config={"effort": "high"}) == apis.prompt(MESSAGES)


def test_anthropic_names_the_stop_string_and_a_full_context(apis, serve, scripted):
    assert apis.whole(MESSAGES, prefill("Sing"), stop_sequences=["x", " da"])["stop_sequence"] == " da"
    with serve(scripted.model, context=256, threads=1) as server:
        assert server.call(MESSAGES, body_for(MESSAGES, prefill("Sing"), 999))["stop_reason"] == (
            "model_context_window_exceeded"
        )


@pytest.mark.parametrize("route", ROUTES)
def test_with_tools_and_a_format_the_model_may_call_or_answer(apis, scripted, route):
    format_ = {"type": "json_schema", "name": "n", "schema": {"const": "Noon"}}
    fields = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": format_}},
        RESPONSES: {"text": {"format": format_}},
        MESSAGES: {"output_config": {"format": format_}},
    }[route] | {"tools": [TOOL[route]], "limit": 200}
    assert [name for name, _ in agreed(apis, route, **fields).calls] == ["get_time"]

    unwilling = {"logit_bias": {scripted.ids[token]: -1000 for token in ("<function", "<", "Ġ", "Ċ", "\n\n")}}
    assert json.loads(agreed(apis, route, **fields, **unwilling).text) == "Noon"
    required = {"type": "any"} if route == MESSAGES else "required"
    assert agreed(apis, route, **fields, tool_choice=required).calls


def test_a_strict_tool_gets_its_required_parameters_and_allowed_values(apis):
    unit = {"type": "string", "enum": ["a<b"]}
    schema = {"type": "object", "properties": {"unit": unit}, "required": ["unit"], "additionalProperties": False}
    tool = {"type": "function", "function": FUNCTION | {"parameters": schema, "strict": True}}
    ((_, arguments),) = agreed(apis, CHAT, tools=[tool], limit=200, parallel_tool_calls=False).calls
    assert json.loads(arguments) == {"unit": "a<b"}


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (
            {"type": "namespace", "name": "clock", "description": "", "tools": [TOOL[RESPONSES]]},
            {"type": "function_call", "namespace": "clock", "name": "get_time", "arguments": OSLO},
        ),
        ({"type": "custom", "name": "get_time"}, {"type": "custom_tool_call", "name": "get_time", "input": "Oslo"}),
        (
            {"type": "tool_search", "execution": "client", "parameters": FUNCTION["parameters"]},
            {"type": "tool_search_call", "arguments": {"city": "Oslo"}},
        ),
    ],
)
def test_a_call_comes_back_as_the_kind_of_tool_that_was_offered(apis, tool, expected):
    with (
        openai.OpenAI(base_url=f"{apis.url}/v1", api_key="none", max_retries=0) as client,
        client.responses.stream(**body_for(RESPONSES, [ASK], tools=[tool])) as events,
    ):
        streamed = events.get_final_response().output[0].to_dict()
    for item in (streamed, apis.whole(RESPONSES, tools=[tool])["output"][0]):
        assert item.items() >= expected.items()
        assert ">Oslo</param>" in apis.prompt(RESPONSES, [ASK, item, ASK], tools=[tool])


def test_custom_tools_and_legacy_functions_in_chat(apis):
    custom = {"tools": [{"type": "custom", "custom": {"name": "get_time"}}]}
    (call,) = apis.whole(CHAT, **custom)["choices"][0]["message"]["tool_calls"]
    with open_stream(apis.url + CHAT, body_for(CHAT, **custom)) as lines:
        (streamed,) = [
            call for event in events_of(lines) for call in event["choices"][0]["delta"].get("tool_calls", ())
        ]
    assert call["custom"] == streamed["custom"] == {"name": "get_time", "input": "Oslo"}

    legacy = {"functions": [FUNCTION], "function_call": {"name": "get_time"}}
    (choice,) = apis.whole(CHAT, **legacy)["choices"]
    assert (choice["finish_reason"], choice["message"]["function_call"]["arguments"]) == ("function_call", OSLO)
    deltas = [event["choices"][0]["delta"].get("function_call", {}) for event in apis.events(CHAT, **legacy)]
    assert "".join(delta.get("arguments", "") for delta in deltas) == OSLO


def test_thinking_that_the_client_does_not_read_comes_back(apis):
    thinking, *_ = apis.whole(MESSAGES, thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert thinking["thinking"] == ""
    assert THOUGHT in apis.prompt(MESSAGES, [ASK, {"role": "assistant", "content": [thinking]}, ASK])

    item, *_ = apis.whole(RESPONSES, include=["reasoning.encrypted_content"], **THINK[RESPONSES])["output"]
    assert THOUGHT in apis.prompt(RESPONSES, [ASK, item | {"content": None}, ASK])


@pytest.mark.parametrize("alternatives", [0, 2])
def test_log_probabilities(apis, alternatives):
    asked = {"turns": prefill("Say"), "top_logprobs": alternatives}
    chunks = [event["choices"][0].get("logprobs") for event in apis.events(CHAT, logprobs=True, **asked)]
    for entries in (
        apis.whole(CHAT, logprobs=True, **asked)["choices"][0]["logprobs"]["content"],
        [entry for chunk in chunks if chunk for entry in chunk["content"]],
        apis.whole(RESPONSES, include=["message.output_text.logprobs"], **asked)["output"][0]["content"][0]["logprobs"],
    ):
        assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [
            ("中", alternatives),
            (" twice", alternatives),
        ]


def test_several_choices_have_one_usage(apis):
    asked = {"turns": prefill("Sing"), "limit": 3, "n": 2}
    (usage,) = [e["usage"] for e in apis.events(CHAT, stream_options={"include_usage": True}, **asked) if "usage" in e]
    assert usage["completion_tokens"] == apis.whole(CHAT, **asked)["usage"]["completion_tokens"] == 6
