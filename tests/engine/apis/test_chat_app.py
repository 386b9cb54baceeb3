"""What llama.cpp's chat app asks of the server. tools/check/browser_check.py runs the app itself."""

import json
import urllib.request

import pytest
from api_calls import ASK, CHAT, FUNCTION, body_for, events_of, refusal_of
from harness import DIRECT, request, wait_for

from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

APP = {"X-Conversation-Id": "one"}
ENDLESS = {"grammar": "root ::= [a-z] root", "loop_limit": 0, "limit": -1}


@pytest.fixture(params=["one", "several"])
def server(request, engine, small, tmp_path):
    launches = [
        Launch(name, small.target, engine=engine, threads=1, extra=["--context-shift"]) for name in ("test", "b")
    ]
    command = router_command(launches, 1) if request.param == "several" else server_command(launches[0])
    with run_server(command, Address(port=claim_port(LOOPBACK, 0)), tmp_path / "log") as server:
        yield server


def send(url, **fields):
    body = json.dumps(body_for(CHAT, stream=True, **fields)).encode()
    return DIRECT.open(urllib.request.Request(url + CHAT, body, APP), timeout=60)


def tools(*names):
    return [{"type": "function", "function": FUNCTION | {"name": name}} for name in names]


def test_only_the_apps_own_tools_are_left_out_for_a_model_without_tools(server):
    url, own = server.client.url, tools("get_datetime", "run_javascript")
    with send(url, limit=2, tools=own) as reply:
        assert reply.headers["X-Dspark-Left-Out"] == "get_datetime, run_javascript"
        assert list(events_of(reply))[-1]["choices"][0]["finish_reason"]
    for offered, headers in ((own, {}), (own + tools("get_time"), APP)):
        assert "has no tools" in str(refusal_of(url + CHAT, body_for(CHAT, stream=True, tools=offered), headers))


def test_they_are_left_out_when_the_app_fills_the_cache_too(server):
    turns = [ASK, {"role": "assistant", "content": "Noon."}]
    body = {"model": "test", "messages": turns, "n_predict": 0, "stream": False, "tools": tools("get_datetime")}
    assert request(server.client.url + CHAT, body)["timings"]["prompt_n"] > 0


def test_a_model_with_tools_sees_the_apps(apis):
    def ask():
        with send(apis.url, limit=1, tools=tools("get_datetime")) as reply:
            reply.read()

    assert "get_datetime" in apis.prompt_of(ask)


def test_a_stream_resumes_at_the_byte_that_the_app_had_reached(server):
    with send(server.client.url, limit=8, grammar=ENDLESS["grammar"], logprobs=True) as reply:
        received = reply.read().decode()
    assert request(f"{server.client.url}/v1/stream?conv_id=one&from=300") == received[300:]


def test_a_reply_outlives_its_page_and_ends_with_the_stop_button_or_the_server(server):
    def leave_a_reply():
        with send(url, **ENDLESS) as reply:
            next(reply)
        wait_for(lambda: n_running_is(1))

    def n_running_is(count):
        return f"requests_processing {count}" in request(f"{url}/metrics?model=test")

    url = server.client.url
    leave_a_reply()
    DIRECT.open(urllib.request.Request(f"{url}/v1/stream?conv_id=one", method="DELETE")).close()
    wait_for(lambda: n_running_is(0))
    leave_a_reply()
    server.process.terminate()
    assert server.process.wait(9) == 0  # a router kills its models after ten seconds
