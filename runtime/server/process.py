"""Starts and stops llama-server."""

import errno
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Client

LOOPBACK = "127.0.0.1"
STOP_SECONDS = 5
"""Long enough to write a full context to disk."""
# For Popen, so that Ctrl-C at the terminal does not reach the process.
if sys.platform == "win32":
    DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    DETACHED: dict[str, Any] = {"start_new_session": True}


def claim_port(host: str, port: int) -> int:
    """Checks that the port is free, before any weights load. 0 picks one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server((str(address[0]), port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise DsparkError(
                f"Port {port} on {host} is in use.", "Stop the program that holds it, or choose another with --port."
            ) from error
        raise DsparkError(
            f"Cannot listen on {host}, port {port}: {error}.",
            "Choose an address of this computer, and a port above 1023.",
        ) from error


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    client: Client
    log: Path | None

    def log_lines(self) -> list[str]:
        return self.log.read_text(encoding="utf-8", errors="replace").splitlines() if self.log else []

    def wait_until_ready(self) -> None:
        while not self.client.is_ready():
            if self.process.poll() is not None:
                raise self.failure()
            time.sleep(0.01)

    def has_ended(self) -> bool:
        """Allows a moment, as a dying process closes its connections first."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return self.process.returncode is not None

    def failure(self) -> DsparkError:
        """Why the process ended."""
        code = self.process.wait()
        lines = self.log_lines()
        errors = [line for line in lines if " E " in line or "error" in line.lower()][:6] or lines[-4:]
        how = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
        return DsparkError(
            "\n".join(
                [f"The engine {how}." if errors or self.log else f"The engine {how}; its log is above.", *errors]
            ),
            "If it ran out of memory, lower --ctx. If a model is damaged, convert or download it again.",
        )


def environment_for(client: Client) -> dict[str, str]:
    """A server gets its key here, where no process list shows it."""
    return os.environ | ({"LLAMA_API_KEY": client.key} if client.key else {})


@contextmanager
def running(command: list[str], client: Client, log: Path | None = None) -> Iterator[Server]:
    """Yields once the server answers. Its output goes to `log`, or else to our standard error."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600) if log else os.dup(2)
    try:
        # It exits when our end of the pipe closes, however we end.
        process = subprocess.Popen(
            [*command, "--exit-with-stdin"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment_for(client),
            **DETACHED,
        )
    finally:
        os.close(output)

    with process:
        try:
            engine = Server(process, client, log)
            engine.wait_until_ready()
            yield engine
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
