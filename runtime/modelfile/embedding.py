"""Whether a model gives embeddings, and how it reads a text."""

from enum import Enum, auto

from dspark.runtime.modelfile.header import Header

MEAN, FIRST_TOKEN, LAST_TOKEN = POOLINGS = 1, 2, 3
EMBEDDING_CONTEXT = 8192
"""The most that --ctx auto takes. The buffers for a text that is read at once grow with it."""


class Embedding(Enum):
    at_once = auto()
    """A text must fit in one batch."""
    in_batches = auto()


def embedding_of(header: Header) -> Embedding | None:
    """None for a chat model. The engine tells the two apart by the same field."""
    if (pooling := header.model_field("pooling_type")) not in POOLINGS:
        return None
    is_causal = header.model_field("attention.causal") is not False
    return Embedding.in_batches if is_causal and pooling == LAST_TOKEN else Embedding.at_once
