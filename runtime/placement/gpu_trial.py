"""Runs a model on a GPU and on the CPU, and compares their numbers and their speed."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.server import arguments
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.memory import FLAGS_THAT_SPARE_A_GPU
from dspark.runtime.server.process import run_server

GPU_SECONDS = 90
"""To load a model, or to answer one request. The first ones also compile the kernels."""
BATCHES = (1, 8, 32, 64)
"""Each takes another kernel: a plain step, verification, a short prompt and a long one."""
REPLY_TOKENS = 16
LISTED, COMPARED = 100, 10
TOLERANCE = 0.5
"""In nats. A sum in another order moves a log-probability by hundredths, and a broken kernel by several."""
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the wind and the weather into "
    "a ledger. On the ninth of March he counted three ships, and noted that the last of them carried no lamp. "
)

Distribution = dict[int, float]
"""The log-probabilities of the likeliest tokens, the likeliest first."""


@dataclass(frozen=True)
class Sample:
    after_batches: list[Distribution]
    reply: list[tuple[int, Distribution]]
    """Greedy tokens from rounds with the draft, each with the distribution that it came from."""
    seconds: float
    """For the longest prompt and a reply."""


def gpu_split(launch: Launch) -> tuple[str, ...]:
    """The user's arguments that keep a part of the model off the GPU."""
    return tuple(arguments.keeping(launch.extra, FLAGS_THAT_SPARE_A_GPU.__contains__))


def trial_launch(launch: Launch) -> Launch:
    """Small, and with rounds of a fixed length, so that both sides do the same work."""
    return replace(
        launch,
        context=256,
        draft_length="3",
        lookup=False,
        parallel=1,
        extra=gpu_split(launch) if launch.gpu else (),
        prompt_cache=None,
        idle_seconds=None,
    )


def sample(launch: Launch) -> Sample:
    deadline = GPU_SECONDS if launch.gpu else None
    with run_server(server_command(trial_launch(launch)), start_seconds=deadline) as server:
        client = replace(server.client, timeout=deadline)
        prompt = client.call("/tokenize", {"content": 2 * TEXT, "add_special": True})["tokens"][: BATCHES[-1]]
        after_batches = [_scored_reply(client, prompt[:size], 1)[0][1] for size in BATCHES]
        reply = _scored_reply(client, prompt, REPLY_TOKENS)
        return Sample(after_batches, reply, min(_seconds(client, prompt) for _ in range(2)))


def _complete(client: Client, prompt: Sequence[int], tokens: int, **fields: Any) -> Any:
    greedy = {"temperature": 0, "cache_prompt": False}
    return client.call("/completion", {"prompt": prompt, "n_predict": tokens} | greedy | fields)


def _scored_reply(client: Client, prompt: Sequence[int], tokens: int) -> list[tuple[int, Distribution]]:
    # ASCII, as the server lists no probabilities for a part of a character. It writes NaN as null.
    found = _complete(client, prompt, tokens, n_probs=LISTED, grammar="root ::= [ -~]{256}")
    if not (steps := found.get("completion_probabilities")):
        raise DsparkError("The engine gave no probabilities.", "Update the GPU's driver.")
    return [
        (
            step["id"],
            {top["id"]: math.nan if top["logprob"] is None else top["logprob"] for top in step["top_logprobs"]},
        )
        for step in steps
    ]


def _seconds(client: Client, prompt: Sequence[int]) -> float:
    began = time.perf_counter()
    _complete(client, prompt, REPLY_TOKENS, ignore_eos=True)
    return time.perf_counter() - began


def distance(reference: Distribution, other: Distribution) -> float:
    """The mean difference over the reference's leading tokens, weighted by their probability."""
    leading = list(reference.items())[:COMPARED]
    unlisted = min(other.values(), default=0.0) - 2 * TOLERANCE
    weighted = sum(math.exp(value) * abs(value - other.get(token, unlisted)) for token, value in leading)
    return weighted / sum(math.exp(value) for _, value in leading)


def disagreement(cpu: Sample, gpu: Sample) -> str | None:
    """Where the GPU's numbers first differ from the CPU's."""
    places = [f"in a batch of {size}" for size in BATCHES]
    pairs = list(zip(places, cpu.after_batches, gpu.after_batches, strict=True))
    for (cpu_token, expected), (gpu_token, found) in zip(cpu.reply, gpu.reply, strict=False):
        pairs.append(("in a reply", expected, found))
        if cpu_token != gpu_token:  # a near tie, after which the texts differ
            break
    return next((place for place, expected, found in pairs if not distance(expected, found) <= TOLERANCE), None)
