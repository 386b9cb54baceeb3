"""Every part of a request reaches the model in its order, or is refused by name."""

import hashlib
import json
import re
import urllib.request

import pytest
from api_calls import ASK, CHAT, FUNCTION, MESSAGES, RESPONSES, ROUTES, TOOL, body_for, refusal_of
from harness import DIRECT, request

from dspark.runtime.lockfile import load_lockfile


def text(words, kind="text"):
    return {"type": kind, "text": words}


def turn(role, *parts, **fields):
    return {"role": role, "content": list(parts), **fields}


def assert_all_marks_in_order(prompt, request_parts):
    """The requests below number their pieces P01, P02 and so on."""
    marks = sorted(set(re.findall(r"P\d\d", json.dumps(request_parts))))
    assert re.findall(r"P\d\d", prompt) == marks


def test_the_tests_have_the_template_of_the_2b_model(scripted):
    pinned = load_lockfile().checkpoints["minicpm5-2b-w4"].files["chat_template.jinja"]
    assert hashlib.sha256(scripted.template.encode()).hexdigest() == pinned.sha256


def test_every_part_of_a_chat_request_reaches_the_model(apis):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "P07"}}
    function = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": '{"city": "P14"}'}}
    custom = {"id": "2", "type": "custom", "custom": {"name": "patch", "input": "P15"}}
    fields = {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "n", "description": "P03", "schema": {"type": "object", "description": "P04"}},
        },
        "tools": [
            {"type": "function", "function": FUNCTION | {"description": "P05"}},
            {"type": "custom", "custom": {"name": "patch", "description": "P06", "format": grammar}},
        ],
        "turns": [
            turn("system", text("P01"), text("P02")),
            {"role": "developer", "content": "P08"},
            turn("user", text("P10"), name="P09"),
            turn("assistant", {"type": "refusal", "refusal": "P12"}, reasoning="P11", refusal="P13")
            | {"tool_calls": [function, custom]},
            turn("tool", text("P16"), text("P17"), tool_call_id="1"),
            {"role": "tool", "tool_call_id": "2", "content": "P18"},
            {"role": "assistant", "function_call": {"name": "get_time", "arguments": "{city: P19"}},
            {"role": "function", "name": "get_time", "content": "P20"},
        ],
    }
    assert_all_marks_in_order(apis.prompt(CHAT, **fields), fields)


def test_every_part_of_a_responses_request_reaches_the_model(apis):
    def function(name, description):
        return TOOL[RESPONSES] | {"name": name, "description": description}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "P07"}
    fields = {
        "instructions": "P01",
        "tools": [
            function("a", "P02") | {"output_schema": {"title": "P03"}, "parameters": None, "strict": None},
            {"type": "namespace", "name": "clock", "description": "P04", "tools": [function("b", "P05")]},
            {"type": "custom", "name": "patch", "description": "P06", "format": grammar},
            {"type": "tool_search", "execution": "client", "description": "P08", "parameters": {"type": "object"}},
        ],
        "turns": [
            {"type": "additional_tools", "role": "developer", "tools": [function("c", "P09")]},
            turn("developer", text("P11", "input_text"), text("P12", "input_text"), type="message"),
            {"role": "user", "content": "P13"},
            {"type": "reasoning", "summary": [], "content": [text(mark, "reasoning_text") for mark in ("P14", "P15")]},
            {"role": "assistant", "content": "P16"},
            {"type": "reasoning", "summary": [text("P17", "summary_text")], "content": None},
            turn("assistant", text("P18", "output_text"), {"type": "refusal", "refusal": "P19"}),
            {"type": "function_call", "call_id": "1", "name": "b", "namespace": "P20", "arguments": '{"city": "P21"}'},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "P22"},
            {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {"query": "P23"}},
            {"role": "assistant", "content": "P24"},
            {"type": "function_call_output", "call_id": "1", "output": [text("P25", "input_text")]},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "P26"},
            {"type": "tool_search_output", "call_id": "3", "tools": [function("d", "P27")]},
        ],
    }
    assert_all_marks_in_order(apis.prompt(RESPONSES, **fields), fields)


