"""dspark bench --peer, against a mock server and against our own."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import dspark, refusal

from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.baseline_tuning import WARM_UP
from dspark.runtime.measure.bench import PeerRunner
from dspark.runtime.measure.peers import Peer, connect, parse_peers

READING_SECONDS = 0.05


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": model} for model in self.server.models]}))

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.bodies.append(body)
        if mock.is_strict and "min_p" in body:
            return self.answer(400, "Unknown field")
        if self.answer(mock.status, event({"choices": [{"delta": {"role": "assistant"}}]})):
            time.sleep(READING_SECONDS)
            for chunk in mock.chunks:
                self.wfile.write(event(chunk).encode())
                time.sleep(0.002)
            self.wfile.write(b": a comment\r\n\r\ndata: [DONE]\r\n\r\n")

    def answer(self, status, text):
        status = 401 if self.headers["Authorization"] != self.server.authorization else status
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())
        return status == 200

    def log_message(self, *_):
        pass


def event(chunk):
    return f"data: {json.dumps(chunk) if isinstance(chunk, dict) else chunk}\n\n"


def text(content, finish_reason=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish_reason}]}


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models, server.bodies, server.status = ["only"], [], 200
        server.is_strict, server.authorization = False, None
        server.chunks = [text("one two "), text("three"), {"choices": [], "usage": {"completion_tokens": 9}}]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def connected(given):
    return connect(*parse_peers([given]))


@pytest.mark.parametrize(
    ("given", "url", "model"),
    [
        ("http://h:1", "http://h:1/v1", ""),
        ("http://h:1/v1/", "http://h:1/v1", ""),
        ("https://h/api/v3/chat/completions#org/m:7b", "https://h/api/v3", "org/m:7b"),
        ("http://[::1]:1/#a=b", "http://[::1]:1/v1", "a=b"),
    ],
)
def test_urls_as_people_give_them(given, url, model):
    assert parse_peers([f"p = {given}"]) == [Peer("p", url, model)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["http://h"], "not a name and an http"),
        (["p=localhost:8000"], "not a name and an http"),
        (["p=http://h:port"], "not a name and an http"),
        (["p=http://me:secret@h"], "DSPARK_PEER_KEY_P"),
        (["stock=http://h"], "Another column"),
        (["p=http://h", "p=http://i"], "Another column"),
    ],
)
def test_bad_peers(given, message):
    with pytest.raises(DsparkError, match=message):
        parse_peers(given)


def test_tokens_are_the_servers_count_and_the_clock_starts_with_text(mock):
    reply = connected(f"p={mock.url}").timed_reply(WARM_UP, 20)
    assert (reply.text, reply.tokens) == ("one two three", 9) and reply.wait >= READING_SECONDS
    assert mock.bodies[-1].items() >= {"model": "only", "max_tokens": 20, "top_p": 0.95, "min_p": 0}.items()


def test_without_a_count_only_a_reply_of_full_length_is_timed(mock):
    mock.chunks = [text("one two "), text("three", "length")]
    runner = PeerRunner(connected(f"p={mock.url}"))
    runner.ask(0, WARM_UP, 20)
    mock.chunks = [text("one two "), text("three", "stop")]
    runner.ask(1, WARM_UP, 20)
    assert {number: reply.tokens for number, reply in runner.replies.items()} == {0: 20}
    assert "no token count" in runner.failures[0] and not runner.is_lost


def test_a_strict_server_gets_only_openais_fields(mock):
    mock.is_strict = True
    assert connected(f"p={mock.url}").timed_reply(WARM_UP, 20).tokens == 9


def test_choosing_among_several_models(mock):
    mock.models = ["a", "b"]
    assert connected(f"p={mock.url}#a").model == "a" and connected(f"b={mock.url}").model == "b"
    with pytest.raises(DsparkError, match=r"offers 2 models: a, b\.\nName one"):
        connected(f"p={mock.url}")


def test_a_peer_gets_its_own_key_and_never_ours(mock, monkeypatch):
    monkeypatch.setenv("DSPARK_API_KEY", "k")
    mock.authorization = "Bearer k"
    with pytest.raises(DsparkError, match="Set DSPARK_PEER_KEY_MY_PEER"):
        connected(f"my-peer={mock.url}")
    monkeypatch.setenv("DSPARK_PEER_KEY_MY_PEER", "k")
    assert connected(f"my-peer={mock.url}").model == "only"


@pytest.mark.parametrize(
    ("status", "chunk", "message", "is_lost"),
    [
        (500, {}, "HTTP 500", False),
        (200, {"error": {"message": "too long"}}, "too long", False),
        (200, "<html>", "as OpenAI's API does", True),
    ],
)
def test_a_failure_costs_only_the_peers_reply(mock, status, chunk, message, is_lost):
    runner = PeerRunner(connected(f"p={mock.url}"))
    mock.status, mock.chunks = status, [chunk]
    for number in range(2):
        runner.ask(number, WARM_UP, 20)
    assert not runner.replies and message in runner.failures[0] and len(runner.failures) == 2 - is_lost


def test_a_peer_that_is_not_running_is_refused_before_any_model_is_fetched(mock):
    mock.shutdown()
    mock.server_close()
    assert "The peer p did not answer" in refusal("bench", "--peer", f"p={mock.url}")


def test_a_real_server_as_a_column(serve, small, tmp_path):
    command = ("bench", small.target, "--no-draft", "--threads", 1, "--ctx", 512, "--seconds", 0, "--system-tokens", 0)
    with serve(small.target, None, "--ignore-eos", threads=1) as server:
        options = ("--peer", f"other={server.engine.client.url}", "--max-tokens", 60, "--plot", tmp_path / "plot.svg")
        report = json.loads(dspark(*command, *options, "--json", "--", "--ignore-eos").stdout)
    (model,) = report["models"]
    assert model["peers"][0]["replies"][-1]["tokens_per_second"]["count"] == 2
    assert model["ratios"]["other"][-1]["ratio"]["count"] == 2 and "against other" in report["verdict"]
    assert "other" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
