"""A request with `"store_prompt": false` leaves nothing in the prompt folder or in a log."""

import urllib.error

import numpy as np
import pytest
from api_calls import ROUTES, body_for, refusal_of
from harness import wait_for

SECRET = "my-diagnosis"
OPENING, MORE = "You keep 9 secrets. " * 10, " Reword it, if you will." * 8
PRIVATE = {"store_prompt": False}


@pytest.fixture
def prompts(home):
    return home / "prompts"


def ask(server, text, **fields):
    """How many tokens were reused."""
    return server.complete(text, 4, ignore_eos=True, **fields)["timings"]["cache_n"]


def as_stored(server, text):
    return np.int32(server.call("/tokenize", {"content": text})["tokens"]).tobytes()


def files_with(folder, data):
    return [file for file in folder.glob("*") if data in file.read_bytes()]


def refused(**fields):
    def send(server):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.call("/completion", {"n_predict": 1, "id_slot": 0} | fields)

    return send


SEQUELS = {
    "nothing": lambda server: None,
    "another prompt": lambda server: ask(server, "Hi" * 100, id_slot=0),
    "a shared opening": lambda server: ask(server, OPENING + MORE, id_slot=0),
    "only the opening": lambda server: ask(server, OPENING, id_slot=0),
    "a prompt that needs the room": lambda server: ask(server, [7] * 900, id_slot=1),
    "a prompt that is too long": refused(prompt=OPENING + SECRET[:2] + "x" * 2000),
    "a faulty grammar": refused(prompt=OPENING, grammar="root ::= missing"),
}


@pytest.mark.parametrize("sequel", SEQUELS)
def test_whatever_follows_it_in_its_slot_does_not_store_it(serve, small, prompts, sequel):
    with serve(small.target, small.draft, prompt_cache=prompts, threads=1, parallel=2, context=1024) as server:
        secret, public = as_stored(server, SECRET), as_stored(server, "public")
        ask(server, f"{OPENING}\npublic", id_slot=0)
        assert ask(server, f"{OPENING}\n{SECRET}{MORE}", id_slot=0, **PRIVATE) > 128
        SEQUELS[sequel](server)
    assert not files_with(prompts, secret)
    assert files_with(prompts, public), "the prompt that it replaced is kept"


def test_it_is_not_stored_by_way_of_the_cache_in_memory(serve, small, prompts):
    with serve(small.target, None, "--cache-ram", 100, prompt_cache=prompts, threads=1, context=1024) as server:
        secret = as_stored(server, SECRET)
        ask(server, SECRET + MORE, **PRIVATE)
        ask(server, OPENING)
        SEQUELS["a prompt that is too long"](server)
        refused(prompt=SECRET + MORE + "x" * 900)(server)
    assert not files_with(prompts, secret)


def test_it_uses_the_caches_and_is_forgotten_in_sleep(serve, small, prompts):
    def sleep():
        wait_for(lambda: server.call("/props")["is_sleeping"])

    with serve(small.target, prompt_cache=prompts, threads=1) as server:
        ask(server, OPENING)
        ask(server, "Hi")
        assert ask(server, OPENING + SECRET + MORE, **PRIVATE) > 128
        assert ask(server, OPENING + SECRET + MORE, **PRIVATE) > 128 + len(MORE)
    with serve(small.target, prompt_cache=prompts, threads=1, idle_seconds=1) as server:
        ask(server, SECRET + MORE, **PRIVATE)
        sleep()
        assert ask(server, SECRET + MORE, **PRIVATE) == 0


def test_no_api_stores_or_logs_it_even_when_verbose(serve, small, prompts, tmp_path):
    turns = [{"role": "user", "content": SECRET + MORE}]
    flags = ("--verbose", "--log-prompts-dir", tmp_path)
    with serve(small.target, None, *flags, prompt_cache=prompts, threads=1) as server:
        for route in ROUTES:
            server.call(route, body_for(route, turns, 2, **PRIVATE))
        server.call("/v1/completions", {"prompt": SECRET + MORE, "max_tokens": 2} | PRIVATE)
        faulty = {"messages": turns, "reasoning_format": SECRET} | PRIVATE
        assert SECRET in refusal_of(f"{server.engine.client.url}/v1/chat/completions", faulty)[1]["error"]["message"]
        assert not list(tmp_path.iterdir())
        ask(server, "Hi")
    assert SECRET not in server.log
    assert "next token" not in server.log
    assert not list(prompts.glob("*"))
