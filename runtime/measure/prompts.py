"""The prompts of a benchmark, and the order that they are asked in."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.measure.prompt_files import Message, read_records
from dspark.runtime.schemas import response_format

SHIPPED_PROMPTS = Path(__file__).with_name("data") / "prompts.jsonl"
TEMPERATURES = (0, 1)
ENOUGH_PROMPTS = 12


@dataclass(frozen=True)
class Prompt:
    kind: str
    messages: list[Message]
    schema: dict[str, Any] | None = None
    tools: list[Any] | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """Its part of a request."""
        rules = {} if self.schema is None else {"response_format": response_format(self.schema)}
        return {"messages": self.messages} | rules | ({"tools": self.tools} if self.tools else {})


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    temperature: int
    seed: int


def load_prompts(path: Path | None) -> list[Prompt]:
    """The prompts with their kinds alternating, so that a run which ends early has still seen each kind."""
    by_kind: dict[str, list[Prompt]] = {}
    for record in read_records(path or SHIPPED_PROMPTS, "prompts"):
        by_kind.setdefault(record.kind, []).append(Prompt(record.kind, record.messages, record.schema, record.tools))
    return [prompt for row in itertools.zip_longest(*by_kind.values()) for prompt in row if prompt]


def questions(prompts: Sequence[Prompt]) -> list[Question]:
    """Each prompt at each temperature. A short list is repeated, so that the results have a spread."""
    pairs = itertools.product([*prompts] * math.ceil(ENOUGH_PROMPTS / len(prompts)), TEMPERATURES)
    # Simulated acceptance follows the seed, so one seed for all would repeat one run of luck.
    return [Question(prompt, temperature, seed) for seed, (prompt, temperature) in enumerate(pairs, 1)]


def long_text(words: int) -> str:
    """A text of this many words from the shipped English prompts. It has at least as many tokens."""
    texts = [prompt.messages[-1]["content"] for prompt in load_prompts(None)]
    return " ".join(itertools.islice(itertools.cycle(" ".join(filter(str.isascii, texts)).split()), words))
