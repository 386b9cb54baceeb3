"""Times a long prompt, and steps of 1, 4 and 8 tokens at its end, with either cache and in stock llama.cpp.

    python tools/bench/steps.py FOLDER [--depth N] [--rival ENGINE] [--no-stock]

FOLDER gets a twin of 3 layers with a small vocabulary. The servers take turns, and the times are their own.
"""

import argparse
import random
import statistics
from contextlib import ExitStack
from pathlib import Path

from twin import write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.measure.baseline import PLAIN, Stock
from dspark.runtime.measure.stats import Ratio
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import KvType, Launch, server_command
from dspark.runtime.server.process import run_server

LAYERS, VOCABULARY = 3, 4096
STEP_TURNS = 31
OURS = "Q8_0 cache"


def milliseconds(client: Client, kept: list[int], new: list[int]) -> float:
    body = {"prompt": kept + new, "n_predict": 1, "temperature": 0, "ignore_eos": True, "cache_prompt": bool(kept)}
    timings = client.call("/completion", body)["timings"]
    if timings["prompt_n"] != len(new):
        raise SystemExit(f"A server computed {timings['prompt_n']} tokens in place of {len(new)}.")
    return float(timings["prompt_ms"])


def report(title: str, clients: dict[str, Client], kept: list[int], turns: list[list[int]]) -> None:
    rows = [[milliseconds(client, kept, new) for client in clients.values()] for new in turns]
    times = dict(zip(clients, zip(*rows, strict=True), strict=True))
    print(title)
    for name, column in times.items():
        ratio = Ratio.of(column, times[OURS])
        interval = f" ({ratio.low:.2f} to {ratio.high:.2f})" if ratio.low else ""
        print(f"  {name:12}{statistics.median(column):9.1f} ms, {ratio.median:.2f}x the time{interval}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--prompts", type=int, default=3, help="how often the long prompt is timed")
    parser.add_argument("--rival", type=Path, help="also time the build of dspark's engine in this folder, with F16")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock llama.cpp, which takes longest")
    arguments = parser.parse_args()

    ours = write_twin(arguments.folder, False, LAYERS, VOCABULARY)[0]
    context, engine = arguments.depth + 256, build(reporter=REPORTER)
    builds = {OURS: (engine, KvType.q8_0), "F16 cache": (engine, KvType.f16)}
    builds |= {"rival": (arguments.rival, KvType.f16)} if arguments.rival else {}
    commands = {
        name: server_command(Launch("twin", ours, context=context, engine=folder, kv_type=cache))
        for name, (folder, cache) in builds.items()
    }
    if not arguments.no_stock:
        theirs = write_twin(arguments.folder, True, LAYERS, VOCABULARY)[0]
        commands["stock"] = Stock(build(True, REPORTER), theirs, None, False, context, None).command(PLAIN)

    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(run_server(command, is_stock=name == "stock")).client
            for name, command in commands.items()
        }
        prompt = random.Random(0).choices(range(1000, VOCABULARY), k=arguments.depth)
        report(f"A prompt of {len(prompt)}", clients, [], [prompt] * arguments.prompts)
        for length in (1, 4, 8):
            turns = [[100 * length + turn] * length for turn in range(STEP_TURNS)]
            report(f"A step of {length} after it", clients, prompt, turns)


if __name__ == "__main__":
    main()
