"""chat with a real MCP server, and scripted replies."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from harness import ROOT, dspark, refusal, wait_for
from mock_engine import MockEngine
from scripted import minicpm5_2b_template, write_scripted
from terminal import CTRL_C, CTRL_D, Terminal

MODEL = ROOT / "tests/formats/target-v1.gguf"
SERVER = [sys.executable, "-P", str(ROOT / "tests/support/mcp_server.py")]
OSLO = {"call": ["get_time", {"city": "Oslo"}]}


@pytest.fixture
def mock(tmp_path, monkeypatch):
    return MockEngine(tmp_path / "engine", monkeypatch)


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """What the server was really asked."""
    (log := tmp_path / "calls").touch()
    monkeypatch.setenv("CALLS", str(log))
    return lambda: log.read_text(encoding="utf-8").splitlines()


@pytest.fixture
def clock(config, calls):
    """Describes the server in the settings file."""

    def describe(lines=""):
        command = f"command = '{SERVER[0]}'\nargs = {SERVER[1:]}\nenv = {{ CALLS = '${{CALLS}}' }}"
        config.write_text(f"[mcpServers.clock]\n{command}\n{lines}")

    describe()
    return describe


def results(mock):
    return [message["content"] for message in mock.requests[-1]["messages"] if message["role"] == "tool"]


def test_without_a_terminal_only_allowed_tools_run_and_the_calls_are_saved(mock, clock, calls):
    clock("allow = ['get_time']")
    mock.script(go=[{"call": ["crash", {}]}, OSLO], Oslo=["It is noon."])
    result = dspark("chat", MODEL, "--save", "work", input="y\ny\ngo")
    assert (result.stdout, calls()) == ("It is noon.\n", ["Oslo"])
    assert 'Tool call: clock.get_time {"city": "Oslo"}' in result.stderr
    assert [tool["function"]["name"] for tool in mock.requests[0]["tools"]] == ["get_time"]
    assert results(mock) == ["Error: there is no tool crash that may be used.", "It is noon in Oslo"]

    sent = mock.requests[-1]["messages"]
    assert [message.get("tool_call_id") for message in sent[2:]] == [call["id"] for call in sent[1]["tool_calls"]]
    dspark("chat", "--load", "work", "--no-tools", "-p", "Thanks")
    assert mock.requests[-1]["messages"][:4] == sent and "tools" not in mock.requests[-1]


def test_a_script_starts_no_server_that_it_may_not_use(mock, clock):
    result = dspark("chat", MODEL, "-p", "Hi", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "No tool of clock is allowed" in result.stderr
    assert "mcp" not in result.stderr.split() and "tools" not in mock.requests[-1]


def test_a_terminal_asks_for_each_call(mock, clock, calls):
    mock.script(go=[{"wait": "typed"}, OSLO], odd=[{"call": ["get_time", {"city": "a\u202eb"}]}])
    with Terminal("chat", MODEL) as terminal:

        def answer(message, keys):
            terminal.type(message)
            terminal.expect(r"in this chat:\Z")
            terminal.type(keys)
            return terminal.at_prompt().text

        terminal.at_prompt().type("go\r")
        wait_for(lambda: (mock.folder / "requests.jsonl").exists())
        terminal.type("y\r")  # typed before the call was shown
        mock.release("typed")
        answer("", "\r")
        assert (calls(), results(mock)) == ([], ["The user did not allow this call."])
        assert '{"city": "a\\u202eb"}' in answer("odd\r", CTRL_C)
        answer("go\r", "y\r")
        answer("go\r", "a\r")
        assert "Run it?" not in terminal.enter("go")
        assert calls() == ["Oslo"] * 3
        assert "clock.get_time allowed Tells" in " ".join(terminal.enter("/tools").split())
        terminal.enter("/save work")
        assert "Tool call: get_time" in terminal.enter("/load work")


def test_a_server_that_dies_or_hangs_does_not_end_a_chat(mock, clock, calls):
    clock("alwaysAllow = ['*']\n[mcpServers.missing]\ncommand = 'no-such-program'")
    mock.script(die=[{"call": ["crash", {}]}], wait=[{"call": ["hang", {}]}, OSLO], go=[OSLO])
    with Terminal("chat", MODEL) as terminal:
        shown = terminal.at_prompt().enter("die")
        assert "missing did not start" in shown and "clock has stopped.\n  Out of springs" in shown
        terminal.type("wait\r")
        (pid,) = terminal.until(calls)
        terminal.type(CTRL_C)
        terminal.at_prompt().enter("go")
        assert results(mock) == ["Error: this call was stopped, and has no result."] * 3 + ["It is noon in Oslo"]
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0 and not psutil.pid_exists(int(pid))


def test_results_are_bounded_and_failures_reach_the_model(mock, clock):
    steps = [["repeat", {"text": "x", "times": 10**6}], ["repeat", {}], ["repeat", "[1]"], ["picture", {}]]
    mock.script(go=[{"call": step} for step in steps])
    notes = dspark("chat", MODEL, "--allow-tool", "clock.*", "--ctx", 256, "-p", "go").stderr
    long, invalid, malformed, picture = results(mock)
    assert long == "x" * 128 + "\n[Cut: this is only the first 128 of 1000000 characters.]"
    assert "The result has 1000000 characters" in notes
    assert invalid.startswith("Error") and "not a JSON object" in malformed and "image: not text" in picture


def test_a_script_fails_on_endless_calls_or_a_dead_server_and_runs_no_cut_call(mock, clock, calls):
    clock("allow = ['*']")
    mock.script(Oslo=[OSLO], cut=[OSLO, {"final": {"finish_reason": "length"}}], die=[{"call": ["crash", {}]}])
    assert "The reply stopped at" in dspark("chat", MODEL, "-p", "cut").stderr
    assert "after 10 rounds" in refusal("chat", MODEL, "-p", "Oslo")
    assert len(calls()) == 10
    assert "clock has stopped" in refusal("chat", MODEL, "-p", "die")


@pytest.mark.parametrize(("kind", "route"), [("http", "mcp"), ("sse", "sse")])
def test_a_json_file_adds_a_server_on_a_port(mock, clock, calls, tmp_path, kind, route):
    mock.script(go=[{"call": ["web.header", {}]}], secret=["{}"], die=[{"call": ["web.crash", {}]}])
    with subprocess.Popen([*SERVER, kind], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/{route}"
            web = {"type": kind, "url": url, "headers": {"X-Key": "${KEY:-secret}"}}
            (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"web": web}}), encoding="utf-16")
            command = ("chat", MODEL, "--mcp", tmp_path / "mcp.json", "--allow-tool", "web.*")
            assert dspark(*command, "--json", "-p", "go").stdout == "{}\n"
            assert "web has stopped" in refusal(*command, "-p", "die")
        finally:
            process.kill()


def test_the_engine_carries_a_call_and_its_result(engine, upstream, clock, calls, tmp_path, chats):
    write_scripted(tmp_path / "model", minicpm5_2b_template(upstream))
    flags = ("--think", "--temperature", 0, "--threads", 1, "--allow-tool", "get_time", "--save", "work")
    assert "after 10 rounds" in dspark("chat", tmp_path / "model", *flags, "-p", "Time?", check=False).stderr
    assert calls() == ["Oslo"] * 10  # the model knows no other line
    _, called, result, *_ = json.loads((chats / "work.json").read_text())["messages"]
    assert result == {"role": "tool", "content": "It is noon in Oslo", "tool_call_id": called["tool_calls"][0]["id"]}


def test_a_model_without_tools_still_chats(engine, small, clock):
    command = ("chat", small.target, "--threads", 1, "--max-tokens", 2, "-p", "Hi")
    assert "cannot use tools, so it is offered none" in dspark(*command).stderr
    assert "cannot use tools" in refusal(*command, "--allow-tool", "get_time")
