"""Running the command and the server, and reading what they write."""

import atexit
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from compiling import compile_library, compile_program  # noqa: F401

from dspark.convert.encodings import BY_ID
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import LOOPBACK, Address, ServerProcess, claim_port, run_server

ROOT = Path(__file__).parents[2]
DSPARK = [sys.executable, "-P", "-c", "from dspark.cli.main import main; main()"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FIRST_ENVIRONMENT = os.environ.copy()


def start_variables(environment):
    """Those that a process reads only when it starts."""
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LANG", "LC_", "LD_"))}


@functools.cache
def forked_dspark():
    """A command line that stands for DSPARK, and starts several times sooner."""
    stack, program = ExitStack(), Path(__file__).with_name("fork_server.py")
    atexit.register(stack.close)
    address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", program, "serve", str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [listener.fileno()]}
        stack.enter_context(subprocess.Popen(command, env=FIRST_ENVIRONMENT, **pipes))
    return [sys.executable, "-IS", program, "ask", address]


def dspark(*arguments, check=True, **options):
    is_usual = start_variables(options.get("env", os.environ)) == start_variables(FIRST_ENVIRONMENT)
    command = forked_dspark() if psutil.LINUX and is_usual and options.keys() <= {"env", "cwd"} else DSPARK
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, encoding="utf-8", check=False, timeout=600, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == check, result.stderr
    return result


def refusal(*arguments, **options):
    """The message of a command that must fail."""
    result = dspark(*arguments, check=False, **options)
    assert result.stdout == ""
    return result.stderr


@contextmanager
def started(*arguments, log=subprocess.DEVNULL, **options):
    command = [*DSPARK, "serve", "--port", "0", "--threads", "1", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def served(*arguments, **options):
    """Yields the process and the server's URL."""
    with started(*arguments, **options) as process:
        yield process, re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return found


def wait_until_gone(engines, seconds=20):
    def is_alive(engine):
        with suppress(psutil.NoSuchProcess):
            # Linux calls it a zombie once its main thread has ended, while the others still hold the port.
            return engine.status() != psutil.STATUS_ZOMBIE or (psutil.LINUX and engine.num_threads() > 1)

    wait_for(lambda: not any(map(is_alive, engines)), seconds)


def read_tensors(path):
    """By name: the type's name, and the values."""
    data, tensors = np.memmap(path, np.uint8, "r"), {}
    for name, stored in read_header(path).tensors.items():
        encoding, n_rows = BY_ID[stored.type_id], int(np.prod(stored.shape[:-1]))
        rows = np.array(data[stored.offset :][: n_rows * encoding.row_bytes(stored.shape[-1])]).reshape(n_rows, -1)
        tensors[name] = (encoding.name, encoding.decode(rows).reshape(stored.shape))
    return tensors


def request(url, body=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    with DIRECT.open(urllib.request.Request(url, data, headers or {}), timeout=300) as reply:
        text = reply.read().decode(errors="replace")
    return json.loads(text) if "json" in reply.headers["Content-Type"] else text


@dataclass
class Server:
    engine: ServerProcess

    def call(self, route, body=None):
        return request(self.engine.client.url + route, body)

    def complete(self, prompt, tokens, **fields):
        defaults = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "seed": 1, "return_tokens": True}
        return self.call("/completion", defaults | fields)

    def chat(self, text, tokens, **fields):
        defaults = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0, "seed": 1}
        return self.call("/v1/chat/completions", defaults | fields)

    def log_probabilities(self, prompt, vocabulary):
        """Of every token, after the prompt."""
        reply = self.complete(prompt, 1, n_probs=vocabulary, grammar='root ::= "a"')
        return as_vector(reply["completion_probabilities"][0]["top_logprobs"], vocabulary)

    @property
    def log(self):
        return "\n".join(self.engine.log_lines())


def as_vector(listed, vocabulary):
    vector = np.full(vocabulary, -np.inf)
    vector[[entry["id"] for entry in listed]] = [entry["logprob"] for entry in listed]
    return vector


@contextmanager
def serving(engine, log_folder, target, draft=None, *extra, threads=1, **settings):
    """One thread is the default, since every core has a worker, and threads that share a core wait for each other."""
    launch = Launch("test", target, draft, threads=threads, extra=tuple(map(str, extra)), engine=engine, **settings)
    address = Address(port=claim_port(LOOPBACK, 0))
    with run_server(server_command(launch), address, log_folder / f"{address.port}.log") as process:
        yield Server(process)


def key_paths(value, prefix=""):
    """A JSON output may gain keys, and never loses one."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {prefix} | {path for key, item in items for path in key_paths(item, f"{prefix}.{key}")}
