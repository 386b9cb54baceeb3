import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import tiny
from harness import DIRECT, ROOT, dspark, refusal, request, served, started, wait_for, wait_until_gone
from terminal import Terminal

from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Client
from dspark.runtime.server.process import LOOPBACK, Address, claim_port, run_server

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "ignore_eos": True}
JSON = {"Content-Type": "application/json"}
KEY = "secret-key"
BEARER = {"Authorization": f"Bearer {KEY}"}


def status(url, body=None, **headers):
    try:
        request(url, body, headers)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def engines_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_loading(child):
    """Other children, such as the GPU probe, come and go, and start with the command's own mappings."""
    with suppress(psutil.NoSuchProcess):
        return child.name() == "llama-server" and ".gguf" in str(child.memory_maps())


@pytest.fixture
def pair(small, home):
    """Two models, in a folder whose name an INI file would take for a comment."""
    (folder := home / "C# ; models").mkdir()
    return [shutil.copy(small.target, folder / f"{name}.gguf") for name in ("first", "second")]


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


def test_allowed_origins(engine, small):
    with served(small.target, "--allow-origin", "https://Example.com/", "--allow-origin", "app://notes") as (_, url):
        for origin in ("https://example.com", "app://notes"):
            with DIRECT.open(urllib.request.Request(f"{url}/v1/models", headers={"Origin": origin})) as reply:
                assert reply.headers["Access-Control-Allow-Origin"] == origin
        assert status(f"{url}/v1/models", Origin="https://example.org") == 403
        assert status(f"{url}/v1/models", Host="example.org") == 403
    assert "scheme" in refusal("serve", small.target, "--allow-origin", "example.com")
    assert "--api-key-file" in refusal("serve", small.target, "--allow-origin", "*")


