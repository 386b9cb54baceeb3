"""A stream is never silent for long, in events that each API's client accepts."""

import json
from contextlib import ExitStack

import ollama
import pytest
from api_calls import ASK, CHAT, MESSAGES, RESPONSES, ROUTES, body_for, events_of, official_type, open_stream
from harness import request, wait_for

from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

OLLAMA = "/api/chat"
ENDLESS = {"grammar": "root ::= [a-z] root", "loop_limit": 0, "limit": -1}


@pytest.fixture(scope="module", params=["one", "several"])
def url(request, engine, small, tmp_path_factory):
    """It has one slot, and takes a prompt a token at a time."""
    extra = ("--sse-ping-interval", "1", "--batch-size", "1", "--context-shift")
    launches = [Launch(name, small.target, engine=engine, threads=1, extra=extra) for name in ("test", "other")]
    command = router_command(launches, 1) if request.param == "several" else server_command(launches[0])
    with run_server(command, Address(port=claim_port(LOOPBACK, 0)), tmp_path_factory.mktemp("log") / "log") as server:
        yield server.client.url


def events_at(stack, url, route, turns=(ASK,), **fields):
    """Greedy, as a sampled reply may end before its limit."""
    body = body_for(route, turns, 2, temperature=0, **fields)
    body |= {"options": {"num_predict": 2, "temperature": 0}} if route == OLLAMA else {}
    lines = stack.enter_context(open_stream(url + route, body))
    return map(json.loads, lines) if route == OLLAMA else events_of(lines)


def is_keep_alive(route, event):
    if route == OLLAMA:
        return not (reply := ollama.ChatResponse(**event)).done and reply.message.content == ""
    if route == MESSAGES:
        return event == {"type": "ping"}
    official_type(route, True).validate_python(event)
    return event["choices"][0]["delta"] == {} if route == CHAT else event["type"] == "response.in_progress"


def occupy(stack, url):
    next(stack.enter_context(open_stream(url + CHAT, body_for(CHAT, **ENDLESS))))


def test_a_request_that_waits_gets_events_and_then_its_reply_or_its_refusal(url):
    too_long = [{"role": "user", "content": "y " * 9000}]
    with ExitStack() as stack:
        with ExitStack() as busy:
            occupy(busy, url)
            streams = {route: events_at(stack, url, route) for route in (*ROUTES, OLLAMA)}
            refused = events_at(stack, url, MESSAGES, too_long)
            assert next(streams[RESPONSES])["type"] == "response.created"
            for route, events in streams.items():
                assert all(is_keep_alive(route, next(events)) for _ in range(2))
        rest = {route: list(events) for route, events in streams.items()}
        assert "prompt is too long" in list(refused)[-1]["error"]["message"]
    assert rest[CHAT][-1]["choices"][0]["finish_reason"] == "length"
    assert rest[RESPONSES][-1]["type"] == "response.incomplete"
    assert "response.created" not in [event["type"] for event in rest[RESPONSES]]
    assert (rest[MESSAGES][-1]["type"], rest[OLLAMA][-1]["done_reason"]) == ("message_stop", "length")


def test_a_client_that_leaves_while_it_waits_frees_its_place(url):
    def n_waiting_is(count):
        return f"requests_deferred {count}" in request(f"{url}/metrics?model=test")

    with ExitStack() as busy:
        occupy(busy, url)
        with ExitStack() as stack:
            next(events_at(stack, url, MESSAGES))
            wait_for(lambda: n_waiting_is(1))
        wait_for(lambda: n_waiting_is(0))


def test_a_long_prompt_gets_events(url):
    """The server tells itself of its progress meanwhile, so its own pings never fall due."""
    with ExitStack() as stack:
        events = events_at(stack, url, MESSAGES, [{"role": "user", "content": "y" * 8000}])
        while next(events)["type"] != "message_start":
            pass
        assert is_keep_alive(MESSAGES, next(events))
