"""Races dspark against stock llama.cpp on the twin, which gives the README's figures.

    python tools/bench/speed.py FOLDER [--json docs/speed.json] [--rival ENGINE]

FOLDER gets 8 GB of twins. The servers take turns, at the default sampling, and acceptance is simulated.
"""

import argparse
import json
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from twin import TARGET, VENDOR_RATES, write_bf16_draft, write_q4_k_m_twin, write_twin
from warm_chat import DSPARK, seconds_to_output

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.host.cpu import default_threads, processor_name
from dspark.runtime.host.memory import memory_bandwidth
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.measure.baseline import PLAIN, Stock, StockSetting
from dspark.runtime.measure.prompts import Prompt, Question
from dspark.runtime.measure.stats import Ratio, tokens_per_round
from dspark.runtime.measure.timing import first_token, prompt_speed, timed_reply
from dspark.runtime.models.store import portable_gguf
from dspark.runtime.server.arguments import RATES
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import DEFAULT_CONTEXT, KvType, Launch, server_command
from dspark.runtime.server.process import run_server
from dspark.runtime.settings.run import RunSettings

# By tokens a round: the vendor's figures at temperatures 1 and 0, and sampled prose. Their spread is our guess.
ACCEPTANCE = {
    "4.05": "0.78,0.60,0.47,0.38,0.32,0.27,0.23",
    "5.52": VENDOR_RATES,
    "2.15": "0.55,0.29,0.15,0.08,0.04,0.02,0.02",
}
STOCK_DRAFT = StockSetting("draft-dspark", 3)
STOCK_PLAIN = ("stock Q4_0", "stock Q4_K_M")
VENDORS_PAIR = "Q4_K_M with a BF16 GGUF draft at 4.05"
PORTABLE = "stock, our portable file"
READERS = (*STOCK_PLAIN, PORTABLE, VENDORS_PAIR, "draft at 4.05", "rival, draft at 4.05")
PROMPT_TOKENS = 256
GREETING = Prompt("chat", [{"role": "user", "content": "Hi"}])


def compared(speeds: dict[str, list[float]], baselines: Sequence[str]) -> dict[str, Any]:
    """Each column over the faster of the baselines."""
    base = max(baselines, key=lambda name: statistics.median(speeds[name]))
    rows = {
        name: {"median": statistics.median(column), "ratio": asdict(Ratio.of(column, speeds[base])), "turns": column}
        for name, column in speeds.items()
    }
    return {"baseline": base, "rows": rows}


def race(clients: dict[str, Client], turns: int, tokens: int) -> dict[str, Any]:
    for client in clients.values():
        first_token(client, GREETING.messages)
    replies = [
        [timed_reply(client, Question(GREETING, 1, seed), tokens, ignore_eos=True) for client in clients.values()]
        for seed in range(1, turns + 1)
    ]
    columns = dict(zip(clients, zip(*replies, strict=True), strict=True))
    result = compared({name: [reply.speed for reply in column] for name, column in columns.items()}, STOCK_PLAIN)
    for name, column in columns.items():
        result["rows"][name]["tokens_per_round"] = tokens_per_round(column)
    return result