def test_an_api_key(engine, small, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\r\n", encoding="utf-8-sig")
    with served(small.target, "--api-key-file", tmp_path / "key") as (_, url):
        assert [status(f"{url}/props"), status(f"{url}/props", **BEARER)] == [401, 200]
    assert KEY not in dspark("serve", small.target, "--api-key-file", tmp_path / "key", "--print-command").stdout


def test_the_banner_stands_clear_of_the_log_in_a_terminal(engine, small):
    with Terminal("serve", small.target, "--draft", small.draft, "--port", 0, "--threads", 1, size=(24, 300)) as screen:
        screen.expect("\ncurl ")
        heading, *rows, _, _ = screen.text.strip().splitlines()
        facts = dict(row.split(maxsplit=1) for row in rows)
        assert re.fullmatch(r"Serving target at http://127\.0\.0\.1:\d+/v1", heading)
        assert "listening" in Path(facts.pop("Log")).read_text(errors="replace")
    assert facts == {
        "Model": f"target ({small.target})",
        "Draft": str(small.draft),
        "Context": "8192 tokens, Q8_0 cache",
        "Backend": "cpu, 1 thread",
    }


def test_the_line_to_paste_works(engine, small):
    environment = os.environ | {"DSPARK_API_KEY": KEY, "no_proxy": "*"}
    with served(small.target, "--", "--n-predict", 4, env=environment) as (process, _):
        line = process.stdout.readline()
        assert KEY not in line
        assert json.loads(subprocess.check_output(line, shell=True, env=environment))["model"] == "target"


def test_several_models_load_on_demand_behind_the_same_guards(engine, pair, tmp_path):
    environment = os.environ | {"DSPARK_API_KEY": KEY}
    with (tmp_path / "log").open("w") as log, served(*pair, "--", "-v", env=environment, log=log) as (process, url):
        assert [model["id"] for model in request(f"{url}/v1/models", None, BEARER)["data"]] == ["first", "second"]
        assert len(engines_of(process)) == 1
        for name in ("second", "first"):
            assert request(f"{url}/v1/chat/completions", CHAT | {"model": name}, BEARER)["model"] == name
        assert status(f"{url}/v1/chat/completions", CHAT | {"model": "third"}, **BEARER) == 400

        commands = [engine.cmdline() for engine in engines_of(process)]
        assert len(commands) == 3
        for command in commands:
            inner = f"http://{LOOPBACK}:{command[command.index('--port') + 1]}/v1/models"
            foreign = ({"Origin": "https://example.com"}, {"Host": "example.com"}, {})
            assert [status(inner, **BEARER, **headers) for headers in foreign] == [403, 403, 200]
            assert status(inner) == 401

        assert status(f"{url}/models", {}, **BEARER) == 404
        with pytest.raises(urllib.error.HTTPError, match="404"):
            DIRECT.open(urllib.request.Request(f"{url}/models?model=first", headers=BEARER, method="DELETE"))
    assert KEY[-6:] not in str(commands) + (tmp_path / "log").read_text(errors="replace")


def test_verbose_logging_fails_no_reply(serve, small):
    """A random model writes bytes that are not UTF-8."""
    with serve(small.target, None, "--verbose") as server:
        for seed in range(40):
            assert server.chat("Hi", 30, temperature=1, seed=seed, ignore_eos=True)["usage"]["completion_tokens"] == 30


def test_models_take_turns_when_memory_holds_only_one(engine, pair):
    with served(*pair, env=os.environ | {"DSPARK_MEMORY": "300MB"}) as (process, url):
        for name in ("first", "second", "first"):
            assert request(f"{url}/v1/chat/completions", CHAT | {"model": name})["model"] == name
            assert len(engines_of(process)) == 2


def test_mistakes_with_several_models(engine, small, pair, tmp_path):
    assert "--draft belongs to one model" in refusal("serve", *pair, "--draft", small.draft)
    assert "named first" in refusal("serve", *pair, shutil.copy(pair[0], tmp_path), "--print-command")


def test_a_context_that_would_fit_is_named_and_counts_the_draft(engine, small, tmp_path):
    tiny.write_awq(tmp_path / "long", max_position_embeddings=131072)
    convert(tmp_path / "long", tmp_path / "long.gguf")

    def fitting(*flags):
        arguments = ("serve", tmp_path / "long.gguf", *flags, "--kv-type", "f16", "--print-command", "--ctx")
        limited = {"env": os.environ | {"DSPARK_MEMORY": "0.5 GB"}}
        context = int(re.search(r"--ctx (\d+) would fit", refusal(*arguments, 131072, **limited))[1])
        dspark(*arguments, context, **limited)
        refusal(*arguments, context + 256, **limited)
        return context

    assert fitting("--draft", small.draft) < fitting()
    assert "No context would fit" in refusal("chat", small.target, "-p", "Hi", env=os.environ | {"DSPARK_MEMORY": "1M"})
    assert "not a size" in refusal("serve", small.target, "--port", 0, env=os.environ | {"DSPARK_MEMORY": "lots"})


def test_a_large_body_and_a_long_queue_are_refused(engine, small):
    with served(small.target, "--parallel", 1, "--", "--max-queue", 2) as (_, url):
        route = f"{url}/v1/chat/completions"
        with pytest.raises(urllib.error.HTTPError, match="413") as refused:
            request(route, CHAT | {"user": "x" * 50_000_000}, JSON)
        assert "4 MiB" in json.load(refused.value)["error"]["message"]
        assert status(route, CHAT | {"user": "x" * 3_000_000}, **JSON) == 200

        endless = json.dumps(CHAT | {"max_tokens": 8000, "stream": True}).encode()
        with ThreadPoolExecutor(3) as pool:
            with DIRECT.open(route, endless):
                waiting = as_completed([pool.submit(status, route, CHAT) for _ in range(3)])
                assert next(waiting).result() == 503
            assert [future.result() for future in waiting] == [200, 200]


def test_another_address_needs_a_key(small):
    assert "--api-key-file" in refusal("serve", small.target, "--host", "0.0.0.0", "--print-command")
    assert "before --" in refusal("serve", small.target, "--print-command", "--", "--host", "0.0.0.0")


def test_a_port_in_use_is_named_before_anything_is_converted(small, home):
    with socket.create_server((LOOPBACK, 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal("serve", small.awq, "--port", port)
    assert not list(home.glob("models/*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("n_models", [1, 2])
def test_engines_end_with_the_command_while_replying(engine, pair, stop, n_models):
    with served(*pair[:n_models]) as (process, url):
        endless = CHAT | {"model": "first", "max_tokens": 8000, "stream": True}
        with DIRECT.open(f"{url}/v1/chat/completions", json.dumps(endless).encode()):
            engines = engines_of(process)
            process.send_signal(stop)
            wait_until_gone(engines)
    port = int(url.rpartition(":")[2])
    assert (len(engines), claim_port(LOOPBACK, port)) == (n_models, port)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("n_models", [1, 2])
def test_engines_end_with_the_command_while_loading(engine, pair, tmp_path, stop, n_models):
    os.mkfifo(never := tmp_path / "adapter.gguf")  # opening it waits for ever
    with started(*pair[:n_models], "--", "--lora", never) as process:
        if n_models > 1:
            request(re.search(r"http://[\d.:]+", process.stdout.readline())[0] + "/models/load", {"model": "first"})
        wait_for(lambda: any(map(is_loading, engines_of(process))))
        engines = engines_of(process)
        process.send_signal(stop)
        wait_until_gone(engines)
    assert len(engines) == n_models


SIGNAL_INSIDE_POPEN = """
import signal, sys
from dspark.cli.main import main
from dspark.runtime.server.client import Client

Client.is_ready = lambda self: False  # an engine that answers at once would never be polled

def watch(frame, event, function):
    if event == "c_return" and function.__name__ == "acquire" and frame.f_globals["__name__"] == "subprocess":
        if "--exit-with-stdin" in frame.f_locals["self"].args:
            signal.raise_signal(signal.SIGTERM)  # its exception also ends the watching

sys.setprofile(watch)
main()
"""


def test_a_signal_ends_the_command_even_while_popen_holds_its_lock(engine, pair):
    command = [sys.executable, "-P", "-c", SIGNAL_INSIDE_POPEN, "serve", pair[0], "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in result.stderr


def test_stopping_the_command_keeps_the_prompt(engine, pair):
    long_chat = CHAT | {"model": "first", "messages": [{"role": "user", "content": "z" * 300}]}
    reused = []
    for models in (pair, pair[:1]):
        with served(*models) as (_, url):
            reused.append(request(f"{url}/v1/chat/completions", long_chat)["timings"]["cache_n"] > 300)
    assert reused == [False, True]


def test_nginx_as_documented_goes_on_when_a_server_is_killed(engine, small, tmp_path):
    manual = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    settings = re.search(r"```nginx\n(.*?)```", manual, re.DOTALL)[1]
    front = Client(LOOPBACK, claim_port(LOOPBACK, 0))
    with ExitStack() as stack:
        keyed = os.environ | {"DSPARK_API_KEY": KEY}
        servers = [stack.enter_context(served(small.target, env=keyed)) for _ in range(2)]
        addresses = iter(url.removeprefix("http://") for _, url in servers)
        settings = re.sub(r"192\.0\.2\.\d+:8080", lambda _: next(addresses), settings)
        settings = settings.replace("listen 8000", f"listen {LOOPBACK}:{front.port}")
        scratch = "".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch} {settings} }}"
        )
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program and not os.environ.get("CI"):
            pytest.skip("needs nginx")
        nginx = stack.enter_context(subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]))
        stack.callback(nginx.terminate)
        wait_for(front.is_ready)

        def ask_six():
            return {status(f"{front.url}/v1/chat/completions", CHAT, **BEARER, Host="models.example") for _ in range(6)}

        assert ask_six() == {200}
        assert all("tokens_predicted_total 0" not in request(f"{url}/metrics", None, BEARER) for _, url in servers)
        engines = engines_of(servers[0][0])
        servers[0][0].kill()
        wait_until_gone(engines)
        assert ask_six() == {200}
        assert status(f"{front.url}/v1/models") == 401


