"""A server for one command's own use: on a free loopback port, with a key and a temporary log."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dspark.runtime.server.client import Client, Disconnected
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import LOOPBACK, Server, claim_port, running

Start = Callable[[Client, Path], AbstractContextManager[Server]]
"""Starts a server for this client, with its log in this file."""


def our_server(engine: Path, launch: Launch) -> Start:
    return lambda client, log: running(server_command(engine, launch, client.host, client.port), client, log)


@contextmanager
def private(start: Start) -> Iterator[Server]:
    """If the server dies, the error says why."""
    client = Client(LOOPBACK, claim_port(LOOPBACK, 0), secrets.token_hex())
    with tempfile.TemporaryDirectory() as scratch, start(client, Path(scratch, "engine.log")) as engine:
        try:
            yield engine
        except Disconnected as error:
            if engine.has_ended():
                raise engine.failure() from error
            raise
