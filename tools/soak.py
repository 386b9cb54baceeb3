"""Sends a server mixed requests from several clients, some of which hang up, and watches its replies and memory."""

import argparse
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.settings import RunSettings
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import server_command
from dspark.runtime.server.process import run_server

CHAT = "/v1/chat/completions"
KINDS = ("whole", "stream", "anthropic", "schema", "long", "hang up")
WORDS = "maple river tiger lemon piano cloud amber falcon velvet cactus harbor pepper".split()  # noqa: SIM905
MAX_GROWTH = 1.05


def question(kind: str, word: str) -> dict[str, Any]:
    system = f"The password is {word}. " * (40 if kind == "long" else 1)
    messages = [{"role": "user", "content": f'{system}Repeat the word "{word}" in a sentence.'}]
    request: dict[str, Any] = {"messages": messages, "max_tokens": 12, "temperature": 0}
    if kind == "schema":
        schema = {"properties": {"word": {"type": "string"}}, "required": ["word"]}
        request["response_format"] = {"type": "json_object", "schema": schema}
    return request


def ask(client: Client, kind: str, word: str) -> str:
    request = question(kind, word)
    if kind == "anthropic":
        return "".join(block["text"] for block in client.call("/v1/messages", request)["content"])
    if kind == "hang up":
        with closing(client.stream(CHAT, request | {"max_tokens": 500, "ignore_eos": True})) as chunks:
            next(chunks)
            return ""
    if kind == "stream":
        deltas = (choice["delta"] for chunk in client.stream(CHAT, request) for choice in chunk["choices"])
        return "".join(delta.get("content") or "" for delta in deltas)
    return str(client.call(CHAT, request)["choices"][0]["message"]["content"])


def soak(client: Client, process: psutil.Process, n_requests: int, n_clients: int) -> bool:
    chosen = random.Random(0)
    plan = [(chosen.choice(KINDS), chosen.choice(WORDS)) for _ in range(n_requests)]
    alone = {case: ask(client, *case) for case in sorted(set(plan))}

    def attempt(case: tuple[str, str]) -> tuple[str, int]:
        try:
            reply = ask(client, *case)
        except DsparkError as error:
            print(error)
            return "failed", process.memory_info().rss
        # Beside other requests a reply may part at a near-tie, but not for another request's word.
        foreign = set(re.findall("|".join(WORDS), reply)) - set(re.findall("|".join(WORDS), alone[case])) - {case[1]}
        return "mixed" if foreign else "as alone" if reply == alone[case] else "reworded", process.memory_info().rss

    began = time.monotonic()
    with ThreadPoolExecutor(n_clients) as pool:
        outcomes, memory = zip(*pool.map(attempt, plan), strict=True)
    quarters = [statistics.median(memory[i * n_requests // 4 : (i + 1) * n_requests // 4]) for i in range(4)]

    hang_ups = sum(kind == "hang up" for kind, _ in plan)
    print(f"{n_requests} requests from {n_clients} clients in {time.monotonic() - began:.0f} s, {hang_ups} hanging up")
    print(", ".join(f"{outcomes.count(name)} {name}" for name in ("as alone", "reworded", "mixed", "failed")))
    print("Resident memory by quarter:", ", ".join(f"{size / 1e6:.0f} MB" for size in quarters))
    return not {"mixed", "failed"} & set(outcomes) and quarters[3] < MAX_GROWTH * quarters[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    arguments = parser.parse_args()

    launch = prepare(RunSettings(arguments.model, parallel=2), REPORTER)
    with tempfile.TemporaryDirectory() as scratch:
        launch = replace(launch, prompt_cache=Path(scratch))
        with run_server(server_command(launch)) as server:
            passed = soak(server.client, psutil.Process(server.process.pid), arguments.requests, arguments.clients)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
