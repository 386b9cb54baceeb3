"""Calls the three APIs, and holds every reply and event to the official clients' types."""

import functools
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from harness import DIRECT, request

CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": "What time is it in Oslo?"}
FUNCTION = {
    "name": "get_time",
    "description": "The time.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOL = {
    CHAT: {"type": "function", "function": FUNCTION},
    RESPONSES: {"type": "function", **FUNCTION},
    MESSAGES: {"name": "get_time", "input_schema": FUNCTION["parameters"]},
}
THINK = {
    CHAT: {"reasoning_effort": "low"},
    RESPONSES: {"reasoning": {"effort": "low"}},
    MESSAGES: {"thinking": {"type": "adaptive"}},
}


@functools.cache
def official_type(route, is_event):
    """The clients take seconds to import, which other tests should not pay."""
    import anthropic.types
    import openai.types.chat
    import openai.types.responses
    import pydantic

    types = {
        CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }
    return pydantic.TypeAdapter(types[route][is_event])


def body_for(route, turns=(ASK,), limit=40, **fields):
    keys = ("input", "max_output_tokens") if route == RESPONSES else ("messages", "max_tokens")
    return {"model": "test", keys[0]: turns, keys[1]: limit} | fields


def prefill(text):
    """The scripted model goes on with the line that starts so."""
    return [ASK, {"role": "assistant", "content": text}]


def open_stream(url, body):
    return DIRECT.open(urllib.request.Request(url, json.dumps(body | {"stream": True}).encode()), timeout=60)


def events_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def refusal_of(url, body, headers=None):
    """The status and the body of a request that must fail."""
    try:
        reply = request(url, body, headers)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)
    raise AssertionError(f"accepted: {reply}")


@dataclass
class Apis:
    url: str
    prompts: Path

    def open(self, route, body):
        return DIRECT.open(urllib.request.Request(self.url + route, json.dumps(body).encode()), timeout=60)

    def whole(self, route, turns=(ASK,), **fields):
        reply = request(self.url + route, body_for(route, turns, **fields))
        official_type(route, False).validate_python(reply)
        return reply

    def events(self, route, turns=(ASK,), **fields):
        with open_stream(self.url + route, body_for(route, turns, **fields)) as lines:
            events = [event for event in events_of(lines) if event.get("type") != "ping"]
        return [event for event in events if official_type(route, True).validate_python(event)]

    def prompt(self, route, turns=(ASK,), **fields):
        return self.prompt_of(lambda: self.whole(route, turns, limit=1, **fields))

    def prompt_of(self, call):
        """What the model is shown."""
        for file in self.prompts.iterdir():
            file.unlink()
        call()
        (file,) = self.prompts.iterdir()
        logged = file.read_text(encoding="utf-8")  # as tokens, if a message could have spelt a special one
        if logged.startswith("["):
            return request(f"{self.url}/detokenize", {"model": "test", "tokens": json.loads(logged)})["content"]
        return logged

    def refusal(self, route, turns=(ASK,), **fields):
        status, reply = refusal_of(self.url + route, body_for(route, turns, **fields))
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
        return reply["error"]["message"]
