import json
import sys
from contextlib import closing

import pytest
from harness import ROOT

from dspark.cli.mcp_tools.config import ServerConfig, load_servers
from dspark.cli.mcp_tools.toolbox import Toolbox
from dspark.runtime.errors import DsparkError


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("comand = 'a'", "comand is not a key.*\nDid you mean command"),
        ("command = 'a'\nallow = 'get_time'", r"Expected `array`.*allow"),
        ("args = ['a']", "either a command or a url"),
        ("command = 'a'\nheaders = { a = 'b' }", "headers cannot go with a command"),
        ("command = 'a'\ntype = 'sse'", "type cannot go with a command"),
    ],
)
def test_a_wrong_description_is_refused_by_name(config, table, message):
    config.write_text(f"[mcpServers.clock]\n{table}")
    with pytest.raises(DsparkError, match=f"config.toml, MCP server clock: .*{message}"):
        load_servers([])


def test_a_json_file_adds_to_the_settings_and_wins(config, tmp_path):
    config.write_text("[mcpServers.a]\ncommand = 'one'\n[mcpServers.b]\ncommand = 'two'")
    servers = {"b": {"command": "two", "disabled": True}, "c": {"command": "c", "allow": ["x"], "autoApprove": []}}
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers, "theme": "dark"}))
    assert load_servers([str(path)]) == {"a": ServerConfig("one"), "c": ServerConfig("c", allow=("x",))}
    path.write_text("{}")
    with pytest.raises(DsparkError, match="describes no MCP server"):
        load_servers([str(path)])


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("raise SystemExit('No key')", 60, "did not start: .*\n  No key"),
        ("import sys; sys.stdin.read()", 0.1, "silent for 0.1 seconds"),
        ("${NO_SUCH_VARIABLE}", 60, "needs the variable NO_SUCH_VARIABLE"),
    ],
)
def test_a_server_that_does_not_start_says_why(code, timeout, message):
    servers = {"clock": ServerConfig(sys.executable, ("-c", code), allow=("*",), timeout=timeout)}
    with closing(Toolbox(servers, [], needs_all=True)) as toolbox, pytest.raises(DsparkError, match=message):
        toolbox.definitions()


def test_a_name_allows_one_tool_of_one_server():
    server = ServerConfig(sys.executable, ("-P", str(ROOT / "tests/support/mcp_server.py")), disabled_tools=("crash",))
    with closing(Toolbox({"a": server, "b": server}, [], needs_all=True)) as toolbox:
        for name, message in [("repeat", "several servers.\nChoose from: a.repeat, b.repeat"), ("a.crash", "no tool")]:
            toolbox.allowed = [name]
            with pytest.raises(DsparkError, match=message):
                toolbox.definitions()
        toolbox.allowed = ["b.repeat"]
        assert list(toolbox.tools) == ["b.repeat"]
