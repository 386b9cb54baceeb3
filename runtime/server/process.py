"""Starts and stops llama-server: ours or stock's, for one command's own use or for other programs."""

import errno
import functools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Client, Disconnected

LOOPBACK = "127.0.0.1"
START_SECONDS = 900
"""Long enough to read a large model from a slow disk."""
STOP_SECONDS = 5
"""Long enough to write a full context to disk."""
# For Popen, so that Ctrl-C at the terminal does not reach the process.
if sys.platform == "win32":
    DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    OUTLIVING: dict[str, Any] = {"creationflags": subprocess.DETACHED_PROCESS}  # or closing the console would end it
else:
    DETACHED: dict[str, Any] = {"start_new_session": True}
    OUTLIVING = DETACHED

WATCHDOG = """
import contextlib, sys, psutil
print(flush=True)
servers = []
for line in sys.stdin:
    with contextlib.suppress(psutil.Error):
        servers.append(psutil.Process(int(line)))
for server in servers:
    with contextlib.suppress(psutil.Error):
        server.kill()
"""
"""Stock has no --exit-with-stdin, so this waits on a pipe in its place. psutil never kills a later holder of an id."""


@dataclass(frozen=True)
class Address:
    """Where a server listens, and the key that it asks for. Port 0 picks a free one."""

    host: str = LOOPBACK
    port: int = 0
    key: str | None = None

    @property
    def flags(self) -> list[str]:
        return ["--host", self.host, "--port", str(self.port)]


def claim_port(host: str, port: int) -> int:
    """Checks that the port is free, before any weights load. 0 picks one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server((str(address[0]), port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise DsparkError(
                f"Port {port} on {host} is in use.",
                "Stop the program that holds it (dspark ps lists ours), or choose another with --port.",
            ) from error
        raise DsparkError(
            f"Cannot listen on {host}, port {port}: {error}.",
            "Choose an address of this computer, and a port above 1023.",
        ) from error


@dataclass(frozen=True)
class Server:
    """A running llama-server, which another command may have started."""

    client: Client
    log: Path | None

    @property
    def url(self) -> str:
        """The base URL for an OpenAI client."""
        return f"{self.client.url}/v1"

    @property
    def api_key(self) -> str | None:
        return self.client.key

    def log_lines(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self.log.read_text(encoding="utf-8", errors="replace").splitlines() if self.log else []
        return []

    def has_ended(self) -> bool:
        return not self.client.is_ready()

    def failure(self) -> DsparkError:
        """Why it ended."""
        return DsparkError(f"The server at {self.url} has stopped.", "Run the command again.")


@dataclass(frozen=True)
class ServerProcess(Server):
    """One that this process started."""

    process: subprocess.Popen[bytes]
    arguments: Sequence[str]

    def has_ended(self) -> bool:
        """Allows a moment, as a dying process closes its connections first."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return self.process.returncode is not None

    def failure(self) -> DsparkError:
        code = self.process.wait()
        lines = self.log_lines()
        errors = [line for line in lines if " E " in line or "error" in line.lower()][:6] or lines[-4:]
        how = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
        return DsparkError(
            "\n".join([f"The engine {how}." if self.log else f"The engine {how}; its log is above.", *errors]),
            "If it ran out of memory, lower --ctx. If a model is damaged, convert or download it again.",
        )


@contextmanager
def run_server(
    command: Sequence[str],
    address: Address | None = None,
    log: Path | None = None,
    is_stock: bool = False,
    outlives: bool = False,
    start_seconds: float | None = None,
) -> Iterator[ServerProcess]:
    """Yields once the server answers. It ends with the block, or with this process however that ends.

    With an `address`, its output goes to `log` or else to standard error. Without one it is private: it gets a free
    loopback port, a key that keeps this computer's other users off it, and a temporary log. With
    `outlives`, a block that ends without an error leaves it running.
    """
    with ExitStack() as stack:
        if not address:
            address = Address(key=secrets.token_hex())
            log = log or Path(stack.enter_context(tempfile.TemporaryDirectory()), "engine.log")
        address = Address(address.host, claim_port(address.host, address.port), address.key)
        arguments = [*command[1:], *address.flags, *([] if is_stock or outlives else ["--exit-with-stdin"])]
        process = stack.enter_context(_spawn([command[0], *arguments], address.key, log, is_stock, outlives))
        stack.callback(process.kill if is_stock else functools.partial(_stop, process))  # stock has nothing to save

        client = Client({"0.0.0.0": LOOPBACK, "::": "::1"}.get(address.host, address.host), address.port, address.key)
        server = ServerProcess(client, log, process, arguments)
        seconds, began = start_seconds or START_SECONDS, time.monotonic()
        while not client.is_ready():
            if process.poll() is not None:
                raise server.failure()
            if time.monotonic() - began > seconds:
                raise DsparkError(
                    f"The engine did not start in {seconds} seconds.", "Close other programs, or try --backend cpu."
                )
            time.sleep(0.005)
        try:
            yield server
        except Disconnected as error:
            if server.has_ended():
                raise server.failure() from error
            raise
        if outlives:
            stack.pop_all()


def _spawn(
    command: Sequence[str], key: str | None, log: Path | None, is_stock: bool, outlives: bool
) -> subprocess.Popen[bytes]:
    watchdog = stock_watchdog().stdin if is_stock else None
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600) if log else os.dup(2)
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL if outlives else subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | ({"LLAMA_API_KEY": key} if key else {}),  # no process list shows it here
            **(OUTLIVING if outlives else DETACHED),
        )
    finally:
        os.close(output)
    if watchdog:
        os.write(watchdog.fileno(), f"{process.pid}\n".encode())
    return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        process.kill()


@functools.cache
def stock_watchdog() -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-P", "-c", WATCHDOG], stdin=pipe, stdout=pipe, **DETACHED)
    assert process.stdout
    process.stdout.readline()
    return process
