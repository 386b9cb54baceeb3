"""Single requests, timed by the client's clock, so that every engine is measured alike."""

import http.client
import re
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from dspark.runtime.measure.prompt_files import Message
from dspark.runtime.measure.prompts import Question, long_text
from dspark.runtime.server.client import Client, Disconnected

CHAT = "/v1/chat/completions"
SETTINGS = {
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0,
    "repeat_penalty": 1.0,
    "chat_template_kwargs": {"enable_thinking": False},
}
"""Sent with each request, because stock's defaults differ from ours."""
FEWEST_TOKENS = 4


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    wait: float
    """Seconds to the first token."""
    seconds: float
    """From the first token to the last."""
    prompt_tokens: int = 0
    """Those that were computed, and not reused."""
    accepted: int = 0
    draft_rounds: int = 0
    accepted_by_position: tuple[int, ...] = ()

    @property
    def is_timed(self) -> bool:
        """A very short reply says nothing about speed."""
        return self.tokens >= FEWEST_TOKENS and self.seconds > 0

    @property
    def speed(self) -> float:
        return (self.tokens - 1) / self.seconds

    @property
    def rounds(self) -> int:
        """Steps of the target after the first token. Each gives a token of its own, beside those that it accepts."""
        return max(1, self.tokens - 1 - self.accepted)


def timed_reply(client: Client, question: Question, tokens: int, **fields: Any) -> Reply:
    body = SETTINGS | question.prompt.fields | {"temperature": question.temperature}
    # With the cache, the engine would draft a prompt that is asked again from its earlier reply.
    body |= {"seed": question.seed, "max_tokens": tokens, "cache_prompt": False} | fields
    rounds_before, accepted_before = _draft_counters(client)

    text, first, timings = "", None, dict[str, Any]()
    began = time.perf_counter()
    for chunk in client.stream(CHAT, body):
        text += "".join(map(text_of, chunk.get("choices", [])))
        if first is None and chunk.get("choices"):  # it comes with the first token, even one that has no text
            first = time.perf_counter()
        timings = chunk.get("timings", timings)
    ended = time.perf_counter()

    rounds, accepted = _draft_counters(client)
    return Reply(
        text,
        timings.get("predicted_n", 0),
        (first or ended) - began,
        ended - (first or ended),
        timings.get("prompt_n", 0),
        timings.get("draft_n_accepted", 0),
        rounds - rounds_before,
        tuple(count - accepted_before.get(position, 0) for position, count in sorted(accepted.items())),
    )


def text_of(choice: dict[str, Any]) -> str:
    """All that a streamed choice adds to a reply: thinking, the answer, and the names and arguments of calls."""
    delta = choice.get("delta") or {}
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [delta.get("reasoning_content") or delta.get("reasoning"), delta.get("content")]
    parts += [call.get(key) for call in calls for key in ("name", "arguments")]
    return "".join(map(str, filter(None, parts)))


def first_token(client: Client, messages: list[Message]) -> tuple[float, dict[str, Any]]:
    """The seconds until a reply of one token, and the server's `timings` of it."""
    began = time.perf_counter()
    reply = client.call(CHAT, SETTINGS | {"messages": messages, "max_tokens": 1, "temperature": 0})
    return time.perf_counter() - began, reply["timings"]


def prompt_speed(client: Client, tokens: int) -> float:
    """Tokens per second through a prompt of which nothing is reused."""
    body = {"prompt": filler_tokens(client, tokens), "n_predict": 1, "temperature": 0, "cache_prompt": False}
    began = time.perf_counter()
    computed = client.call("/completion", body)["timings"]["prompt_n"]
    return float(computed / (time.perf_counter() - began))


def filler_tokens(client: Client, count: int) -> list[int]:
    return list(client.call("/tokenize", {"content": long_text(count)})["tokens"][:count])


def _draft_counters(client: Client) -> tuple[int, dict[int, int]]:
    """Since the server started: the rounds that had a draft, and the tokens accepted at each position."""
    with closing(http.client.HTTPConnection(client.host, client.port)) as connection:
        try:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {client.key}"})
            metrics = connection.getresponse().read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise Disconnected("The engine stopped answering.", "Run the command again.") from error
    rounds = re.search(r"^llamacpp:spec_decode_num_drafts_total (\S+)", metrics, re.MULTILINE)
    accepted = re.findall(r'accepted_tokens_per_pos_total\{position="(\d+)"\} (\d+)', metrics)
    return round(float(rounds[1])) if rounds else 0, {int(position): int(count) for position, count in accepted}
