"""Races `dspark batch` against a loop of requests to our own warm server, and against stock llama.cpp's server.

    python tools/bench/batch_speed.py [--model smollm2-1.7b-w4] [--rows 64] [--stock]

All answer the same rows. The batch is timed as a whole command, with its start, and the servers only once they are
warm. Stock gets as many requests at once as it has slots, and its best number of slots counts.
"""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from dspark.runtime.console import REPORTER
from dspark.runtime.host.backends import Backend
from dspark.runtime.host.cpu import processor_name
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.measure.baseline import PLAIN
from dspark.runtime.measure.baseline_files import prepare_stock
from dspark.runtime.server.client import Client, Summary
from dspark.runtime.server.command import DEFAULT_CONTEXT, server_command
from dspark.runtime.server.process import run_server
from dspark.runtime.settings.run import RunSettings

TEMPLATE = "You write for a shop's catalogue. Describe this product in one paragraph: {product}"
KINDS = ("red", "wooden", "foldable", "antique", "waterproof", "handmade", "tiny", "second-hand")
THINGS = ("bicycle", "desk lamp", "backpack", "chess set", "garden chair", "kettle", "guitar", "tent")
SAMPLING = {"top_p": 0.95, "top_k": 0, "min_p": 0}
"""Our server's defaults, which stock gets too."""


def products(count: int) -> list[str]:
    pairs = itertools.cycle(itertools.product(KINDS, THINGS))
    return [f"item {number}, a {kind} {thing}" for number, (kind, thing) in zip(range(count), pairs, strict=False)]


def ask(client: Client, fields: dict[str, object], product: str) -> int:
    """Returns the reply's tokens."""
    request = fields | {"messages": [{"role": "user", "content": TEMPLATE.format(product=product)}]}
    return sum(event.tokens for event in client.chat(request) if isinstance(event, Summary))


def server_seconds(
    command: Sequence[str], is_stock: bool, at_once: int, rows: list[str], fields: dict[str, object]
) -> float:
    with run_server(command, is_stock=is_stock) as server, ThreadPoolExecutor(at_once) as pool:
        ask(server.client, fields, "a pencil")
        began = time.perf_counter()
        tokens = list(pool.map(partial(ask, server.client, fields), rows))
        seconds = time.perf_counter() - began
    REPORTER.note(f"  {statistics.mean(tokens):.1f} tokens a row")
    return seconds


def batch_seconds(flags: list[str], rows: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "rows.csv"), Path(folder, "answers.csv")
        with source.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([cell] for cell in ("product", *rows))
        command = [sys.executable, "-P", "-c", "from dspark.cli.main import main; main()", "batch", str(source)]
        began = time.perf_counter()
        subprocess.run([*command, "-p", TEMPLATE, "-o", str(output), *flags], check=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="smollm2-1.7b-w4")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=50, help="the limit per answer, which nearly all reach")
    parser.add_argument("--temperature", type=float, default=1)
    parser.add_argument("--turns", type=int, default=1, help="the median counts")
    parser.add_argument("--parallel", type=int, nargs="*", default=[], help="also time the batch with these")
    parser.add_argument("--stock", action="store_true", help="build stock llama.cpp if need be, and time it too")
    parser.add_argument("--stock-slots", type=int, nargs="+", default=[4, 8, 16, 32], help="the values of -np to try")
    arguments = parser.parse_args()
    os.environ["DSPARK_CONFIG"] = os.devnull

    rows, limits = products(arguments.rows), {"max_tokens": arguments.tokens, "temperature": arguments.temperature}
    # As dspark serve starts it.
    launch = prepare(RunSettings(arguments.model, backend=Backend.cpu, parallel=2), REPORTER)
    flags = ["--model", arguments.model, "--backend", "cpu"]
    flags += ["--max-tokens", str(arguments.tokens), "--temperature", str(arguments.temperature)]
    racers: dict[str, Callable[[], float]] = {
        "loop": partial(server_seconds, server_command(launch), False, 1, rows, limits | SAMPLING),
        "batch": partial(batch_seconds, flags, rows),
    }
    for slots in arguments.parallel:
        racers[f"batch --parallel {slots}"] = partial(batch_seconds, [*flags, "--parallel", str(slots)], rows)
    if arguments.stock:
        stock = prepare_stock(replace(launch, draft=None, context=DEFAULT_CONTEXT), REPORTER)
        for slots in arguments.stock_slots:
            command = [*stock.command(PLAIN), "-np", str(slots)]
            racers[f"stock -np {slots}"] = partial(server_seconds, command, True, slots, rows, limits | SAMPLING)

    turns: dict[str, list[float]] = {name: [] for name in racers}
    for _, (name, seconds) in itertools.product(range(arguments.turns), racers.items()):
        REPORTER.note(f"Timing: {name}")
        turns[name].append(len(rows) / seconds())
    speeds = {name: statistics.median(column) for name, column in turns.items()}

    print(f"{arguments.model}, {len(rows)} rows, {launch.threads} threads of {processor_name()}")
    for name, speed in speeds.items():
        print(f"  {name:24}{speed:8.3f} rows/s")
    print(f"The batch over the loop: {speeds['batch'] / speeds['loop']:.2f}x")
    if best := max((name for name in speeds if name.startswith("stock")), key=speeds.__getitem__, default=None):
        print(f"The batch over {best}: {speeds['batch'] / speeds[best]:.2f}x")


if __name__ == "__main__":
    main()
