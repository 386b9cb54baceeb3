"""A crash, a stop and a closed door are reported in each API's own terms."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from api_calls import CHAT, MESSAGES, RESPONSES, ROUTES, body_for, events_of, official_type, open_stream, refusal_of
from harness import request, wait_for

from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

LONG = [{"role": "user", "content": "y" * 600}]


def endless(route):
    """It would outlast the test: the grammar keeps it going, and its context holds that many tokens."""
    if route == "/completion":
        return {"model": "test", "prompt": "y" * 600, "grammar": "root ::= [a-z] root", "loop_limit": 0}
    return body_for(route, LONG, 30000, grammar="root ::= [a-z] root", loop_limit=0)


@pytest.fixture
def start(engine, small, tmp_path):
    def start(is_router=False, key=None):
        settings = {
            "engine": engine,
            "threads": 1,
            "parallel": 4,
            "context": 32768,
            "prompt_cache": tmp_path / "prompts",
        }
        launches = [Launch(name, small.target, **settings) for name in ("test", "other")]
        command = router_command(launches, 1) if is_router else server_command(launches[0])
        return run_server(command, Address(port=claim_port(LOOPBACK, 0), key=key), tmp_path / "log")

    return start


def running_streams(stack, url, routes):
    """Each has given some text."""
    streams = {route: events_of(stack.enter_context(open_stream(url + route, endless(route)))) for route in routes}
    for events in streams.values():
        for _ in range(6):
            next(events)
    return streams


def failure(route, events):
    """The message of the stream's last event."""
    *_, last = events
    if route == RESPONSES:
        assert official_type(route, True).validate_python(last).type == "response.failed"
        return last["response"]["error"]["message"]
    if route == MESSAGES:
        assert (last["type"], last["error"]["type"] in ("api_error", "overloaded_error")) == ("error", True)
    return last["error"]["message"]


def test_a_models_crash_ends_each_stream_with_an_error_and_the_router_lives(start):
    with start(is_router=True) as server, ExitStack() as stack:
        streams = running_streams(stack, server.client.url, [*ROUTES, "/completion"])
        (child,) = psutil.Process(server.process.pid).children()
        child.kill()
        for route, events in streams.items():
            assert "broke off" in failure(route, events)
        wait_for(lambda: "loaded" not in [m["status"]["value"] for m in server.client.call("/v1/models")["data"]])
        assert request(server.client.url + MESSAGES, body_for(MESSAGES, limit=1))["type"] == "message"


def test_stopping_ends_running_and_waiting_replies_and_keeps_the_prompt(start):
    with start() as server, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        url = server.client.url
        streams = running_streams(stack, url, [*ROUTES, "/completion"])
        waiting = pool.submit(refusal_of, url + CHAT, endless(CHAT))
        wait_for(lambda: "requests_deferred 1" in request(f"{url}/metrics"))
        server.process.terminate()
        for route, events in streams.items():
            assert "shutting down" in failure(route, events)
        assert (server.process.wait(30), waiting.result()[0]) == (0, 503)
    with start() as server:
        assert server.client.call(CHAT, body_for(CHAT, LONG, 1))["timings"]["cache_n"] > 600


def test_a_signal_stops_the_server_at_any_moment_of_a_reply(start):
    """It may arrive while the generating thread holds a lock that stopping needs. One try in ten or so meets that."""
    for _ in range(12):
        with start() as server:
            with ExitStack() as stack:
                running_streams(stack, server.client.url, [CHAT])
                server.process.terminate()
            assert server.process.wait(30) == 0


def test_a_router_stops_during_a_whole_reply_and_keeps_the_prompt(start, tmp_path):
    with start(is_router=True) as server, ThreadPoolExecutor(1) as pool:
        request(server.client.url + CHAT, body_for(CHAT, limit=1))
        running = pool.submit(refusal_of, server.client.url + CHAT, endless(CHAT))
        slots = f"{server.client.url}/slots?model=test"
        wait_for(lambda: any(slot["is_processing"] and slot["next_token"][0]["n_decoded"] for slot in request(slots)))
        server.process.terminate()
        assert (server.process.wait(30), running.result()[0]) == (0, 503)
    assert list((tmp_path / "prompts").glob("*.prompt"))


def test_a_client_in_docker_needs_the_key_and_refusals_name_our_options(start):
    docker, body = {"Host": "host.docker.internal:8080"}, body_for(CHAT, limit=1)
    with start() as server:
        status, reply = refusal_of(server.client.url + CHAT, body, docker)
        assert status == 403
        assert all(word in reply["error"]["message"] for word in ("host.docker.internal", "--api-key-file"))

    key = {"Authorization": "Bearer secret"}
    with start(key="secret") as server:
        url = server.client.url
        assert request(url + CHAT, body, docker | key)["choices"]
        status, reply = refusal_of(url + MESSAGES, body, docker)
        assert (status, reply["type"], reply["error"]["type"]) == (401, "error", "authentication_error")
        for headers in ({"Host": "example.com"}, docker | {"Origin": "http://example.com"}):
            status, reply = refusal_of(url + CHAT, body, headers | key)
            assert (status, "--allow-origin http://" in reply["error"]["message"]) == (403, True)