def test_the_printed_command_runs_alone(engine, small, tmp_path):
    client = Client(LOOPBACK, claim_port(LOOPBACK, 0))
    line = dspark("serve", small.target, "--draft", small.draft, "--port", client.port, "--print-command").stdout
    with run_server(shlex.split(line), Address(port=client.port), tmp_path / "log"):
        assert request(f"{client.url}/v1/chat/completions", CHAT)["timings"]["draft_n"] > 0


def test_a_flag_that_the_engine_refuses(engine, small):
    message = refusal("serve", small.target, "--port", 0, "--", "--no-such-flag")
    assert "--no-such-flag" in message
    assert "The engine stopped with exit code 1" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_printed_lines_read_a_key_file_as_serve_does(engine, small, tmp_path, home, encoding):
    (key := tmp_path / "key").write_text(f" {KEY} \r\n", encoding=encoding)
    with served(small.target, "--api-key-file", key, "--", "--n-predict", 4) as (process, _):
        pasted = subprocess.check_output(process.stdout.readline(), shell=True, env=os.environ | {"no_proxy": "*"})
    assert json.loads(pasted)["model"] == "target"
    assert not list(home.glob("servers/*.header"))

    command = shlex.split(dspark("serve", small.target, "--api-key-file", key, "--print-command").stdout)
    with run_server(command, Address(), tmp_path / "log") as server:
        assert [status(f"{server.client.url}/props", **headers) for headers in ({}, BEARER)] == [401, 200]


def test_the_engine_never_starts_open_when_a_key_was_asked_for(engine, small, tmp_path):
    (key := tmp_path / "key").write_text("#secret\n\n")
    assert "starts with #" in refusal("serve", small.target, "--api-key-file", key, "--print-command")
    refusal("serve", small.target, "--api-key-file", "", "--print-command")
    for flags in (["--api-key-file", str(key)], ["--api-key-file", os.devnull], ["--api-key", " , "]):
        with pytest.raises(DsparkError, match="gives no key"):
            run_server([str(engine / "llama-server"), "--model", str(small.target), *flags]).__enter__()


@pytest.mark.parametrize("n_models", [1, 2])
def test_a_home_that_cannot_be_written_costs_only_what_is_kept(engine, pair, tmp_path, n_models):
    unwritable = os.environ | {"DSPARK_HOME": os.path.join(os.devnull, "home"), "DSPARK_ENGINE": str(engine)}
    with (tmp_path / "log").open("w") as log, served(*pair[:n_models], env=unwritable, log=log) as (_, url):
        assert status(f"{url}/v1/chat/completions", CHAT | {"model": "first"}) == 200
    assert "prompts cannot be kept" in (tmp_path / "log").read_text(errors="replace")
