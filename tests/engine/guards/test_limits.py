"""One request cannot take a server's time or memory, or another request's turn."""

import json
import random
import re
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
from api_calls import ASK, CHAT
from harness import DIRECT, request, wait_for

LETTERS = "root ::= [a-z]{100000}"


@pytest.fixture(scope="module")
def server(serve, small):
    with serve(small.target, None, "--metrics", threads=1, parallel=4, context=1024) as started:
        yield started


def refusal_of(call, *arguments, **fields):
    with pytest.raises(urllib.error.HTTPError) as caught:
        call(*arguments, **fields)
    assert caught.value.code == 400
    return json.load(caught.value)["error"]["message"]


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_refused_messages_leave_little_memory_behind(serve, small):
    def send(_):
        return refusal_of(server.chat, "the cat sat on a mat. " * 185_000, 1)

    with serve(small.target, None, threads=1, context=1024) as server, ThreadPoolExecutor(4) as pool:
        engine = psutil.Process(server.engine.process.pid)
        before = engine.memory_info().rss
        assert all("context" in message for message in pool.map(send, range(4)))
        wait_for(lambda: engine.memory_info().rss - before < 120e6, seconds=10)


def test_a_reply_obeys_its_pattern(server):
    for pattern in (r"^\d{4}-\d{2}$", r"\w{3}", r"^([a-z]{1,2} ?){1,5}$"):
        reply = server.chat("Hi", 60, temperature=1, response_format=as_schema({"type": "string", "pattern": pattern}))
        assert re.fullmatch(pattern, json.loads(reply["choices"][0]["message"]["content"]))


@pytest.mark.parametrize("is_optional", [False, True])
def test_a_text_parameter_of_minicpm5_obeys_its_pattern(apis, scripted, is_optional):
    def city(pattern):
        text = {"type": "string", "pattern": pattern}
        parameters = {"properties": {"city": {"anyOf": [text, {"type": "null"}]} if is_optional else text}}
        tools = [{"type": "function", "function": {"name": "get_time", "parameters": parameters}}]
        body = {"messages": [ASK], "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        bias = [[scripted.ids["</param>"], 50], ["n", -100]]
        reply = request(apis.url + CHAT, body | {"max_tokens": 40, "reasoning_effort": "none", "logit_bias": bias})
        return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["city"]

    assert city(r"^[A-Z]\w{3}$") == "Oslo"
    assert re.fullmatch(r'<\d"', city(r'^<\d"$'))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_probs": 1_000_000}, "200,000"),
        ({"n_probs": 300, "n_predict": -1}, "200,000"),
        ({"json_schema": {"pattern": r"(a)\1"}}, "backreferences"),
        ({"grammar": 'root ::= root "a"'}, "begins with itself"),
        ({"grammar": 'root ::= "a" root "b" | "a" root "c"'}, "too ambiguous"),
        ({"grammar": 'root ::= "a" []'}, "allows no token"),
        ({"grammar": LETTERS, "grammar_triggers": [{"type": 2, "value": "(a*)*b"}]}, "no patterns"),
        ({"stop": ["a" * 70_000]}, "64 KiB"),
        ({"samplers": ["top_k"] * 33}, "32 samplers"),
        ({"samplers": ["dry"] * 2}, "only once"),
        ({"prompt": ["a"] * 1025}, "1,024 prompts"),
        ({"prompt": ["a"] * 1000, "grammar": f'root ::= "{"a" * 10_000}"'}, "16 MiB"),
        ({"unused": dict.fromkeys(map(str, range(20_002)), 0)}, "too many keys"),
    ],
    ids=range(13),
)
def test_a_costly_request_is_refused_with_the_cause(server, fields, cause):
    assert cause in refusal_of(server.call, "/completion", {"prompt": "Hi", "n_predict": 40} | fields)
    assert len(server.complete("Hi", 2, grammar=LETTERS)["tokens"]) == 2


def test_deep_json_is_refused(server):
    body = b'{"messages": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    assert "512 levels" in refusal_of(DIRECT.open, server.engine.client.url + CHAT, body)


def test_a_penalty_window_is_no_larger_than_it_can_get(server):
    reply = server.complete("Hi", 2, grammar=LETTERS, repeat_last_n=2**31 - 1, repeat_penalty=1.1)
    assert reply["generation_settings"]["repeat_last_n"] == 2048


def test_a_lazy_grammar_starts_at_its_word(server):
    """The bias makes the model say "a" wherever it may."""
    fields = {"grammar_lazy": True, "grammar_triggers": [{"type": 1, "value": "aaa"}], "logit_bias": [["a", 100]]}
    assert server.complete("Hi", 9, grammar='root ::= "aaa" "bc"', **fields)["content"] == "aaabc"


@pytest.mark.parametrize("fields", [{"length": 900}, {"length": 10, "n": 4}], ids=["room", "slots"])
def test_a_large_request_is_not_passed_by_small_ones(server, fields):
    """Each client stops after so many requests, so a request that starves sees them all end."""
    n_clients, most, finished, is_served = 6, 25, [], threading.Event()

    def ask(length, tokens, **more):
        prompt = random.Random(len(finished)).choices(range(5, tiny.VOCAB - 20), k=length)
        server.complete(prompt, tokens, grammar=LETTERS, loop_limit=0, **more)

    def client(number):
        for _ in range(most):
            if not is_served.is_set():
                ask(100, 40 + 13 * number)
                finished.append(number)

    with ThreadPoolExecutor(n_clients) as pool:
        clients = [pool.submit(client, number) for number in range(n_clients)]
        wait_for(lambda: len(finished) >= n_clients)
        before = len(finished)
        ask(tokens=2, **fields)
        n_passed = len(finished) - before
        is_served.set()
    assert [each.result() for each in clients] == [None] * n_clients
    assert n_passed <= 5 * n_clients


def test_requests_that_fail_to_start_do_not_strand_those_behind_them(server):
    def ask(number):
        if number % 2:
            return "not defined" in refusal_of(server.complete, "Hi", 30, grammar="root ::= missing")
        return len(server.complete([5] * 600, 30, grammar=LETTERS, id_slot=number % 3 - 1)["tokens"]) == 30

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(ask, range(12)))
