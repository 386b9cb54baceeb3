"""Each field of the official clients' requests makes a difference, is refused by name, or is listed in the manual."""

import functools
import json
import pkgutil
import re
import urllib.error

import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, THINK, Apis
from harness import ROOT, request
from sdk_fields import NAMES, SCHEMAS, fields_without_effect
from tiny_embedders import write_embedder

FUNCTIONS = [{"name": name, "parameters": SCHEMAS[0]} for name in NAMES]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLED = ["other", NAMES[1]]
CHAT_CALLS = {"role": "assistant", "tool_calls": [{"id": n, "function": {"name": n, "arguments": {}}} for n in CALLED]}
CHAT_HISTORY = [ASK, CHAT_CALLS], [{"role": "tool", "tool_call_id": NAMES[0], "content": "Noon"}, ASK]
HISTORIES = {
    CHAT: CHAT_HISTORY,
    "/api/chat": CHAT_HISTORY,
    RESPONSES: (
        [ASK, {"type": "reasoning", "summary": [{"text": "Hm."}]}]
        + [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in CALLED],
        [{"type": "function_call_output", "call_id": NAMES[0], "output": "Noon"}, ASK],
    ),
    MESSAGES: (
        [ASK, {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": name} for name in CALLED]}],
        [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": NAMES[0], "content": "Noon"}]}, ASK],
    ),
}
"""What surrounds the message that is tried, so that its ids and names have calls and a result to pair with."""
USUAL = {
    CHAT: THINK[CHAT] | {"max_tokens": 1, "tools": CHAT_TOOLS},
    RESPONSES: THINK[RESPONSES] | {"max_output_tokens": 1, "tools": [{"type": "function"} | f for f in FUNCTIONS]},
    MESSAGES: THINK[MESSAGES] | {"max_tokens": 1, "tools": [{"name": name} for name in NAMES]},
    "/v1/completions": {"prompt": "Sing", "max_tokens": 1},
    "/api/chat": {"stream": False, "max_tokens": 1},
    "/api/generate": {"prompt": "Hi", "stream": False, "max_tokens": 1},
    "/v1/embeddings": {"input": "a b"},
    "/api/embed": {"input": "a b"},
    "/api/embeddings": {"prompt": "a b"},
}
TYPES = [
    (CHAT, "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming"),
    (RESPONSES, "openai.types.responses.response_create_params:ResponseCreateParamsStreaming"),
    (MESSAGES, "anthropic.types.message_create_params:MessageCreateParamsStreaming"),
    (MESSAGES, "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming"),
    ("/v1/completions", "openai.types.completion_create_params:CompletionCreateParamsStreaming"),
    ("/api/chat", "ollama._types:ChatRequest"),
    ("/api/generate", "ollama._types:GenerateRequest"),
    ("/v1/embeddings", "openai.types.embedding_create_params:EmbeddingCreateParams"),
    ("/api/embed", "ollama._types:EmbedRequest"),
    ("/api/embeddings", "ollama._types:EmbeddingsRequest"),
]
TESTED_ELSEWHERE = {
    *("strict", "disable_parallel_tool_use"),  # these show only with a wrong call, or a second one
    *("signature", "encrypted_content", "summary.text"),  # where the thinking itself is missing
    *("include_usage", "truncate", "budget_tokens"),  # with a stream, a long text, or long thinking
    "input.namespace",  # beside a name
}
CONTENT = ("choices", "output", "content", "message", "response", "thinking", "data", "embedding", "embeddings")


@pytest.fixture(scope="module")
def servers(serve, scripted, tmp_path_factory):
    embedder = write_embedder(tmp_path_factory.mktemp("embedder") / "embedder.gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_SERVER_SLOTS_DEBUG", "1")  # /slots then has the last prompt and all its settings
        with (
            serve(scripted.model, None, "--temp", 0, threads=1) as chat,
            serve(embedder, None, "--embeddings", threads=1, context=512) as embedding,
        ):
            yield [Apis(server.engine.client.url, None) for server in (chat, embedding)]


def listed_in_the_manual(route):
    """The names in the table rows for fields that have no effect."""
    page = (ROOT / "docs" / ("ollama.md" if route.startswith("/api/") else "apis.md")).read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| **Accepted, with no effect**")]
    return set(re.findall(r"`([\w.]+)`", "".join(rows)))


def what_happens(server, route, body):
    """What the model is given and what the client gets, or the words of a refusal or a warning."""
    try:
        with server.open(route, body) as reply:
            if left_out := reply.headers["X-Dspark-Left-Out"]:
                return f"left out: {left_out}"
            kind, text = reply.headers["Content-Type"], reply.read()
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 400, (body, error.read())
            return error.read().decode()
    content = [json.loads(text).get(key) for key in CONTENT] if kind.startswith("application/json") else kind
    (slot,) = request(f"{server.url}/slots")
    return slot["prompt"], slot["params"], re.sub(r'"(call_)?id": "\w+"', "", json.dumps(content))


@pytest.mark.parametrize(("route", "kind"), TYPES)
def test_no_field_is_ignored_in_silence(servers, route, kind):
    @functools.cache
    def sent(body):
        return what_happens(servers["embed" in route], route, json.loads(body))

    def outcome(body, path):
        if route in HISTORIES:
            key, (before, after) = "input" if route == RESPONSES else "messages", HISTORIES[route]
            given = body.get(key, [])
            body = body | {key: given if isinstance(given, str) else [*before, *given, *after]}
        if not isinstance(result := sent(json.dumps(body)), str):
            return result
        assert any(word in result for word in (*path, "text only", "left out: ")), (path, result)
        return None

    def is_excused(path):
        return any(f".{name}." in f".{'.'.join(path)}." for name in excused)

    excused = listed_in_the_manual(route) | TESTED_ELSEWHERE | ({"options"} if "embed" in route else set())
    ignored = set(fields_without_effect(pkgutil.resolve_name(kind), USUAL[route], outcome, is_excused))
    assert ignored == {"model"}  # a lone model answers to any name, which shows that an ignored field is noticed
