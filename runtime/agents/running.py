"""Runs an agent in the user's terminal until it ends."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from dspark.runtime.agents.setups import Setup
from dspark.runtime.server.process import STOP_SECONDS


def _no_proxy(host: str) -> dict[str, str]:
    """Most agents would send even a request for this computer through the user's proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {} if listed == "*" else dict.fromkeys(("NO_PROXY", "no_proxy"), f"{listed},{host}" if listed else host)


def run_agent(program: str, setup: Setup, arguments: Sequence[str], host: str) -> int:
    """`host` is the server's. Returns the exit code as a shell would give it."""
    for file, text in setup.files.items():
        file.write_text(text, encoding="utf-8")
    # Ctrl-C reaches the agent too, which decides what it means. The agent would inherit SIG_IGN, but not a handler.
    signal.signal(signal.SIGINT, lambda *_: None)
    process = subprocess.Popen(
        [program, *setup.arguments, *arguments], env=os.environ | setup.variables | _no_proxy(host)
    )
    try:
        code = process.wait()
    finally:
        process.terminate()  # first gently, so that it can restore the terminal
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
    return code if code >= 0 else 128 - code
