"""A call arrives as the model meant it, and a reply keeps to its schema or is an error."""

import itertools
import json
import random
from types import SimpleNamespace

import jinja2
import pytest
from api_calls import CHAT, MESSAGES, RESPONSES, ROUTES, body_for, events_of, open_stream, refusal_of
from harness import request
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import minicpm5_2b_template, write_reciter

from dspark.convert.conversion import convert

TRAPS = ["</param>", "</function>", "<![CDATA[", "]]>", '<function name="f">', "True", "None", "1", "[", "{", "'", '"']
TRAPS += ["\\", "\n", " ", "&amp;", "\x7f", "\x01", "\u200b", "\U000e0001", "é", "😀", "a", "</think>"]
TEXTS = st.lists(st.sampled_from(TRAPS), max_size=4).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3)
)
# The template has no way to write a text that holds the end of its own CDATA.
ARGUMENTS = st.dictionaries(
    st.sampled_from(["a", "b", "file_path", "名"]),
    VALUES.filter(lambda value: not isinstance(value, str) or "]]></param>" not in value),
)
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


@pytest.fixture(scope="module")
def templates(upstream):
    return [
        minicpm5_2b_template(upstream),
        (upstream / "models/templates/openbmb-MiniCPM5-1B.jinja").read_text("utf-8"),
    ]


def schema_of(value):
    """Its members are listed in another order than the value's."""
    if isinstance(value, dict):
        properties = {name: schema_of(value[name]) for name in reversed(value)}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": list(map(schema_of, value))} if value else {}}
    return {"type": TYPES[type(value)]}


