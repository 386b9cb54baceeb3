"""Unpatched llama.cpp as a baseline: its settings, its command line, and running it."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.engine.build import server_path
from dspark.runtime.server import arguments
from dspark.runtime.server.client import Client
from dspark.runtime.server.private import Start
from dspark.runtime.server.process import DETACHED, Server, environment_for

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
class Setting:
    method: str | None = None
    """A --spec-type, or None for plain decoding."""
    length: int | None = None
    p_min: float = 0

    @property
    def name(self) -> str:
        if self.length is None:
            return self.method or "plain"
        return f"draft length {self.length}" + f", p-min {self.p_min}" * bool(self.p_min)


PLAIN = Setting()
# The likeliest winners first, as a short trial stops early. Stock's kernels take tokens in fours.
DRAFT_SETTINGS = tuple(
    Setting("draft-dspark", length, p_min)
    for length, p_min in ((3, 0), (7, 0), (7, 0.5), (1, 0), (3, 0.5), (5, 0), (7, 0.75))
)
# Not ngram-mod: it remembers earlier replies, and a benchmark asks each prompt more than once.
LOOKUP_SETTINGS = (Setting("ngram-simple"), Setting("ngram-map-k"))


@dataclass(frozen=True)
class Stock:
    engine: Path
    target: Path
    draft: Path | None
    lookup: bool
    context: int
    threads: int | None
    extra: Sequence[str] = ()

    def settings(self) -> list[Setting]:
        if rates := arguments.simulated_rates(self.extra):
            # Simulated acceptance takes no notice of the draft's confidence.
            fixed = [setting for setting in DRAFT_SETTINGS if not setting.p_min]
            return [PLAIN, *(setting for setting in fixed if self.draft and (setting.length or 0) <= len(rates))]
        return [PLAIN, *(DRAFT_SETTINGS if self.draft else LOOKUP_SETTINGS if self.lookup else ())]

    def command(self, setting: Setting, host: str, port: int) -> list[str]:
        """Stock's own defaults, but for the context: it would otherwise take the model's whole length."""
        command = [str(server_path(self.engine)), "--model", str(self.target), "--host", host, "--port", str(port)]
        command += ["--metrics", "--ctx-size", str(self.context)]
        if self.threads:
            command += ["--threads", str(self.threads)]
        if setting.method:
            command += ["--spec-type", setting.method]
        if setting.length:
            command += ["--model-draft", str(self.draft), "--spec-draft-n-max", str(setting.length)]
            command += ["--spec-draft-p-min", str(setting.p_min)]
            if rates := arguments.simulated_rates(self.extra):
                command += [arguments.RATES, ",".join(rates[: setting.length])]
        return [*command, *arguments.without_drafting(self.extra)]

    def server(self, setting: Setting) -> Start:
        watchdog = _watchdog()  # now, so that its start does not count in stock's
        return lambda client, log: _running(self.command(setting, client.host, client.port), client, log, watchdog)


def known_flags(engine: Path) -> set[str]:
    usage = subprocess.run([server_path(engine), "--help"], capture_output=True, check=False).stdout
    return set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", usage.decode(errors="replace")))


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    """Ends when this process does, however that happens."""
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-P", "-c", WATCHDOG], stdin=pipe, stdout=pipe, **DETACHED)
    assert process.stdout
    process.stdout.readline()
    return process


@contextmanager
def _running(command: list[str], client: Client, log: Path, watchdog: subprocess.Popen[bytes]) -> Iterator[Server]:
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment_for(client), **DETACHED
        )
        stack.enter_context(process)
        stack.callback(process.kill)  # it has nothing to save
        assert watchdog.stdin
        os.write(watchdog.stdin.fileno(), f"{process.pid}\n".encode())

        engine = Server(process, client, log)
        engine.wait_until_ready()
        yield engine
