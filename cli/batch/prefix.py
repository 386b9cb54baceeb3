"""Computes what all rows' prompts start with once, and copies its state to the server's other slots."""

from pathlib import Path

from dspark.cli.batch.answers import Question
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import Client, ContextFull, Disconnected, Summary

FEWEST_TOKENS = 8
"""Fewer are computed as soon as copied."""
STATE_FILE = "prefix"


def share_prefix(client: Client, question: Question, prefix: str, slots: int, context: int, folder: Path) -> None:
    """`folder` is the server's --slot-save-path. A fault that every row would have, as in a schema, shows here."""
    try:
        events = list(client.chat(question.request(prefix or ".") | {"id_slot": 0, "max_tokens": 1}))
    except ContextFull as error:
        raise DsparkError(
            f"Without any row, the prompt has {error.tokens} tokens, and the context holds {error.context}.",
            "Shorten the template or the system prompt, or raise --ctx.",
        ) from error
    tokens = next(event.prompt_tokens for event in events if isinstance(event, Summary))
    if tokens < FEWEST_TOKENS or slots == 1:
        return
    try:
        client.call("/slots/0?action=save", {"filename": STATE_FILE})
        for slot in range(1, min(slots, context // (tokens + 1))):  # no more could run together
            client.call(f"/slots/{slot}?action=restore", {"filename": STATE_FILE})
    except Disconnected:
        raise
    except DsparkError:
        pass  # as when the temporary folder is full; a slot without a copy computes the prefix itself
    finally:
        (folder / STATE_FILE).unlink(missing_ok=True)
