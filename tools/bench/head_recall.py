"""How often the sketch of a model's head lists its best token, on its own hidden states. See docs/measurements.md.

    python tools/bench/head_recall.py MODEL [--prompts FILE] [--tokens N] [--states FILE.npz]

The model samples a reply to each of `dspark bench`'s prompts, and every position of the replies counts. "Mass" is the
share of the model's probability that the list holds, which is what a sampled draft depends on.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dspark.convert import sketch
from dspark.convert.blocks import Floats
from dspark.convert.draft import Target
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.measure.prompts import Prompt, load_prompts
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

AT_ONCE = 10
CANDIDATES = (128, 385, 1024)
"""The engine takes 1,024. Of SmolLM2's vocabulary, 385 is the share that those are of MiniCPM5's."""


def reply_to(client: Client, prompt: Prompt, tokens: int) -> tuple[list[int], list[int]]:
    text = client.call("/apply-template", {"messages": prompt.messages})["prompt"]
    asked = client.call("/tokenize", {"content": text, "add_special": True})["tokens"]
    body = {"prompt": asked, "n_predict": tokens, "temperature": 1, "seed": 1, "return_tokens": True}
    return asked, client.call("/completion", body)["tokens"]


def hidden_states(model: Path, prompts: list[Prompt], tokens: int) -> dict[str, Floats]:
    """By kind of prompt: the states from which each token of the replies was chosen."""
    launch = Launch("model", model, parallel=AT_ONCE, engine=build())
    with run_server(server_command(launch)) as server, ThreadPoolExecutor(AT_ONCE) as pool:
        replies = list(pool.map(lambda prompt: reply_to(server.client, prompt, tokens), prompts))

    states: dict[str, list[Floats]] = {}
    launch = Launch("model", model, extra=("--embeddings", "--pooling", "none"), engine=build())
    with run_server(server_command(launch)) as server:
        for prompt, (asked, reply) in zip(prompts, replies, strict=True):
            (found,) = server.client.call("/embeddings", {"input": asked + reply[:-1], "embd_normalize": -1})
            states.setdefault(prompt.kind, []).append(np.array(found["embedding"][-len(reply) :], np.float32))
    return {kind: np.vstack(parts) for kind, parts in states.items()}


def recall(logits: Floats, estimates: Floats) -> str:
    chances = np.exp(logits - logits.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    order, cells = np.argsort(-estimates, 1), []
    for count in CANDIDATES:
        listed = order[:, :count]
        has_best = (listed == logits.argmax(1)[:, None]).any(1)
        mass = np.take_along_axis(chances, listed, 1).sum(1)
        cells.append(f"{count}: best {has_best.mean():.1%}, mass {mass.mean():.1%}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name, a repository, a folder or a GGUF file")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--states", type=Path, help="keeps the hidden states between runs")
    arguments = parser.parse_args()

    model = stored_gguf(find_model(arguments.model).source)
    if arguments.states and arguments.states.exists():
        states = dict(np.load(arguments.states))
    else:
        states = hidden_states(model, load_prompts(arguments.prompts), arguments.tokens)
        if arguments.states:
            np.savez(arguments.states, allow_pickle=False, **states)

    head = Target.open(model, REPORTER).head
    assert head
    vocabulary, made = head.shape[0], sketch.HeadSketch(head)
    blocks, weights = made.blocks(0, -(-vocabulary // sketch.BLOCK_TOKENS)), head.values(slice(0, vocabulary))
    for kind, hidden in states.items():
        estimates = sketch.estimate(blocks, made.basis(), hidden)[:, :vocabulary]
        print(f"{kind:8} {len(hidden):5} positions | {recall(hidden @ weights.T, estimates)}", flush=True)


if __name__ == "__main__":
    main()
