"""Whether a model gives embeddings or ranks texts, and how it reads a text."""

from enum import Enum, auto

from dspark.runtime.modelfile.header import Header

MEAN, FIRST_TOKEN, LAST_TOKEN = POOLINGS = 1, 2, 3
RANK = 4
SCORING_TENSORS = ("cls.weight", "cls.output.weight")
"""Other converters' rerankers often name no pooling, and are known by these."""
EMBEDDING_CONTEXT = 8192
"""The most that --ctx auto takes. The buffers for a text that is read at once grow with it."""


class Embedding(Enum):
    at_once = auto()
    """A text must fit in one batch."""
    in_batches = auto()
    reranker = auto()
    """It gives a score for a query and a text, which it reads at once."""


def embedding_of(header: Header) -> Embedding | None:
    """None for a chat model. The engine tells the kinds apart by the same field."""
    pooling, is_causal = header.model_field("pooling_type"), header.model_field("attention.causal") is not False
    if pooling in POOLINGS:
        return Embedding.in_batches if is_causal and pooling == LAST_TOKEN else Embedding.at_once
    has_scoring_head = not is_causal and any(name in header.tensors for name in SCORING_TENSORS)
    return Embedding.reranker if pooling == RANK or has_scoring_head else None
