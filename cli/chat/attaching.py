"""Reads the files for a message, and refuses them all if they do not fit. No file is ever cut."""

import os
from collections.abc import Sequence
from pathlib import Path

from dspark.cli.chat.attachments import MAX_CHARACTERS_PER_TOKEN, Attachment, join_message
from dspark.cli.chat.conversation import well_formed
from dspark.cli.documents.errors import EmptyDocument
from dspark.cli.documents.finding import find_all
from dspark.cli.documents.reading import read_document
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.server.client import Client
from dspark.runtime.settings.layers import is_preset

REPLY_ROOM_TOKENS = 256
"""Files must leave this much of the context, or a quarter of a small one, for the question and its answer."""
REQUEST_CHARACTERS = 4 * 2**20
"""The server takes no more bytes than this in one request."""
COUNTED_CHARACTERS = REQUEST_CHARACTERS // 16
LISTED_FILES = 5
REMEDY = "Add fewer files or a part of one, or raise --ctx (in a chat: /set ctx N)."


def split_words(words: Sequence[str], files: Sequence[str], has_prompt: bool) -> tuple[list[str], list[str]]:
    """Tells MODEL and TEXT from the files among a command's words.

    A shell makes `-f *.py` into `-f a.py b.py c.py`, of which only the first belongs to the option.
    """
    others: list[str] = []
    matches: list[str] = []
    for word in words:
        is_mention = word in files and not has_prompt  # as in: Explain a.py -f a.py
        is_file = os.path.lexists(word) and not is_mention and (bool(others) or not _is_model(word))
        (matches if is_file else others).append(word)
    if matches and (others[2:] or (others[1:] and " " not in others[1])):
        raise DsparkError(
            f"It is not clear whether {matches[0]} is a file to read or a word of the message.",
            'Give the message in quotes, as -p "TEXT".',
        )
    return others, matches


def read_attachments(names: Sequence[str], context: int, are_matches: bool = False) -> list[Attachment]:
    """`context` is a bound in tokens. `are_matches` says that a shell made the names from a wildcard."""
    found, attachments = find_all(names, are_matches), []
    room = limit = min(context * MAX_CHARACTERS_PER_TOKEN, REQUEST_CHARACTERS)
    for path in found.files:
        try:
            text = read_document(path)
        except EmptyDocument:
            if len(found.files) == 1:
                raise
            found.left_out[path] = "empty"
            continue
        if (room := room - len(text)) < 0:
            largest = _largest([(str(path), path.stat().st_size) for path in found.files])
            sizes = ", ".join(f"{name} ({human_size(size)})" for name, size in largest)
            raise DsparkError(
                f"The files have over {limit} characters, which is more than the context can hold. Largest: {sizes}.",
                REMEDY,
            )
        attachments.append(Attachment(str(path).replace("\n", " "), text))
    if not attachments:
        raise DsparkError(f"There is nothing to read in {', '.join(names)}.", found.note or "")
    if found.note:
        REPORTER.note(found.note)
    return attachments


def sizes_if_fitting(
    files: Sequence[Attachment], earlier: Sequence[Attachment], system: str, client: Client, context: int
) -> list[int]:
    """In tokens. `earlier` are the files that the message has already."""
    room = context - min(REPLY_ROOM_TOKENS, context // 4) - _count_tokens(client, join_message(earlier, system))
    sizes = [_count_tokens(client, file.fenced()) for file in files]
    if sum(sizes) <= room:
        return sizes
    fit = f"{sum(sizes)} tokens, and the context of {context} has room for {max(room, 0)}"
    if len(files) == 1:
        raise DsparkError(f"{files[0].name} is too large: it has {fit}.", REMEDY)
    largest = _largest([(file.name, size) for file, size in zip(files, sizes, strict=True)])
    listed = ", ".join(f"{name} ({size} tokens)" for name, size in largest)
    raise DsparkError(f"The {len(files)} files have {fit}. Largest: {listed}.", REMEDY)


def _is_model(word: str) -> bool:
    lock, path = load_lockfile(), Path(word)
    if word.lower() in (*lock.pairs, *lock.checkpoints) or is_preset(word):
        return True
    if path.is_dir():
        return any(path.glob("*.safetensors")) or any(path.glob("*.gguf"))
    if path.suffix.lower() in (".gguf", ".safetensors") or not path.is_file():
        return path.is_file()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"  # Ollama's and the Hub's caches give a model no suffix


def _count_tokens(client: Client, text: str) -> int:
    """In pieces, so that a text that is too large for one request still gets its size."""
    pieces = (text[start : start + COUNTED_CHARACTERS] for start in range(0, len(text), COUNTED_CHARACTERS))
    requests = ({"content": well_formed(piece), "parse_special": False} for piece in pieces)
    return sum(len(client.call("/tokenize", request)["tokens"]) for request in requests)


def _largest(sizes: list[tuple[str, int]]) -> list[tuple[str, int]]:
    return sorted(sizes, key=lambda entry: -entry[1])[:LISTED_FILES]
