"""serve --detach, ps and stop, and chat on a server that is already running."""

import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
import tiny
from harness import DSPARK, ROOT, dspark, refusal, request, wait_until_gone

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.launch.sharing import reuse_or_start
from dspark.runtime.records import read_record
from dspark.runtime.server.process import LOOPBACK, ServerProcess, claim_port
from dspark.runtime.server.registry import Registration, running_servers
from dspark.runtime.settings.run import RunSettings

QUESTION = ("-p", "Hi", "--max-tokens", 3, "--threads", 1)
OFF_LINUX = set() if sys.platform == "linux" else {"psutil"}
TYPER = {"typer", "annotated_doc", "shellingham"}
ONLY_TRIED = {"org"}
"""The standard library looks for Jython."""


@pytest.fixture
def detach(engine):
    def start(*arguments, **options):
        printed = dspark("serve", "--detach", "--port", 0, "--threads", 1, *arguments, **options).stdout
        return re.search(r"http://127\.0\.0\.1:\d+", printed)[0]

    yield start
    for registration in running_servers():
        registration.stop()


def test_a_detached_server_answers_chat_until_it_is_stopped(detach, small, home):
    url = detach(small.awq, "--draft", small.dspark, env=os.environ | {"DSPARK_API_KEY": "secret"})
    (registration,) = running_servers()
    assert registration.path.stat().st_mode & 0o077 == 0
    assert dspark("ps").stdout.splitlines()[1].split()[:5] == ["awq", f"{url}/v1", "cpu", "8192", "q8_0"]

    # No second copy of the model would fit.
    dspark("chat", small.awq, "--draft", small.dspark, *QUESTION, env=os.environ | {"DSPARK_MEMORY": "1MB"})
    metrics = request(f"{url}/metrics", None, {"Authorization": "Bearer secret"})
    assert int(re.search(r"^llamacpp:prompt_tokens_total (\d+)", metrics, re.MULTILINE)[1]) > 0

    assert "No server is running 'other'" in refusal("stop", "other")
    assert "Stopped awq" in dspark("stop", small.awq).stdout
    assert claim_port(LOOPBACK, registration.port) and not running_servers()
    assert "No server is running" in dspark("ps").stderr


def test_only_the_same_model_and_settings_are_shared(detach, small, tmp_path, capsys):
    second = shutil.copy(small.target, tmp_path / "second.gguf")
    detach(small.target, second)

    def is_shared(model, may_share=True, **settings):
        with reuse_or_start(RunSettings(str(model), threads=1, **settings), REPORTER, may_share) as (launch, server):
            assert server.client.call("/props")["model_alias"] == launch.alias
            reply = server.client.call(
                "/v1/chat/completions",
                {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "grammar": 'root ::= "a"'},
            )
            assert reply["model"] == launch.alias
            return not isinstance(server, ServerProcess)

    assert is_shared(small.target) and is_shared(second, backend="cpu", kv_type="q8_0", ctx=8192)
    assert not is_shared(second, may_share=False)
    for other in ({"ctx": 512}, {"kv_type": "f16"}, {"draft": str(small.draft)}, {"no_draft": True}):
        assert not is_shared(second, **other)
        assert "with other settings" in capsys.readouterr().err
    os.utime(second, (1, 1))
    assert not is_shared(second)


def test_a_long_opening_is_judged_by_its_tokens(detach, tmp_path):
    tiny.write_awq(tmp_path / "awq", max_position_embeddings=65536)
    detach(tmp_path / "awq")
    for opening, fits in ((" the" * 10_000, True), ("\x01" * 40_000, False)):
        with reuse_or_start(RunSettings(str(tmp_path / "awq"), threads=1, opening=opening)) as (launch, server):
            assert isinstance(server, ServerProcess) != fits and (launch.context == 32768) == fits


def test_a_server_in_the_foreground_is_listed_and_stops_cleanly(engine, small):
    command = [*DSPARK, "serve", str(small.target), "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            port = re.search(r":(\d+)/v1", process.stdout.readline())[1]
            assert "Stopped target" in dspark("stop", port).stdout
            assert process.wait(60) == 0
        finally:
            process.terminate()


def test_a_killed_server_is_forgotten(detach, small):
    detach(small.target)
    (registration,) = running_servers()
    (process := psutil.Process(registration.pid)).kill()
    wait_until_gone([process])
    assert not running_servers() and not registration.path.exists()


def test_a_detached_server_that_fails_says_why(detach, small):
    assert "--no-such-flag" in refusal("serve", small.target, "--detach", "--port", 0, "--", "--no-such-flag")
    assert not running_servers()


def test_stop_spares_a_later_process_with_the_same_id():
    sample = ROOT / "tests/formats/server-v1.json"
    assert read_record(sample, Registration, 1).server().url == "http://127.0.0.1:8080/v1"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        record = json.loads(sample.read_bytes()) | {"pid": bystander.pid}
        (paths.stored("servers") / f"{bystander.pid}.json").write_text(json.dumps(record))
        assert "No server is running" in dspark("stop").stderr
        assert bystander.poll() is None


def test_a_warm_chat_imports_only_what_it_needs(detach, small):
    """Imports are most of its time. A new one belongs here only if every chat has a use for it."""
    detach(small.awq, "--draft", small.dspark)
    command = [*DSPARK, "chat", small.awq, "--draft", small.dspark, *QUESTION]
    command[1:1] = ["-X", "importtime"]
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    )
    imported = set(re.findall(r"\| +([\w.]+)$", result.stderr.partition("| site\n")[2], re.MULTILINE))
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages - ONLY_TRIED <= {"dspark", "msgspec", "platformdirs", "typing_extensions"} | TYPER | OFF_LINUX
    assert "dspark.runtime.launch.sharing" in imported
    slow = {"asyncio", "concurrent.futures", "importlib.metadata", "logging", "sqlite3", "tarfile", "zipfile"}
    assert not imported & (
        slow | {"dspark.runtime.models.network", "dspark.runtime.placement", "dspark.convert.writer"}
    )
