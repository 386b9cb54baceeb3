"""Refuses llama-server's flags for pooling where they would make a model give zeros, or the wrong vectors."""

import os
from collections.abc import Sequence

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.embedding import Embedding
from dspark.runtime.server import arguments
from dspark.runtime.server.command import Launch

RERANKING_FLAGS = ("--reranking", "--rerank")
RERANKING_VARIABLE, POOLING_VARIABLE = "LLAMA_ARG_RERANKING", "LLAMA_ARG_POOLING"


def _asked_poolings(extra: Sequence[str]) -> dict[str, str]:
    """Each pooling by the words that ask for it."""
    asked = {}
    for flag, *values in arguments.grouped(extra):
        if flag in RERANKING_FLAGS:
            asked[flag] = "rank"
        elif flag == "--pooling" and values:
            asked[f"{flag} {values[0]}"] = values[0]
    if pooling := os.environ.get(POOLING_VARIABLE):
        asked[f"{POOLING_VARIABLE}={pooling}"] = pooling
    if os.environ.get(RERANKING_VARIABLE, "").lower() in ("1", "on", "true", "enabled"):
        asked[RERANKING_VARIABLE] = "rank"
    return asked


def check_pooling(launches: Sequence[Launch]) -> None:
    """A server's flags apply to all its models. One model alone may be told how to pool, as some files do not say."""
    for words, pooling in _asked_poolings(launches[0].extra).items():
        for launch in launches:
            is_reranker = launch.embedding == Embedding.reranker
            if pooling == "rank" and not is_reranker:
                raise DsparkError(
                    f"{words} would spoil the answers of {launch.name}, which is not a reranker.",
                    "Leave it out. A reranker needs no flag: dspark serve MODEL mmarco-reranker",
                )
            if pooling != "rank" and is_reranker:
                raise DsparkError(f"{words} would spoil the scores of the reranker {launch.name}.", "Leave it out.")
            if pooling != "rank" and len(launches) > 1:
                raise DsparkError(
                    f"{words} would replace the pooling of every model of this server.",
                    "Leave it out, or serve the model that needs it on a port of its own.",
                )
