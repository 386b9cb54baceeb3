"""A real MCP server, on standard input or, given a transport's name, on a free port that it prints.

Each call is added to the file that CALLS names.
"""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("clock", log_level="ERROR")


def record(line):
    with Path(os.environ["CALLS"]).open("a", encoding="utf-8") as calls:
        print(line, file=calls)


@server.tool()
def get_time(city: str) -> str:
    """Tells the time in a city."""
    record(city)
    return f"It is noon in {city}"


@server.tool()
def repeat(text: str, times: int) -> str:
    return text * times


@server.tool()
def picture() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def header(context: Context) -> str:
    return context.request_context.request.headers["x-key"]


@server.tool()
async def hang() -> str:
    record(os.getpid())
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    print("Out of springs", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
    else:
        print("A stray line, as many servers print.", flush=True)
        server.run()