def test_every_part_of_a_messages_request_reaches_the_model(apis):
    document = {"type": "document", "title": "P06", "context": "P07", "source": {"type": "text", "data": "P08"}}
    found = {"type": "search_result", "title": "P15", "source": "P16", "content": [text("P17")]}
    results = [text("P14"), found, {"type": "tool_reference", "tool_name": "P18"}]
    fields = {
        "system": [text("P01") | {"cache_control": {"type": "ephemeral"}}, text("P02")],
        "tools": [TOOL[MESSAGES] | {"description": "P03", "input_examples": [{"city": "P04"}], "defer_loading": True}],
        "turns": [
            turn("user", text("P05"), document, {"type": "document", "source": {"type": "content", "content": "P09"}}),
            turn(
                "assistant",
                {"type": "thinking", "thinking": "P10", "signature": ""},
                text("P11"),
                {"type": "tool_use", "id": "1", "name": "get_time", "input": {"city": "P12"}},
                text("P13"),
            ),
            turn(
                "user", {"type": "tool_result", "tool_use_id": "1", "content": results, "is_error": True}, text("P19")
            ),
            {"role": "system", "content": "P20"},
        ],
    }
    prompt = apis.prompt(MESSAGES, **fields)
    assert_all_marks_in_order(prompt, fields)
    assert "<tool_response>\nError:\nP14" in prompt


@pytest.mark.parametrize("route", ROUTES)
def test_a_null_is_the_same_as_no_field(apis, route):
    nulls = dict.fromkeys(
        ["tools", "tool_choice", "stop", "system", "instructions", "reasoning", "text", "thinking", "response_format"]
    )
    turns = [ASK, {"role": "assistant", "content": "Noon."}, ASK]
    dumped = [each | dict.fromkeys(["name", "tool_calls", "function_call", "refusal", "audio"]) for each in turns]
    assert apis.prompt(route, dumped, **nulls) == apis.prompt(CHAT, turns)


@pytest.mark.parametrize(
    ("route", "counter"),
    [(CHAT, "/input_tokens"), (RESPONSES, "/input_tokens"), (MESSAGES, "/count_tokens")],
)
def test_counting_sees_the_same_prompt(apis, route, counter):
    tokens = request(f"{apis.url}/tokenize", {"content": apis.prompt(route, tools=[TOOL[route]])})["tokens"]
    assert request(apis.url + route + counter, body_for(route, tools=[TOOL[route]]))["input_tokens"] == len(tokens)


@pytest.mark.parametrize("route", ROUTES)
def test_several_last_messages_from_the_assistant_are_continued_as_one(apis, route):
    turns = [ASK, *({"role": "assistant", "content": words} for words in ("One", "Two"))]
    assert apis.prompt(route, turns).endswith("</think>\n\nOne\nTwo")


@pytest.mark.parametrize("rest", ["; cc_entrypoint=cli; cch=a5145;", "; cc_entrypoint=sdk-cli;", ""])
def test_the_stamp_of_claude_code_does_not_change_the_prompt(apis, rest):
    stamp, system = f"x-anthropic-billing-header: cc_version=2.1.7.e3f{rest}", "Be brief; be kind."
    expected = apis.prompt(MESSAGES, system=system)
    assert apis.prompt(MESSAGES, system=[text(stamp), text(system)]) == expected
    assert apis.prompt(MESSAGES, system=f"{stamp}\n\n{system}") == expected


def test_what_is_meant_for_one_turn_is_shown_for_that_turn_alone(apis):
    answer, note = {"role": "assistant", "content": "Noon."}, {"role": "system", "content": "Be brief."}
    brief = note | {"clear_at": "next_user_message"}
    assert apis.prompt(MESSAGES, [ASK, brief, answer, ASK, brief]) == apis.prompt(MESSAGES, [ASK, answer, ASK, note])

    thought = {"type": "reasoning", "summary": [text("Hm.", "summary_text")]}
    prompt = apis.prompt(RESPONSES, [ASK, thought, answer, ASK, thought, answer], reasoning={"context": "current_turn"})
    assert prompt == apis.prompt(RESPONSES, [ASK, answer, ASK, thought, answer])


def test_only_allowed_tools_are_shown(apis):
    other = FUNCTION | {"name": "get_date"}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL[CHAT]]}}
    expected = apis.prompt(CHAT, tools=[TOOL[CHAT]])
    assert (
        apis.prompt(CHAT, tools=[{"type": "function", "function": other}, TOOL[CHAT]], tool_choice=choice) == expected
    )

    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "get_time"}]}
    assert apis.prompt(RESPONSES, tools=[TOOL[RESPONSES] | other, TOOL[RESPONSES]], tool_choice=choice) == expected


