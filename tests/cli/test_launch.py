"""dspark launch, with stand-ins for the agents. tools/check/agent_check.py runs the real ones."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
from harness import DSPARK, dspark, refusal, request, wait_for, wait_until_gone
from terminal import CTRL_C, Terminal

from dspark.convert.conversion import convert
from dspark.runtime.agents.setups import AGENTS, Endpoint
from dspark.runtime.server.registry import running_servers

QUICK = ("--threads", 1)
MOCK_AGENT = """
import json, os, pathlib, signal, sys
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
named = [word for word in (*sys.argv[1:], *os.environ.values()) if os.path.basename(word).startswith("dspark-")]
files = {name: open(name).read() for name in named if os.path.isfile(name)}
seen = {"arguments": sys.argv[1:], "variables": dict(os.environ), "files": files, "pid": os.getpid()}
print("ready", flush=True)
(partial := pathlib.Path(sys.argv[0] + ".partial")).write_text(json.dumps(seen))
partial.replace(sys.argv[0] + ".json")
sys.exit(int(sys.stdin.readline() or 0))
"""


@pytest.fixture(scope="module")
def model(engine, small, upstream, tmp_path_factory):
    """One with a long context, whose template has tools."""
    folder = shutil.copytree(small.awq, tmp_path_factory.mktemp("launch") / "awq")
    shutil.copy(upstream / "models/templates/openbmb-MiniCPM5-1B.jinja", folder / "chat_template.jinja")
    tiny.edit_json(folder / "config.json", max_position_embeddings=131072)
    convert(folder, file := folder.parent / "it's 小.gguf")
    return file


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Installs the agents. `seen(NAME)` waits for one to start, and gives what it was started with."""
    (folder := tmp_path / "bin").mkdir()
    for name in AGENTS:
        (folder / name).write_text(f"#!{sys.executable} -S\n{MOCK_AGENT}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def read(name):
        wait_for((record := folder / f"{name}.json").exists)
        return SimpleNamespace(**json.loads(record.read_text()))

    yield read
    for registration in running_servers():
        registration.stop()


def endpoint_of(name, run):
    """The URL, key, model and context, from the places where that agent looks for them."""
    flags, variables = dict(zip(run.arguments, run.arguments[1:], strict=False)), run.variables
    if name == "claude":
        chosen = (settings := json.loads(run.files[flags["--settings"]]))["env"]
        assert (chosen["CLAUDE_CODE_ATTRIBUTION_HEADER"], settings["disableAutoMode"]) == ("0", "disable")
        assert chosen["CLAUDE_CODE_TOTAL_TOKENS_REMINDER"] == "off"
        context = int(chosen["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
        return f"{chosen['ANTHROPIC_BASE_URL']}/v1", chosen["ANTHROPIC_AUTH_TOKEN"], flags["--model"], context
    if name == "codex":
        chosen = tomllib.loads("\n".join(word for word in run.arguments if "=" in word))
        provider = chosen["model_providers"][chosen["model_provider"]]
        return provider["base_url"], variables[provider["env_key"]], chosen["model"], chosen["model_context_window"]
    if name == "opencode":
        chosen = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
        owner, model = chosen["model"].split("/", 1)
        options, models = (chosen["provider"][owner][key] for key in ("options", "models"))
        return options["baseURL"], options["apiKey"], model, models[model]["limit"]["context"]
    if name == "pi":
        provider = json.loads(re.search(r"\{.*\}", run.files[flags["--extension"]], re.DOTALL)[0])
        context = {each["id"]: each["contextWindow"] for each in provider["models"]}[flags["--model"]]
        return provider["baseUrl"], variables[provider["apiKey"].removeprefix("$")], flags["--model"], context
    defaults = json.loads(run.files[variables["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]])
    context = defaults["model"]["generationConfig"]["contextWindowSize"]
    return flags["--openai-base-url"], variables["OPENAI_API_KEY"], flags["--model"], context


def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*DSPARK, "launch", *map(str, (*arguments, *QUICK))], text=True, **pipes)


def engine_of(process):
    return next(child for child in psutil.Process(process.pid).children() if child.name() == "llama-server")


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_gets_a_server_that_ends_with_it(name, model, seen):
    with started(name, model) as process:
        url, key, alias, context = endpoint_of(name, run := seen(name))
        assert request(f"{url}/models", None, {"Authorization": f"Bearer {key}"})["data"][0]["id"] == alias
        assert (alias, context) == (model.stem, 65536)
        assert key not in " ".join(run.arguments)
        assert all(Path(file).parent.stat().st_mode & 0o077 == 0 for file in run.files)
        engine = engine_of(process)
        output, notes = process.communicate("7\n", 60)
    assert (process.returncode, output) == (7, "ready\n")
    assert "Warning" not in notes
    assert not engine.is_running() and not any(map(os.path.exists, run.files))


def test_a_running_server_is_used_and_left_running(model, seen, monkeypatch):
    monkeypatch.setenv("DSPARK_API_KEY", "secret")
    monkeypatch.setenv("no_proxy", "example.test")
    dspark("serve", model, "--detach", "--port", 0, *QUICK)
    (url,) = [each.server().url for each in running_servers()]
    notes = dspark("launch", "Claude-Code", model, *QUICK, "--", "-p", "--help", "--", "two words").stderr
    assert "32768 tokens of context" in notes and "little or no room" in notes
    run = seen("claude")
    assert endpoint_of("claude", run)[:2] == (url, "secret")
    assert run.arguments[-4:] == ["-p", "--help", "--", "two words"]
    assert run.variables["NO_PROXY"] == "example.test,127.0.0.1"

    printed = dspark("launch", "codex", model, "--print", *QUICK).stdout
    assert url in printed and "YOUR_API_KEY" in printed and "secret" not in printed
    assert len(running_servers()) == 1


@pytest.mark.parametrize("name", AGENTS)
def test_print_gives_a_script_with_the_same_settings(name, model, seen, config, tmp_path):
    config.write_text("port = 8123")
    (project := tmp_path / "my project").mkdir()
    printed = dspark("launch", name, model, "--print", "--ctx", 8192, "--", "it's", cwd=project)
    assert "dspark serve" in printed.stderr
    assert not list(project.iterdir()) and not list(tmp_path.glob("bin/*.json"))
    subprocess.run(["sh", "-c", printed.stdout], stdin=subprocess.DEVNULL, cwd=project, check=True)
    assert endpoint_of(name, run := seen(name)) == ("http://127.0.0.1:8123/v1", "none", model.stem, 8192)
    assert run.arguments[-1] == "it's"


def test_qwen_is_never_told_of_a_window_that_leaves_it_less_room():
    setup = AGENTS["qwen"].setup(Endpoint("http://127.0.0.1:8080", "none", "model", 40_000), Path())
    assert '"contextWindowSize": 32768' in "".join(setup.files.values())


def test_mistakes_show_before_anything_is_downloaded(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert "npm install -g @openai/codex" in refusal("launch", "codex", env=bare)
    assert "claude, codex, opencode, pi, qwen" in refusal("launch", env=bare)
    assert "Did you mean claude?" in refusal("launch", "cluade", env=bare)
    assert "The agent comes before the model" in refusal("launch", "demo", "pi", env=bare)


def test_a_model_without_tools_is_refused(engine, small, seen):
    assert "target's chat template has no tools" in refusal("launch", "pi", small.target, *QUICK)


def test_ctrl_c_is_for_the_agent_alone(model, seen):
    with Terminal("launch", "pi", model, *QUICK) as terminal:
        url, key, alias, _ = endpoint_of("pi", seen("pi"))
        terminal.type(CTRL_C)
        terminal.expect("interrupted")
        assert request(f"{url}/models", None, {"Authorization": f"Bearer {key}"})["data"][0]["id"] == alias
        terminal.type("3\r")
        assert terminal.exit_code() == 3


def test_a_stop_signal_ends_the_agent_and_the_server(model, seen):
    with started("pi", model) as process:
        children = [psutil.Process(seen("pi").pid), engine_of(process)]
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
        wait_until_gone(children)


def test_a_dead_engine_is_reported_when_the_agent_ends(model, seen):
    with started("pi", model) as process:
        seen("pi")
        (engine := engine_of(process)).kill()
        wait_until_gone([engine])
        notes = process.communicate("0\n", 60)[1]
    assert process.returncode == 1 and "The engine was killed by signal 9" in notes