def by_turns(turns: int, measures: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    rows = [[measure() for measure in measures.values()] for _ in range(turns)]
    return {name: list(column) for name, column in zip(measures, zip(*rows, strict=True), strict=True)}


def stock_start(command: Sequence[str]) -> float:
    began = time.perf_counter()
    with run_server(command, is_stock=True) as server:
        first_token(server.client, GREETING.messages)
        return 1 / (time.perf_counter() - began)


def chat_start(target: Path, draft: Path) -> float:
    """The whole command, from Python's start to its first output. The prompt is new, so none of it is on disk."""
    command = [*DSPARK, "chat", str(target), "--draft", str(draft), "--max-tokens", "1", "-p", secrets.token_hex(1)]
    return 1 / seconds_to_output(command)


def use_home(home: Path | str, engine: Path) -> None:
    os.environ.update(DSPARK_HOME=str(home), DSPARK_ENGINE=str(engine), DSPARK_CONFIG=os.devnull)


def vendors_pair(folder: Path, layers: int, plain: Launch) -> Launch:
    """Q4_K_M and a BF16 GGUF draft, prepared as for any command. The draft's 4-bit form is kept under FOLDER."""
    use_home(folder / "home", plain.engine)
    target, draft = str(write_q4_k_m_twin(folder, layers)), str(write_bf16_draft(folder, layers))
    prepared = unplaced_launch(RunSettings(target, draft=draft), REPORTER)
    return replace(plain, target=prepared.target, draft=prepared.draft, extra=(RATES, ACCEPTANCE["4.05"]))


@contextmanager
def no_stored_costs(engine: Path) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home:
        use_home(home, engine)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", type=Path, help="write the results here too")
    parser.add_argument("--rival", type=Path, help="also time the build of dspark's engine in this folder, with F16")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--layers", type=int, default=TARGET.layers)
    arguments = parser.parse_args()
    folder, layers, turns = arguments.folder, arguments.layers, arguments.turns

    target, draft = write_twin(folder, False, layers)
    plain = Launch("twin", target, engine=build(reporter=REPORTER), kv_type=KvType.q8_0)
    stock = Stock(build(True, REPORTER), *write_twin(folder, True, layers), False, DEFAULT_CONTEXT, default_threads())
    commands = {
        "stock Q4_0": stock.command(PLAIN),
        "stock Q4_K_M": replace(stock, target=write_q4_k_m_twin(folder, layers)).command(PLAIN),
        "stock, draft at 4.05": replace(stock, extra=(RATES, ACCEPTANCE["4.05"])).command(STOCK_DRAFT),
    }
    vendors = vendors_pair(folder, layers, plain)
    commands[PORTABLE] = replace(stock, target=portable_gguf(target, REPORTER)).command(PLAIN)
    results: dict[str, Any] = {}
    with no_stored_costs(plain.engine):
        commands["no draft"] = server_command(plain)
        for name, rates in ACCEPTANCE.items():
            commands[f"draft at {name}"] = server_command(replace(plain, draft=draft, extra=(RATES, rates)))
        always = replace(plain, draft=draft, draft_length="7", extra=(RATES, ",".join("1" * 7)))
        commands["every token accepted"] = server_command(always)
        commands[VENDORS_PAIR] = server_command(vendors)
        if arguments.rival:
            rival = replace(plain, engine=arguments.rival.absolute(), kv_type=KvType.f16)
            drafted = replace(rival, draft=draft, extra=(RATES, ACCEPTANCE["4.05"]))
            commands |= {"rival, no draft": server_command(rival), "rival, draft at 4.05": server_command(drafted)}

        with ExitStack() as stack:
            clients = {
                name: stack.enter_context(run_server(command, is_stock=name.startswith("stock"))).client
                for name, command in commands.items()
            }
            results["writing, tokens/s"] = race(clients, turns, arguments.tokens)
            speeds = {
                name: results["writing, tokens/s"]["rows"][name]["turns"] for name in ("draft at 4.05", VENDORS_PAIR)
            }
            results["writing from the vendor's kind of files, tokens/s"] = compared(speeds, ["draft at 4.05"])
            readers = {name: partial(prompt_speed, clients[name], PROMPT_TOKENS) for name in READERS if name in clients}
            results["reading, tokens/s"] = compared(by_turns(turns, readers), STOCK_PLAIN)

        starts = {
            "stock with its draft": partial(stock_start, stock.command(STOCK_DRAFT)),
            "dspark chat": partial(chat_start, target, draft),
        }
        results["launch to first token, 1/s"] = compared(by_turns(turns, starts), ["stock with its draft"])

    threads = default_threads()
    machine = {"processor": processor_name(), "threads": threads, "memory_gb_per_s": memory_bandwidth(threads) / 1e9}
    print(machine)
    for title, result in results.items():
        print(f"{title}, over {result['baseline']}")
        for name, row in result["rows"].items():
            print(f"  {name:40}{row['median']:8.2f}{row['ratio']['median']:6.2f}x")
    if arguments.json:
        report = {"version": 1, "machine": machine, "layers": layers, "tokens": arguments.tokens, "results": results}
        rounded = json.loads(json.dumps(report), parse_float=lambda number: round(float(number), 3))
        arguments.json.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
