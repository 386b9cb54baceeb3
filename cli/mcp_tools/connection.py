"""One MCP server, for code that is not asynchronous. The SDK runs in a thread, so Ctrl-C interrupts only the wait."""

import json
import logging
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import IO, Any, TextIO, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError
from mcp.types import CallToolResult, Implementation, Tool

from dspark import __version__
from dspark.cli.mcp_tools.config import ServerConfig, with_variables
from dspark.runtime.errors import DsparkError
from dspark.runtime.proxies import normalize_proxy_variables

LOG_LINES = 4
LOG_BYTES = 2000

for logger in ("mcp", "client"):  # or the SDK would print a traceback for each stray line of a server
    logging.getLogger(logger).addHandler(logging.NullHandler())


class Connection:
    """Starts at once, and lasts until `close` or until the portal ends."""

    def __init__(self, portal: BlockingPortal, name: str, config: ServerConfig) -> None:
        self.portal = portal
        self.name = name
        self.config = with_variables(config, name)
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._ready: Future[tuple[Client, list[Tool]]] = Future()
        self._task = portal.start_task_soon(self._hold)

    @property
    def is_closed(self) -> bool:
        return self._task.done()

    def close(self) -> None:
        self._task.cancel()
        self._log.close()

    def tools(self) -> list[Tool]:
        """Waits for the start."""
        try:
            return self._ready.result(self.config.timeout)[1]
        except Exception as error:
            reason = _reason(error) if self._ready.done() else f"it was silent for {self.config.timeout:g} seconds"
            remedy = f"Check its {'url' if self.config.url else 'command'}, or go without tools: --no-tools"
            raise self._failure(f"did not start: {reason}", remedy) from error

    def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """The result as text. A tool's failure is a result too, since a model can often mend its call."""
        self.tools()
        answer = self.portal.start_task_soon(self._ready.result()[0].call_tool, tool, arguments, self.config.timeout)
        try:
            return _text_of(answer.result())
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._failure("has stopped", "Ask again, which starts it anew.") from error
        except RequestTimeoutError:
            return f"Error: the tool did not answer in {self.config.timeout:g} seconds. It may still have run."
        except Exception as error:  # noqa: BLE001, for a refusal or an answer that breaks the protocol
            return f"Error: {_reason(error)}"
        finally:
            answer.cancel()

    async def _hold(self) -> None:
        try:
            identity = Implementation(name="dspark", version=__version__)
            async with Client(self._transport(), client_info=identity) as client:
                self._ready.set_result((client, await _list_tools(client)))
                await anyio.sleep_forever()
        except Exception as error:  # noqa: BLE001
            if not self._ready.done():  # or else the next call finds the connection closed
                self._ready.set_exception(error)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self.config
        if config.command:
            variables = {key: str(value) for key, value in config.env.items()}
            command = StdioServerParameters(command=config.command, args=[*config.args], env=variables, cwd=config.cwd)
            async with stdio_client(command, cast(TextIO, self._log)) as streams:
                yield streams
        elif config.type == "sse":
            async with sse_client(config.url, httpx_client_factory=lambda *_, **__: self._http_client()) as streams:
                yield streams
        else:
            async with (
                self._http_client() as http,
                streamable_http_client(config.url, http_client=http, keep_open_on_network_error=True) as streams,
            ):
                yield streams

    def _http_client(self) -> httpx2.AsyncClient:
        """A server on this computer is never reached through a proxy."""
        normalize_proxy_variables()
        is_local = urlsplit(self.config.url).hostname in ("localhost", "127.0.0.1", "::1")
        timeout = httpx2.Timeout(self.config.timeout, read=None)
        return httpx2.AsyncClient(headers=self.config.headers, timeout=timeout, trust_env=not is_local)

    def _failure(self, what: str, remedy: str) -> DsparkError:
        """Closes the connection. The end of the server's standard error usually has the cause."""
        self._log.seek(max(0, self._log.seek(0, 2) - LOG_BYTES))
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
        self.close()
        return DsparkError("\n  ".join([f"The MCP server {self.name} {what.rstrip('.')}.", *lines]), remedy)


async def _list_tools(client: Client) -> list[Tool]:
    if not client.server_capabilities.tools:
        return []
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _text_of(result: CallToolResult) -> str:
    parts = []
    for block in result.content:
        held = getattr(block, "resource", block)
        if (text := getattr(held, "text", None)) is None:
            text = f"[{getattr(held, 'uri', block.type)}: not text, so it is left out]"
        parts.append(f"Link: {block.uri}" if block.type == "resource_link" else text)
    if not parts and result.structured_content is not None:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(parts)
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        return _reason(error.__cause__)
    return str(error) or type(error).__name__
