"""Ollama's API through its official client, with one model and with several."""

import json
from datetime import UTC, datetime

import ollama
import pytest
from api_calls import ASK, CHAT, FUNCTION, TOOL, prefill, refusal_of
from harness import request, wait_for
from scripted import THOUGHT

from dspark.runtime.server.command import Launch, router_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

NAME, KEY = "test:latest", "secret"
BEARER = {"Authorization": f"Bearer {KEY}"}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def router(engine, scripted, small, tmp_path_factory):
    """The URL of a server of two models, which needs the key."""
    models = {"test": scripted.model, "org/other": small.target}
    launches = [Launch(name, file, engine=engine, threads=1, extra=("--temp", "0")) for name, file in models.items()]
    address = Address(port=claim_port(LOOPBACK, 0), key=KEY)
    with run_server(router_command(launches, 2), address, tmp_path_factory.mktemp("router") / "log") as server:
        yield server.client.url


def client_of(url):
    return ollama.Client(url, headers=BEARER, trust_env=False)


@pytest.fixture(params=["one", "several"])
def client(request):
    with client_of(
        request.getfixturevalue("apis").url if request.param == "one" else request.getfixturevalue("router")
    ) as client:
        yield client


def parts_of(call, stream, **fields):
    parts = list(call(NAME, stream=True, **fields)) if stream else [call(NAME, **fields)]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert {part.model for part in parts} == {NAME}
    return parts


def shown(apis, call):
    """The prompt that a call gives the model."""
    return apis.prompt_of(lambda: call(client_of(apis.url), {"num_predict": 1}))


def test_thinking_and_a_call(client, stream):
    parts = parts_of(client.chat, stream, messages=[ASK], tools=[TOOL[CHAT]], think=True)
    assert "".join(part.message.thinking or "" for part in parts) == THOUGHT
    (call,) = (call for part in parts for call in part.message.tool_calls or ())
    assert (call.function.name, call.function.arguments) == ("get_time", {"city": "Oslo"})
    last = parts[-1]
    assert (last.done_reason, last.eval_count) == ("stop", 11)
    assert last.prompt_eval_count > 100
    assert 0 < last.eval_duration < last.total_duration


def test_a_call_that_was_cut_off_is_not_offered_to_be_run(client, stream):
    parts = parts_of(client.chat, stream, messages=[ASK], tools=[TOOL[CHAT]], think=True, options={"num_predict": 8})
    assert (parts[-1].done_reason, any(part.message.tool_calls for part in parts)) == ("length", False)


@pytest.mark.parametrize(
    "options, text, reason",
    [
        ({"num_predict": 3}, " la di da", "length"),
        ({"stop": [" da"], "num_predict": -1, "num_ctx": 64}, " la di", "stop"),
    ],
)
def test_options_end_a_reply(client, stream, options, text, reason):
    parts = parts_of(client.chat, stream, messages=prefill("Sing"), options=options)
    assert ("".join(part.message.content for part in parts), parts[-1].done_reason) == (text, reason)
    parts = parts_of(client.generate, stream, prompt="Sing", raw=True, options=options)
    assert ("".join(part.response for part in parts), parts[-1].done_reason) == (text, reason)


def test_stop_strings_leave_the_thinking_whole(client, stream):
    parts = parts_of(client.generate, stream, prompt="Hi", think=True, options={"stop": ["me s", "<param"]})
    assert "".join(part.thinking or "" for part in parts) == THOUGHT
    assert "".join(part.response for part in parts) == '<function name="get_time">'


def test_sampling_options_reach_the_sampler(router):
    def text(**options):
        return client_of(router).generate("org/other", "Hi", options={"num_predict": 12} | options).response

    assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)
    assert text(temperature=2, seed=1, top_k=1) == text(repeat_last_n=-1)


@pytest.mark.parametrize("raw", [False, True])
def test_a_format_is_enforced(router, raw):
    def text(wanted, limit):
        options = {"num_predict": limit, "repeat_penalty": 2}
        return client_of(router).generate("org/other", "Hi", format=wanted, raw=raw, options=options).response

    assert json.loads(text(CITY | {"additionalProperties": False}, 200)) == {"city": "Oslo"}
    assert text("json", 3).lstrip("`json \n").startswith("{")


def test_log_probabilities(client, stream):
    fields = {"logprobs": True, "top_logprobs": 2, "options": {"num_predict": 3}}
    for parts in (
        parts_of(client.chat, stream, messages=prefill("Sing"), **fields),
        parts_of(client.generate, stream, prompt="Sing", raw=True, **fields),
    ):
        entries = [entry for part in parts for entry in part.logprobs or ()]
        assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [(" la", 2), (" di", 2), (" da", 2)]


def test_a_conversation_gives_the_prompt_of_chat_completions(apis):
    system, result = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Noon"}
    own = client_of(apis.url).chat(NAME, [ASK], tools=[TOOL[CHAT]], think=True).message
    call = {"id": "1", "type": "function", "function": {"name": FUNCTION["name"], "arguments": '{"city": "Oslo"}'}}
    theirs = {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [call]}
    turns = [system, ASK, own, result | {"tool_name": "get_time"}]
    prompt = shown(apis, lambda client, options: client.chat(NAME, turns, tools=[TOOL[CHAT]], options=options))
    assert prompt == apis.prompt(CHAT, [system, ASK, theirs, result], tools=[TOOL[CHAT]])


