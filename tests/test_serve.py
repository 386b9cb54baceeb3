import re
import shlex
import signal
import socket
import subprocess
import urllib.error
from contextlib import contextmanager

import pytest
from harness import DSPARK, dspark, refusal, request, wait_for

from dspark.runtime.client import Client
from dspark.runtime.engine import LOOPBACK, claim_port, running

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "ignore_eos": True}


@contextmanager
def served(*arguments):
    """Yields the process and the server's URL."""
    command = [*DSPARK, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process, re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()


def status(url, **headers):
    try:
        request(url, headers=headers)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def test_checkpoint_folders_are_served_with_the_draft_on(engine, small):
    with served(small.awq, "--draft", small.dspark, "--", "--top-k", "5") as (_, url):
        assert request(f"{url}/v1/chat/completions", CHAT)["timings"]["draft_n"] > 0
        assert request(f"{url}/v1/models")["data"][0]["id"] == "awq"
        defaults = request(f"{url}/props")["default_generation_settings"]["params"]
    assert (defaults["temperature"], defaults["min_p"], defaults["top_k"]) == (1, 0, 5)


def test_foreign_origins_and_hosts_are_refused(engine, small):
    with served(small.target) as (_, url):
        codes = [
            status(f"{url}/v1/models", **h) for h in ({"Origin": "https://example.com"}, {"Host": "example.com"}, {})
        ]
    assert codes == [403, 403, 200]


def test_an_api_key(engine, small, tmp_path):
    (tmp_path / "key").write_text("secret-key\r\n", encoding="utf-8-sig")
    with served(small.target, "--api-key-file", tmp_path / "key") as (_, url):
        assert [status(f"{url}/props"), status(f"{url}/props", Authorization="Bearer secret-key")] == [401, 200]
    assert (
        "secret-key" not in dspark("serve", small.target, "--api-key-file", tmp_path / "key", "--print-command").stdout
    )


def test_another_address_needs_a_key(small):
    assert "--api-key-file" in refusal("serve", small.target, "--host", "0.0.0.0", "--print-command")
    assert "before --" in refusal("serve", small.target, "--print-command", "--", "--host", "0.0.0.0")


def test_a_port_in_use_is_named_before_anything_is_converted(small, home):
    with socket.create_server((LOOPBACK, 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal("serve", small.awq, "--port", port)
    assert not list(home.glob("models/*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_engine_ends_with_the_command(engine, small, stop):
    with served(small.target) as (process, url):
        client = Client(LOOPBACK, int(url.rpartition(":")[2]))
        assert client.is_ready()
        process.send_signal(stop)
        process.wait(20)
    wait_for(lambda: not client.is_ready(), 20)
    assert claim_port(LOOPBACK, client.port) == client.port


def test_the_printed_command_runs_alone(engine, small, tmp_path):
    client = Client(LOOPBACK, claim_port(LOOPBACK, 0))
    line = dspark("serve", small.target, "--draft", small.draft, "--port", client.port, "--print-command").stdout
    with running(shlex.split(line), client, tmp_path / "log"):
        assert request(f"{client.url}/v1/chat/completions", CHAT)["timings"]["draft_n"] > 0


def test_a_flag_that_the_engine_refuses(engine, small):
    message = refusal("serve", small.target, "--port", 0, "--", "--no-such-flag")
    assert "--no-such-flag" in message
    assert "The engine stopped with exit code 1" in message
