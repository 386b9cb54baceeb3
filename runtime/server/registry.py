"""The servers that `dspark serve` has running, so that other commands can find, use and stop them."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dspark.runtime import paths
from dspark.runtime.files import whole_file
from dspark.runtime.records import read_record, write_record
from dspark.runtime.server.client import Client
from dspark.runtime.server.process import STOP_SECONDS, Server

if TYPE_CHECKING:
    import psutil

VERSION = 1


@dataclass(frozen=True)
class ServedModel:
    name: str
    """The name that requests use."""
    identity: str
    """A hash of the files and settings, except the fields below, which a user can leave to auto."""
    backend: str
    kv_type: str
    context: int
    auto_context: int | None = None
    defaults: dict[str, str] = field(default_factory=dict)
    """The flags that stand in for what a request leaves out."""


@dataclass(frozen=True)
class Registration:
    pid: int
    command: list[str]
    """Tells the server from a later process with the same id."""
    host: str
    port: int
    key: str | None
    log: Path | None
    models: list[ServedModel]

    @property
    def path(self) -> Path:
        return paths.home() / "servers" / f"{self.pid}.json"

    def server(self, model: str | None = None) -> Server:
        """`model` is the one that its requests go to."""
        return Server(Client(self.host, self.port, self.key, model if len(self.models) > 1 else None), self.log)

    def is_running(self) -> bool:
        """Linux is asked directly, as importing psutil would take a twentieth of a warm chat's time."""
        if sys.platform == "linux":
            with suppress(OSError):
                words = os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[:-1]
                return words[-len(self.command) :] == self.command
            return False
        return self.process() is not None

    def process(self) -> "psutil.Process | None":
        import psutil

        with suppress(psutil.Error):
            if (process := psutil.Process(self.pid)).cmdline()[-len(self.command) :] == self.command:
                return process
        return None

    def save(self) -> None:
        """Only their owner can read the files, as they hold the key."""
        paths.stored("servers").chmod(0o700)
        write_record(self.path, self, VERSION, 0o600)
        if self.key:
            with whole_file(key_header_path(self.pid)) as partial:
                partial.touch(0o600)
                partial.write_text(f"Authorization: Bearer {self.key}\n", encoding="ascii")

    def forget(self) -> None:
        for file in (self.path, key_header_path(self.pid)):
            with suppress(OSError):
                file.unlink()

    def stop(self) -> None:
        import psutil

        if process := self.process():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
                if not _has_ended(process):
                    process.kill()
                    _has_ended(process)
        self.forget()


def key_header_path(pid: int) -> Path:
    """A server's key as a header for `curl -H @FILE`, which neither shows the key nor has to decode the user's file."""
    return paths.home() / "servers" / f"{pid}.header"


def _has_ended(process: "psutil.Process") -> bool:
    """Waits for it. In a container, nobody may reap an orphan, which then stays a zombie with one thread."""
    import psutil

    for _ in range(20 * STOP_SECONDS):
        if not psutil.wait_procs([process], 0.05)[1]:
            return True
        if process.status() == psutil.STATUS_ZOMBIE and not (psutil.LINUX and process.num_threads() > 1):
            return True
    return False


def running_servers() -> list[Registration]:
    """Also forgets those that have ended."""
    found = []
    for path in sorted(paths.home().glob("servers/*.json")):
        if registration := read_record(path, Registration, VERSION):
            if registration.is_running():
                found.append(registration)
            else:
                registration.forget()
    return found