def test_generate_goes_on_from_its_context(apis):
    first = client_of(apis.url).generate(NAME, "你好", system="Be brief.", options={"num_predict": 1})
    prompt = shown(apis, lambda client, options: client.generate(NAME, "More", context=first.context, options=options))
    turns = [("system", "Be brief."), ("user", "你好"), ("assistant", first.response), ("user", "More")]
    assert first.response
    assert prompt == apis.prompt(CHAT, [{"role": role, "content": text} for role, text in turns])


def test_a_reply_streams_unless_told_not_to_and_names_unknown_options(apis):
    body = {"model": NAME, "messages": prefill("Sing"), "options": {"num_predict": 2, "warmth": 1}}
    with apis.open("/api/chat", body) as reply:
        assert (reply.headers["Content-Type"], reply.headers["X-Dspark-Left-Out"]) == (
            "application/x-ndjson",
            "options.warmth",
        )
        assert [json.loads(line)["message"]["content"] for line in reply] == [" la", " di", ""]


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"suffix": "}"}, "'suffix'"),
        ({"template": "{{ .Prompt }}"}, "'template'"),
        ({"context": [1, 2, 3]}, "'context'"),
        ({"raw": True, "system": "Be brief."}, "'system'"),
        ({"images": [b"png"]}, "text only"),
        ({"options": {"temperature": "hot"}}, "'options.temperature'"),
        ({"prompt": "y " * 9000}, "--ctx"),
    ],
)
def test_refusals_name_their_cause(client, stream, fields, named):
    with pytest.raises(ollama.ResponseError) as refused:
        parts_of(client.generate, stream, **{"prompt": "Hi"} | fields)
    assert (refused.value.status_code, named in refused.value.error) == (400, True)


def test_models_are_listed_and_described(client, scripted):
    (listed,) = (model for model in client.list().models if model.model == NAME)
    assert (listed.size, len(listed.digest)) == (scripted.model.stat().st_size, 64)
    assert abs(listed.modified_at - datetime.fromtimestamp(scripted.model.stat().st_mtime, UTC)).total_seconds() < 2
    described = client.show(NAME)
    assert (described.details.family, described.details.quantization_level) == ("llama", "Q8_0")
    assert (described.capabilities, described.template) == (["completion", "tools", "thinking"], scripted.template)
    assert described.modelinfo["llama.context_length"] == 8192
    assert client.generate(NAME).done_reason == "load"
    assert {model.model: model.context_length for model in client.ps().models}[NAME] == 8192


def test_only_a_request_for_a_model_loads_it(router):
    def loaded():
        return [model.model for model in client.ps().models]

    client = client_of(router)
    client.generate("org/other")
    request(f"{router}/models/unload", {"model": "org/other"}, BEARER)
    wait_for(lambda: "org/other:latest" not in loaded())
    assert client.show("org/other").capabilities == ["completion"]
    assert "org/other:latest" not in loaded()
    assert client.chat("ORG/Other:latest").done_reason == "load"
    assert "org/other:latest" in loaded()


def test_an_unknown_name_is_told_the_known_ones(router):
    with pytest.raises(ollama.ResponseError, match="'llama3' not found.*org/other, test") as refused:
        client_of(router).chat("llama3", [ASK])
    assert refused.value.status_code == 404
    assert request(router + CHAT, {"model": NAME, "messages": [ASK], "max_tokens": 1}, BEARER)["model"] == "test"


def test_one_model_is_retrieved_by_name(apis, router):
    assert request(f"{apis.url}/v1/models/test")["id"] == "test"
    for name in ("org/other", "org%2Fother", "org/other:latest"):
        assert request(f"{router}/v1/models/{name}", None, BEARER)["id"] == "org/other"
    for url in (apis.url, router):
        status, reply = refusal_of(f"{url}/v1/models/gpt", None, BEARER)
        assert (status, "'gpt' not found" in reply["error"]["message"]) == (404, True)


def test_pulling_succeeds_for_a_model_that_is_served(client):
    assert client.pull(NAME).status == "success"
    assert [part.status for part in client.pull("test", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match="'llama3' not found") as refused:
        client.pull("llama3")
    assert refused.value.status_code == 404


def test_managing_models_is_not_offered(client):
    for call in (client.push, client.create, client.delete, lambda name: client.copy(name, "new")):
        with pytest.raises(ollama.ResponseError, match="not offered"):
            call(NAME)


def test_the_guards_hold_and_speak_in_ollamas_form(router):
    assert request(f"{router}/api/version", None, BEARER)["version"].count(".") == 2
    body = {"model": NAME, "prompt": "Hi"}
    for route, sent, headers, expected in (
        ("/api/tags", None, {}, (401, "API key")),
        ("/api/generate", body, {}, (401, "API key")),
        ("/api/generate", body, BEARER | {"Origin": "https://example.com"}, (403, "--allow-origin")),
        ("/api/generate", body, BEARER | {"Content-Length": str(5 << 20)}, (413, "--max-body")),
    ):
        status, reply = refusal_of(router + route, sent, headers)
        assert (status, expected[1] in reply["error"]) == (expected[0], True)
