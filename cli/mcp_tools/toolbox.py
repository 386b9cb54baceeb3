"""The tools that a chat offers its model. Each call is shown, and runs only if the user lets it."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dspark.cli.mcp_tools.approval import ask_to_run, can_ask
from dspark.cli.mcp_tools.config import ServerConfig
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.schemas import parse_json
from dspark.runtime.server.client import ToolCall

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

    from dspark.cli.mcp_tools.connection import Connection

RESULT_CHARACTERS = 16_000
PREVIEW_CHARACTERS = 70
HOW_TO_ALLOW = "--allow-tool NAME, or the server's allow list, lets a tool run without a terminal."


@dataclass
class Tool:
    server: str
    own_name: str
    description: str
    parameters: dict[str, Any]
    is_allowed: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.server}.{self.own_name}"


class Toolbox:
    """The servers start when their tools are first needed, as the SDK is slow to import."""

    def __init__(self, servers: dict[str, ServerConfig], allowed: Sequence[str], needs_all: bool) -> None:
        """`allowed` are the names from --allow-tool. With `needs_all`, a server that does not start is an error."""
        self.servers = servers
        self.allowed = allowed
        self.needs_all = needs_all
        self._connections: dict[str, Connection] = {}
        self._scope = ExitStack()

    def close(self) -> None:
        """Returns once every server has ended."""
        with self._scope:
            for connection in self._connections.values():
                connection.close()

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """By the name that the model sees, which starts with the server's only if two servers share it."""
        usable = [name for name, server in self.servers.items() if server.allow or self.allowed or can_ask()]
        tools = self._list_tools(usable)
        self._mark_allowed(tools)
        uses = Counter(tool.own_name for tool in tools)
        offered = [tool for tool in tools if tool.is_allowed or can_ask()]
        if unused := [name for name in self.servers if not can_ask() and all(tool.server != name for tool in offered)]:
            REPORTER.aside(f"No tool of {', '.join(unused)} is allowed, so none is offered. {HOW_TO_ALLOW}")
        return {tool.full_name if uses[tool.own_name] > 1 else tool.own_name: tool for tool in offered}

    def definitions(self) -> list[dict[str, Any]]:
        """For a request's `tools`."""
        functions = [
            {"name": name, "description": tool.description, "parameters": tool.parameters}
            for name, tool in self.tools.items()
        ]
        return [{"type": "function", "function": function} for function in functions]

    def run(self, call: ToolCall, room: int) -> str:
        """What to tell the model, in about `room` characters at most. Raises if the tool's server has stopped."""
        tool, arguments = self.tools.get(call.name), _arguments_of(call)
        # What is shown is written from what will be sent, so that the two cannot differ.
        written = call.arguments if arguments is None else json.dumps(arguments, ensure_ascii=False)
        REPORTER.note(_visible(f"Tool call: {tool.full_name if tool else call.name} {written}"))
        if not tool:
            result = f"Error: there is no tool {call.name} that may be used."
        elif arguments is None:
            result = "Error: the arguments are not a JSON object."
        elif not _is_approved(tool):
            result = "The user did not allow this call."
        else:
            result = self._connection(tool.server).call(tool.own_name, arguments)
        line = " ".join(result[:RESULT_CHARACTERS].split())
        REPORTER.aside(f"  {_visible(line[:PREVIEW_CHARACTERS])}{'...' * (len(line) > PREVIEW_CHARACTERS)}")
        if len(result) <= (limit := min(room, RESULT_CHARACTERS)):
            return result
        REPORTER.note(f"The result has {len(result)} characters, and the model sees the first {limit}.")
        return f"{result[:limit]}\n[Cut: this is only the first {limit} of {len(result)} characters.]"

    @cached_property
    def _portal(self) -> "BlockingPortal":
        from anyio.from_thread import start_blocking_portal

        return self._scope.enter_context(start_blocking_portal())

    def _connection(self, server: str) -> "Connection":
        from dspark.cli.mcp_tools.connection import Connection

        if server not in self._connections or self._connections[server].is_closed:
            self._connections[server] = Connection(self._portal, server, self.servers[server])
        return self._connections[server]

    def _list_tools(self, servers: Sequence[str]) -> list[Tool]:
        tools = []
        for server in servers:
            try:
                listed = self._connection(server).tools()
            except DsparkError as error:
                if self.needs_all:
                    raise
                REPORTER.note(f"Warning: {error.cause}\nThe chat goes on without its tools.")
                continue
            config, names = self.servers[server], [tool.name for tool in listed]
            for name in sorted({*config.allow, *config.disabled_tools} - {*names, "*"}):
                REPORTER.note(
                    f"Warning: the MCP server {server} has no tool {name}. {did_you_mean(name, names)}".strip()
                )
            tools += [
                Tool(server, tool.name, tool.description or "", tool.input_schema)
                for tool in listed
                if tool.name not in config.disabled_tools
            ]
        return tools

    def _mark_allowed(self, tools: Sequence[Tool]) -> None:
        for tool in tools:
            tool.is_allowed = not {tool.own_name, "*"}.isdisjoint(self.servers[tool.server].allow)
        for name in self.allowed:
            if not (named := [tool for tool in tools if name in (tool.full_name, f"{tool.server}.*")]):
                named = [tool for tool in tools if name == tool.own_name]
            if not named or (len(named) > 1 and not name.endswith(".*")):
                raise DsparkError(
                    f"--allow-tool {name} names {'the tools of several servers' if named else 'no tool'}.",
                    f"Choose from: {', '.join(tool.full_name for tool in named or tools) or 'none'}.",
                )
            for tool in named:
                tool.is_allowed = True


def _is_approved(tool: Tool) -> bool:
    """A tool that is not allowed is offered only where the user can be asked."""
    answer = "always" if tool.is_allowed else ask_to_run()
    tool.is_allowed = answer == "always"
    return answer != "no"


def _arguments_of(call: ToolCall) -> dict[str, Any] | None:
    try:
        arguments = parse_json(call.arguments or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _visible(text: str) -> str:
    """Spells out the characters that could hide or reorder a part of a call on the screen."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
