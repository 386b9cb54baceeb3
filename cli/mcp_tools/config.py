"""The MCP servers that a user has described, in the `mcpServers` form that other apps read too."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.schemas import parse_json
from dspark.runtime.settings.file import MCP_SERVERS, config_path, mcp_server_tables
from dspark.runtime.text import read_text

SPELLINGS = {"alwaysAllow": "allow", "autoApprove": "allow", "transport": "type", "transportType": "type"}
"""Other apps' names for our keys."""
VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]+(?::(?!-)[^}]*)?)(?::-([^}]*))?\}")


class ServerConfig(msgspec.Struct, frozen=True, rename="camel"):
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str | int] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    allow: tuple[str, ...] = ()
    """The tools that run without a question. "*" stands for all."""
    disabled_tools: tuple[str, ...] = ()
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 60
    """The seconds that its start, or one call, may take."""
    disabled: bool = False
    description: str = ""


KEYS = [*ServerConfig.__struct_encode_fields__, *SPELLINGS]


def load_servers(files: Sequence[str]) -> dict[str, ServerConfig]:
    """Those of the settings file, then those of each JSON file. A later one replaces an earlier one of its name."""
    tables = {name: (config_path(), table) for name, table in mcp_server_tables().items()}
    for path in (Path(os.path.expanduser(file)) for file in files):
        tables |= {name: (path, table) for name, table in _json_tables(path).items()}
    servers = {name: _parse(table, f"{path}, MCP server {name}") for name, (path, table) in tables.items()}
    return {name: server for name, server in servers.items() if not server.disabled}


def with_variables(server: ServerConfig, name: str) -> ServerConfig:
    """Fills in ${NAME} and ${NAME:-DEFAULT} from the environment, and a leading ~ in what may be a path."""

    def value_of(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1], found[2])) is None:
            raise DsparkError(
                f"The MCP server {name} needs the variable {found[1]}, which is not set.",
                f"Set it, or write its value in place of {found[0]}.",
            )
        return value

    def filled(text: str | int) -> str:
        return os.path.expanduser(VARIABLE.sub(value_of, str(text)))

    return msgspec.structs.replace(
        server,
        command=filled(server.command),
        args=tuple(map(filled, server.args)),
        env={key: filled(value) for key, value in server.env.items()},
        cwd=server.cwd and filled(server.cwd),
        url=filled(server.url),
        headers={key: filled(value) for key, value in server.headers.items()},
    )


def _json_tables(path: Path) -> dict[str, Any]:
    try:
        data = parse_json(read_text(path))
    except ValueError as error:
        raise DsparkError(f"{path} is not JSON: {error}.", "Correct it. JSON has no comments.") from error
    servers = data.get(MCP_SERVERS, data.get("servers")) if isinstance(data, dict) else None
    if not isinstance(servers, dict) or not servers:
        raise DsparkError(
            f"{path} describes no MCP server.", f'Write it as in {{"{MCP_SERVERS}": {{"NAME": {{"command": "..."}}}}}}'
        )
    return servers


def _parse(table: Any, where: str) -> ServerConfig:
    if not isinstance(table, dict):
        raise DsparkError(f"{where}: {table!r} is not a table.", f"Describe a server under [{MCP_SERVERS}.NAME].")
    for key in table:
        if key not in KEYS:
            remedy = did_you_mean(key, KEYS).strip() or f"Remove it. The keys are: {', '.join(KEYS)}."
            raise DsparkError(f"{where}: {key} is not a key that dspark knows.", remedy)
    # Apps write an empty list under their own name for it, beside one that the user filled in.
    fields = {SPELLINGS.get(key, key): value for key, value in table.items() if value != []}
    try:
        server = msgspec.convert(fields, ServerConfig)
    except msgspec.ValidationError as error:
        raise DsparkError(f"{where}: {error}.", "Correct that value.") from error
    if bool(server.command) == bool(server.url):
        raise DsparkError(f"{where}: it needs either a command or a url.", "Give one of them.")
    foreign = [key for key in (("args", "env", "cwd") if server.url else ("headers",)) if fields.get(key)]
    if foreign := foreign + ["type"] * bool(server.type and (server.type == "stdio") == bool(server.url)):
        raise DsparkError(
            f"{where}: its {foreign[0]} cannot go with a {'url' if server.url else 'command'}.", "Remove it."
        )
    return server
