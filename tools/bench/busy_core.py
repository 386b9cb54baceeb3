"""Times two threads while another program keeps one of their two processors busy, against each processor alone.

    python tools/bench/busy_core.py FOLDER [--turns N] [--rival ENGINE]

FOLDER gets the twin. It takes about a minute, on Linux or Windows. The servers take turns, and the times are their own.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
from twin import TARGET, write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import KvType, Launch, server_command
from dspark.runtime.server.process import DETACHED, run_server

FREE, BUSY, BOTH = "the free one alone", "the busy one alone", "two threads"
SPIN = "import sys, threading, os\nthreading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()\nwhile 1: 0"
"""Ends with its standard input, so that it cannot outlive this program."""


def keep_on(processors: list[int] | None = None) -> list[int]:
    """Returns the processors that this program could use until now."""
    if sys.platform == "darwin":
        raise SystemExit("This needs a system that can keep a program on certain processors: Linux or Windows.")
    allowed = psutil.Process().cpu_affinity()
    psutil.Process().cpu_affinity(processors or allowed)
    return allowed


@contextmanager
def children_on(processors: list[int]) -> Iterator[None]:
    allowed = keep_on(processors)
    try:
        yield
    finally:
        keep_on(allowed)


def timings(client: Client, prompt_tokens: int, reply_tokens: int) -> dict[str, float]:
    body = {"prompt": [1000] * prompt_tokens, "n_predict": reply_tokens, "ignore_eos": True, "cache_prompt": False}
    return dict(client.call("/completion", body | {"temperature": 0})["timings"])


def batches(length: int, count: int, client: Client) -> float:
    return 1000 * length * count / sum(timings(client, length, 1)["prompt_ms"] for _ in range(count))


def plain_steps(client: Client) -> float:
    return timings(client, 1, 9)["predicted_per_second"]


def report(title: str, clients: dict[str, Client], speed: Callable[[Client], float], turns: int) -> None:
    rows = [{name: speed(client) for name, client in clients.items()} for _ in range(turns)]
    print(title)
    for name in clients:
        over_one = statistics.median(row[name] / row[FREE] for row in rows)
        of_sum = statistics.median(row[name] / (row[FREE] + row[BUSY]) for row in rows)
        rate = statistics.median(row[name] for row in rows)
        print(f"  {name:20}{rate:7.1f} tokens/s, {over_one:.2f}x one thread, {of_sum:.0%} of the sum", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--processors", type=int, nargs=2, help="the free and the busy one, on different cores")
    parser.add_argument("--rival", type=Path, help="also time two threads of the engine in this folder")
    arguments = parser.parse_args()

    if len(allowed := keep_on()) < 2:
        raise SystemExit("This needs two processors.")
    free, busy = arguments.processors or (allowed[0], allowed[-1])
    model, engine = write_twin(arguments.folder, False, TARGET.layers)[0], build(reporter=REPORTER)
    servers = {FREE: (engine, [free]), BUSY: (engine, [busy]), BOTH: (engine, [free, busy])}
    servers |= {"rival's two threads": (arguments.rival, [free, busy])} if arguments.rival else {}

    # Linux shares time among sessions before threads. In one session, a thread gets the same half beside the load
    # whether or not its server has a second thread.
    DETACHED.clear()
    with ExitStack() as stack:
        clients = {}
        for name, (folder, processors) in servers.items():
            launch = Launch("twin", model, context=512, threads=len(processors), engine=folder, kv_type=KvType.q8_0)
            with children_on(processors):
                clients[name] = stack.enter_context(run_server(server_command(launch))).client
            timings(clients[name], 1, 2)  # maps the weights
        with children_on([busy]):
            stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN], stdin=subprocess.PIPE))

        report("Plain steps", clients, plain_steps, arguments.turns)
        report("Steps of 8 tokens", clients, partial(batches, 8, 3), arguments.turns)
        report("A prompt of 64 tokens", clients, partial(batches, 64, 1), arguments.turns)


if __name__ == "__main__":
    main()
