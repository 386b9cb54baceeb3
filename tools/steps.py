"""Times single steps and prompts on the patched engine. docs/measurements.md has the results.

    python tools/steps.py TARGET.gguf DRAFT.gguf [--depth N] [--stock STOCK-TARGET.gguf]

The servers take turns. Step times are the scheduler's own records, read after each reply.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dspark.runtime.engine.build import build, server_path
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import LOOPBACK, claim_port

TURNS, PROMPT_TOKENS = 9, 256
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(command: list[str]) -> Iterator[Client]:
    """`run_server` would pass a flag that stock lacks."""
    client = Client(LOOPBACK, claim_port(LOOPBACK, 0))
    with subprocess.Popen([*command, "--port", str(client.port)], stderr=subprocess.DEVNULL) as process:
        try:
            while not client.is_ready():
                if process.poll() is not None:
                    raise SystemExit(f"This failed: {' '.join(command)}")
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def complete(client: Client, prompt: list[int], tokens: int) -> Any:
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    with DIRECT.open(f"{client.url}/completion", json.dumps(body).encode()) as reply:
        return json.load(reply)


def recorded(costs: Path, length: int) -> float:
    """Milliseconds at the greatest depth. The draft has the length -1."""
    rows = [line.split() for line in costs.read_text().splitlines()[1:]]
    return 1000 * float([row for row in rows if int(row[2]) == length][-1][4])


def report(title: str, pairs: list[tuple[float, float]]) -> None:
    first, second = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"{title}: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}); {first:.0f} and {second:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--depth", type=int, default=32)
    parser.add_argument("--stock", type=Path, help="also time prompts against stock llama.cpp with this file")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        costs = {length: Path(scratch, str(length)) for length in (0, 7)}
        ours = {}
        for length, file in costs.items():
            launch = Launch(
                "model",
                arguments.target,
                arguments.draft,
                str(length),
                extra=("--draft-costs", str(file)),
                engine=build(),
            )
            ours[length] = stack.enter_context(serving(server_command(launch)))

        steps, drafts = [], []
        for _ in range(TURNS):
            for client in ours.values():
                complete(client, [100] * arguments.depth, 24)
                time.sleep(0.1)  # the costs are saved after the reply
            steps.append((recorded(costs[7], 7), recorded(costs[0], 0)))
            drafts.append((recorded(costs[7], -1), recorded(costs[7], 7)))
        report("Step of 8 tokens over step of 1", steps)
        report("Drafting 7 tokens over step of 8", drafts)

        if arguments.stock:
            stock = stack.enter_context(
                serving([str(server_path(build(stock=True))), "-m", str(arguments.stock), "-c", "8192"])
            )
            prompts = (random.Random(turn).choices(range(100, 1000), k=PROMPT_TOKENS) for turn in range(TURNS))
            times = [
                [complete(client, prompt, 1)["timings"]["prompt_ms"] for client in (stock, ours[7])]
                for prompt in prompts
            ]
            report(f"Prompt of {PROMPT_TOKENS} tokens, stock over ours", [(theirs, mine) for theirs, mine in times])


if __name__ == "__main__":
    main()
