"""Requests start in the order of their arrival, whichever of a router's models they ask for."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest
from api_calls import open_stream
from harness import Server, wait_for

from dspark.runtime.server.command import Launch, router_command
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

ENDLESS = {"prompt": "Hi", "grammar": "root ::= [a-z] root", "loop_limit": 0}


@pytest.fixture
def router(engine, small, tmp_path):
    @contextmanager
    def start(max_loaded):
        settings = {"engine": engine, "threads": 1, "parallel": 2, "context": 512, "extra": ("--context-shift",)}
        command = router_command([Launch(name, small.target, **settings) for name in "abc"], max_loaded)
        with run_server(command, Address(port=claim_port(LOOPBACK, 0)), tmp_path / "log") as process:
            yield Server(process)

    return start


def occupy(stack, server, model):
    stream = stack.enter_context(open_stream(f"{server.engine.client.url}/completion", ENDLESS | {"model": model}))
    assert json.loads(stream.readline().removeprefix(b"data: "))["content"]


def ask(server, model):
    assert len(server.complete("Hi", 2, model=model, grammar=ENDLESS["grammar"])["tokens"]) == 2


def loads(server):
    """The models in the order in which they were loaded."""
    return "".join(line[-1] for line in server.log.splitlines() if "loading queued model name=" in line)


def test_a_busy_model_takes_no_request_that_came_after_one_for_another(router):
    with router(1) as server, ThreadPoolExecutor(2) as pool, ExitStack() as busy:
        occupy(busy, server, "a")
        waiting = pool.submit(ask, server, "b")
        wait_for(lambda: "name=b queued" in server.log)
        later = pool.submit(ask, server, "a")
        with pytest.raises(TimeoutError):  # though its model has a free slot
            later.result(timeout=1)
        assert sum(slot["is_processing"] for slot in server.call("/slots?model=a")) == 1

        busy.close()
        waiting.result(), later.result()
        assert loads(server) == "aba"


def test_a_request_that_gives_up_holds_up_no_other(router):
    with router(1) as server, ExitStack() as busy:
        occupy(busy, server, "a")
        with closing(HTTPConnection(server.engine.client.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/completion", json.dumps(ENDLESS | {"model": "b"}))
            wait_for(lambda: "name=b queued" in server.log)
        ask(server, "a")
        assert loads(server) == "a"


def test_models_that_both_have_room_run_side_by_side(router):
    with router(2) as server, ExitStack() as busy:
        occupy(busy, server, "a")
        for model in "baca":
            ask(server, model)
        assert loads(server) == "abc"


def test_every_request_is_answered_while_models_take_turns(router):
    with router(1) as server, ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(lambda model: ask(server, model), "abcaabbcabca"))) == 12