def tools_with(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def rendered(template, arguments):
    """The call, as Python's Jinja shows it to the model."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    prompt = environment.from_string(template).render(messages=[{"role": "user", "content": "Go"}, turn], bos_token="")
    return prompt[prompt.index("<function") : prompt.rindex("<|im_end|>")]


def call_with(**texts):
    parameters = "".join(f'<param name="{name}">{text}</param>' for name, text in texts.items())
    return f'<function name="f">{parameters}</function>'


def streamed(replies, template, tools, text, **fields):
    """The final message, once each part of it is seen only to grow."""
    read = replies.read(template, tools, list(text), **fields)
    for before, after in itertools.pairwise(read["messages"]):
        assert after["thinking"].startswith(before["thinking"]) and after["text"].startswith(before["text"])
        assert len(after["calls"]) >= len(before["calls"])
        assert all(
            new[0] == old[0] and new[1].startswith(old[1])
            for old, new in zip(before["calls"], after["calls"], strict=False)
        )
    return SimpleNamespace(**read["messages"][-1], grammar=read["grammar"], start=read["start"])


@settings(max_examples=150)
@given(arguments=ARGUMENTS, is_strict=st.booleans(), is_required=st.booleans(), which=st.sampled_from([0, 1]))
def test_any_arguments_come_back_equal(replies, vocabulary, templates, arguments, is_strict, is_required, which):
    schema = schema_of(arguments)
    if not is_strict:
        del schema["additionalProperties"]
    text, choice = rendered(templates[which], arguments), "required" if is_required else "auto"
    reply = streamed(replies, templates[which], tools_with(schema, strict=is_strict), text, tool_choice=choice)
    assert vocabulary.admits(reply.grammar, reply.start * is_required + text)
    assert [(name, json.dumps(json.loads(given))) for name, given in reply.calls] == [("f", json.dumps(arguments))]
    assert not reply.text


PIECES = [*TRAPS, '<function name="', '<param name="a">', '<param name="b">', '<param name="', '">', "`", ":", ","]
PIECES += ["]", "}", "\\x", "\\ud83d", "1e999", "-", "<think>", "<", call_with(a="[1]", b="x")]


@settings(max_examples=300)
@given(text=st.lists(st.sampled_from(PIECES), max_size=14).map("".join), thinks=st.booleans())
def test_whatever_the_model_writes_only_an_unclosed_call_is_not_json(replies, templates, text, thinks):
    tools = tools_with({"properties": {"a": {"type": "array"}, "b": {"type": ["string", "null"]}}})
    reply = streamed(replies, templates[0], tools, f'<function name="f">{text}]]></param></function>', thinks=thinks)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in reply.calls[:-1])
    streamed(replies, templates[0], tools, text, thinks=thinks)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "None", None),
        ({"type": "number", "minimum": 0, "maximum": 1}, "1e-07", 1e-7),
        ({"type": "array"}, "<![CDATA[['a<b']]]>", ["a<b"]),
        ({"type": "array", "items": {"enum": ["it's", True]}}, '["it\'s", True]', ["it's", True]),
        ({"type": "array", "items": {"type": "string", "format": "date"}}, "['2026-12-31']", ["2026-12-31"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}, "95", "95"),
        ({"type": ["string", "null"]}, "[TODO] 'it", "[TODO] 'it"),
        ({"properties": {"k": {"type": "integer"}}}, "{'ké': None, 'k': 1}", {"ké": None, "k": 1}),
        ({}, "Oslo", "Oslo"),
        ({}, '"Oslo"', '"Oslo"'),
        ({}, "{'k': (1)}", "{'k': (1)}"),
        ({"$ref": "https://example.com/a"}, "[1]", [1]),
        ({"type": "string", "pattern": r"(a)\1"}, "aa", "aa"),
        ({"type": "string", "pattern": "^[ab]*a[ab]{30}$"}, "a", "a"),
        ({"type": "dict", "required": True}, "{'k': 1}", {"k": 1}),
    ],
)
def test_a_value_is_allowed_and_read_by_its_schema(replies, vocabulary, templates, schema, text, value):
    reply = streamed(replies, templates[0], tools_with({"properties": {"a": schema}}), call_with(a=text))
    assert vocabulary.admits(reply.grammar, call_with(a=text))
    assert [json.dumps(json.loads(arguments)) for _, arguments in reply.calls] == [json.dumps({"a": value})]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "maxLength": 3}, "<![CDATA[a<b]]>", "Oslo"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2025-02-29"),
        ({"enum": ["a", None]}, "None", "b"),
        ({"type": "integer"}, "1", "None"),
        ({"type": "number", "maximum": 1}, "0.95", "95"),
    ],
)
def test_the_grammar_holds_a_strict_tool_to_more(replies, vocabulary, templates, schema, good, bad):
    grammar = replies.read(templates[0], tools_with({"properties": {"a": schema}, "required": ["a"]}, strict=True), [])[
        "grammar"
    ]
    allowed = [vocabulary.admits(grammar, text) for text in (call_with(a=good), call_with(a=bad), call_with())]
    assert allowed == [True, False, False]


def test_a_parameter_that_is_not_listed_is_not_renamed(replies, vocabulary, templates):
    def allowed(parameters):
        grammar = replies.read(templates[0], tools_with(parameters), [])["grammar"]
        return [
            vocabulary.admits(grammar, text) for text in (call_with(days="1"), call_with(day="x"), call_with(days="x"))
        ]

    listed = {"properties": {"days": {"type": "integer"}}}
    assert allowed(listed) == [True, True, False]
    assert allowed(listed | {"additionalProperties": False}) == [True, False, False]
    assert allowed({}) == [False, False, False]


ANY, CALL = tools_with({"type": "object"}), call_with(a="1")


@pytest.mark.parametrize(
    ("text", "thinking", "answer", "n_calls"),
    [
        (f"So. {CALL}", "So. ", "", 1),
        (f"So. {CALL}\n{CALL}\n", "So. ", "", 2),
        (f"So. {CALL}</think>\n\n", "So. ", "", 1),
        (f"Try {CALL} first? No. {CALL}", f"Try {CALL} first? No. ", "", 1),
        (f"Try {CALL}</think>No.", f"Try {CALL}", "No.", 0),
        (f"Try {CALL}</think>{CALL}", f"Try {CALL}", "", 1),
        (f"Try {CALL} or not.", f"Try {CALL} or not.", "", 0),
        (f"Try {CALL[:-3]}", f"Try {CALL[:-3]}", "", 0),
        ('Not <function name="g"></function>', 'Not <function name="g"></function>', "", 0),
    ],
)
def test_calls_that_end_the_thinking_are_made(replies, templates, text, thinking, answer, n_calls):
    reply = streamed(replies, templates[0], ANY, text, thinks=True)
    assert (reply.thinking, reply.text, reply.calls) == (thinking, answer, [["f", '{"a":1}']] * n_calls)


def test_a_required_call_may_come_while_thinking_is_open(replies, vocabulary, templates):
    read = replies.read(templates[0], ANY, [], thinks=True, tool_choice="required")
    allowed = [
        vocabulary.admits(read["grammar"], read["start"] + text)
        for text in (f"So. {CALL}", "So.", f"</think>So. {CALL}")
    ]
    assert allowed == [True, False, False]


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_other_templates_take_a_tool_with_any_schema(replies, vocabulary, upstream, name):
    odd = {"a": {"$ref": "https://example.com/a"}, "b": {"pattern": r"(a)\1"}, "c": {"type": "str"}, "d": {"$ref": "#"}}
    template = (upstream / f"models/templates/{name}.jinja").read_text("utf-8")
    with vocabulary.sampler(replies.read(template, tools_with({"properties": odd}), [])["grammar"]) as sampler:
        assert vocabulary.allowed(sampler)


def random_value(rng, depth=0):
    scalars = [None, True, False, rng.randrange(-99, 99), rng.random() ** 9, "".join(rng.choices(TRAPS[4:-1], k=3))]
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3) * (depth < 2))]
    return rng.choice([rng.choice(scalars), items, dict(zip("ba", items, strict=False))])


SAMPLES = [{name: random_value(random.Random(f"{seed}{name}")) for name in "ab"} for seed in range(12)]
PROSE = ["It prints <function f at 0x7f00>.", 'Write `<function name="g">` for it.']
TWICE, CUT = call_with(a="[7, 7]"), '<function name="f"><param name="a">[7'


@pytest.fixture(scope="module")
def reciter(serve, templates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    texts = [rendered(templates[0], sample) for sample in SAMPLES] + [*PROSE, TWICE, "[7,7]", "[7,8]"]
    ids = write_reciter(folder, templates[0], texts)
    convert(folder, folder / "model.gguf", "f32")
    with serve(folder / "model.gguf", None, "--temp", 0, threads=1) as server:

        def saying(route, text, /, **fields):
            return server.engine.client.url + route, body_for(route, logit_bias=[[ids[text], 50]], **fields)

        yield saying


def test_a_model_that_writes_the_templates_calls_is_understood(reciter, templates):
    for sample in SAMPLES:
        tools = tools_with(schema_of(sample), strict=True)
        (choice,) = request(*reciter(CHAT, rendered(templates[0], sample), tools=tools))["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "tool_calls"
        assert json.dumps(json.loads(call["function"]["arguments"])) == json.dumps(sample)


@pytest.mark.parametrize("text", PROSE)
def test_prose_about_functions_is_no_call(reciter, text):
    (choice,) = request(*reciter(CHAT, text, tools=ANY))["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", text)


def test_a_turn_that_ends_within_a_call_is_reported_as_cut(reciter):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": CUT}]
    assert request(*reciter(CHAT, "[7,8]", turns=turns, tools=ANY))["choices"][0]["finish_reason"] == "length"


SET = {"type": "array", "uniqueItems": True}


def format_of(route, schema):
    given = {"type": "json_schema", "name": "n", "schema": schema}
    return {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": given}},
        RESPONSES: {"text": {"format": given}},
        MESSAGES: {"output_config": {"format": given}},
    }[route]


def tool_of(route, schema, is_strict):
    parameters = {"type": "object", "properties": {"a": schema}}
    function = {"name": "f", "strict": is_strict, "input_schema" if route == MESSAGES else "parameters": parameters}
    forms = {CHAT: {"type": "function", "function": function}, RESPONSES: {"type": "function"} | function}
    return {"tools": [forms.get(route, function)]}


def error_of(url, body, stream):
    if not stream:
        return json.dumps(refusal_of(url, body)[1])
    with open_stream(url, body) as lines:
        return json.dumps([event for event in events_of(lines) if "error" in event or event.get("type") == "error"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_finished_reply_that_breaks_its_schema_is_an_error(reciter, route, stream):
    assert "[7,8]" in json.dumps(request(*reciter(route, "[7,8]", **format_of(route, SET))))
    assert "`uniqueItems`" in error_of(*reciter(route, "[7,7]", **format_of(route, SET)), stream)

    assert "[7,7]" in json.dumps(request(*reciter(route, TWICE, **tool_of(route, SET, False))), separators=",:")
    assert "`uniqueItems` is broken at /a" in error_of(*reciter(route, TWICE, **tool_of(route, SET, True)), stream)


def test_the_other_routes_check_a_reply_too(reciter):
    url, body = reciter("/completion", "[7,7]", prompt="Go", json_schema=SET)
    assert "`uniqueItems`" in error_of(url, body, False)
    url, body = reciter("/api/chat", "[7,7]", format=SET, stream=False)
    assert "`uniqueItems`" in error_of(url, body, False)


@pytest.mark.parametrize("route", ROUTES)
def test_a_schema_that_cannot_be_obeyed_is_refused_in_its_own_words(reciter, route):
    remote = {"$ref": "https://example.com/a"}
    for fields, start in ((format_of(route, remote), "In the schema"), (tool_of(route, remote, True), "The tool 'f'")):
        status, reply = refusal_of(*reciter(route, TWICE, **fields))
        assert status == 400 and reply["error"]["message"].startswith(start) and "`$ref`" in reply["error"]["message"]