@pytest.mark.parametrize(
    ("route", "hosted", "fields"),
    [
        (
            RESPONSES,
            "web_search",
            {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {}}
            | {"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}, "parallel_tool_calls": False},
        ),
        (
            MESSAGES,
            "web_search_20250305",
            {"metadata": {"user_id": "u"}, "context_management": {"edits": [{"type": "clear_thinking_20251015"}]}},
        ),
    ],
)
def test_what_agents_always_send_is_accepted_and_hosted_tools_are_named(apis, route, hosted, fields):
    body = body_for(route, tools=[TOOL[route], {"type": hosted, "name": "web_search"}], **fields)
    with DIRECT.open(urllib.request.Request(f"{apis.url}{route}?beta=true", json.dumps(body).encode())) as reply:
        assert reply.headers["X-Dspark-Left-Out"] == hosted
        assert b"Oslo" in reply.read()


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
PICTURE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"turns": []}, "'messages'"),
        (CHAT, {"turns": ["Hi"]}, "'messages[0]' must be an object"),
        (CHAT, {"turns": [ASK, {"role": "robot", "content": "Hi"}]}, "'messages[1].role' is 'robot'"),
        (CHAT, {"turns": [turn("user", {"type": "file", "file": {}})]}, "'messages[0].content[0].type' is 'file'"),
        (CHAT, {"turns": [turn("user", text(5))]}, "'messages[0].content[0].text' must be a string"),
        (CHAT, {"tools": [{"type": "function"}]}, "'tools[0].function.name' is required"),
        (CHAT, {"modalities": ["text", "audio"]}, "'modalities[1]' is 'audio'"),
        (CHAT, {"web_search_options": {}}, "'web_search_options'"),
        (CHAT, {"tool_choice": 5}, "'tool_choice'"),
        (CHAT, {"response_format": "json"}, "'response_format'"),
        (CHAT, {"turns": [ASK, turn("assistant", text("Hi"))], "response_format": {"type": "json_object"}}, "not fit"),
        (CHAT, {"stream": "yes"}, "'stream'"),
        (CHAT, {"logit_bias": {"999999": 1}}, "999999"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'previous_response_id'"),
        (RESPONSES, {"conversation": "conv_1"}, "'conversation'"),
        (RESPONSES, {"background": True}, "'background'"),
        (RESPONSES, {"prompt": {"id": "p"}}, "'prompt'"),
        (RESPONSES, {"turns": [{"id": "msg_1"}]}, "'input[0]' is an item_reference"),
        (RESPONSES, {"turns": [{"type": "compaction"}]}, "'input[0].type' is 'compaction'"),
        (RESPONSES, {"turns": [turn("user", {"type": "input_file"})]}, "'input_file'"),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "s"}]}, "'tools[0].type' is 'mcp'"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "'tool_choice.type'"),
        (MESSAGES, {"turns": [turn("user", PDF)]}, "'messages[0].content[0].source.type' is 'base64'"),
        (MESSAGES, {"turns": [turn("user", PICTURE)]}, "image input is not supported: this model reads text only"),
        (MESSAGES, {"turns": [ASK, turn("assistant", {"type": "server_tool_use"})]}, "'server_tool_use'"),
        (MESSAGES, {"turns": [{"role": "user"}]}, "'messages[0].content' is required"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        (MESSAGES, {"mcp_servers": [{"type": "url"}]}, "'mcp_servers'"),
        (MESSAGES, {"thinking": {"type": "sometimes"}}, "'thinking.type'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(apis, route, fields, named):
    assert named in apis.refusal(route, **fields)


def test_a_long_prompt_is_refused_in_each_apis_words(apis):
    errors = {
        route: refusal_of(apis.url + route, body_for(route, [{"role": "user", "content": "z" * 9000}]))[1]
        for route in ROUTES
    }
    assert all("--ctx" in reply["error"]["message"] for reply in errors.values())
    assert errors[CHAT]["error"]["code"] == errors[RESPONSES]["error"]["code"] == "context_length_exceeded"
    assert errors[MESSAGES]["type"] == "error"
    assert errors[MESSAGES]["error"]["message"].startswith("prompt is too long: 90")


def test_past_calls_are_refused_if_the_template_would_drop_them(serve, small):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    with serve(small.target, threads=1) as plain:
        status, reply = refusal_of(plain.engine.client.url + CHAT, body_for(CHAT, [ASK, called, ASK]))
    assert (status, "past tool calls" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_reasoning_format_is_refused_by_name(apis, route):
    assert "reasoning_format" in apis.refusal(route, reasoning_format="sideways")
