"""Reads the text and JSON Lines files that users write."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text

RECORD_VERSION = 2
"""Version 2 adds a prompt's `schema` and `tools`."""
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
PROMPT_KEYS = ("prompt", "question", "text", "turns")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```).*)*")
"""What may stand between JSON values: spaces, commas, comments, code fences and byte-order marks."""

Message = dict[str, Any]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Record:
    place: str
    """The file and line, for messages."""
    fields: dict[str, Any]

    def wrong(self, problem: str, remedy: str) -> DsparkError:
        return DsparkError(f"{self.place}: {problem}.", remedy)

    @property
    def kind(self) -> str:
        kind = str(self.fields.get("kind") or self.fields.get("category") or "")
        return "".join(filter(str.isprintable, " ".join(kind.lower().split()))) or "own"

    @property
    def version(self) -> str:
        return str(self.fields.get("dspark_version", 1))

    @property
    def schema(self) -> dict[str, Any] | None:
        return self._added("schema", dict, "a JSON Schema")

    @property
    def tools(self) -> list[Any] | None:
        return self._added("tools", list, "a list of tools in OpenAI's form")

    def _added(self, key: str, kind: type[Value], wanted: str) -> Value | None:
        """In a file of version 1 the key may mean something else, as the schema of a database does."""
        value = self.fields.get(key)
        if value is not None and not isinstance(value, kind) and self.version != "1":
            raise self.wrong(f'"{key}" is not {wanted}', "Write it as JSON, and not as text in quotes.")
        return value if isinstance(value, kind) else None

    @property
    def messages(self) -> list[Message]:
        if (given := self.fields.get("messages")) is not None:
            if not isinstance(given, list) or not all(isinstance(m, dict) and "role" in m for m in given):
                raise self.wrong('"messages" is not a list of messages', 'Give each a "role" and a "content".')
            # A training example ends with the reply, which the engine would only continue.
            asked = given[:-1] if given and given[-1]["role"] == "assistant" else given
            if asked:
                return asked
        prompt = next((self.fields[key] for key in PROMPT_KEYS if self.fields.get(key)), None)
        prompt = prompt[0] if isinstance(prompt, list) else prompt
        if not isinstance(prompt, str) or not prompt.strip():
            raise self.wrong("there is no prompt", 'Write it as {"prompt": "TEXT"}, or give "messages".')
        turns = (("system", self.fields.get("system")), ("user", prompt))
        return [{"role": role, "content": str(text)} for role, text in turns if text]


def read_records(path: Path, noun: str) -> Sequence[Record]:
    """JSON Lines, a JSON list, or text with a prompt on each line. `noun` says what the file should hold."""
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"', text):
        found = list(_json_values(path, text))
    else:
        lines = (line.strip().strip("\ufeff\x1a") for line in text.split("\n"))
        found = [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line]
    if not found:
        raise DsparkError(f"{path} holds no {noun}.", "Write one on each line.")
    return [_record(place, value) for place, value in found]


def _json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder, at, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise DsparkError(
                f"{path}, line {line}: this is not valid JSON ({error}).",
                "Write one JSON object on each line, with straight double quotes.",
            ) from error
        if isinstance(value, list):
            yield from ((f"{path}, line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _record(place: str, value: Any) -> Record:
    # Half of a surrogate pair is valid JSON to Python, but not to the engine.
    value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    fields = value if isinstance(value, dict) else {"prompt": value}
    record = Record(place, {key.strip().lower(): item for key, item in fields.items()})
    if record.version not in map(str, range(1, RECORD_VERSION + 1)):
        raise record.wrong(
            f"it has version {record.version}, and this dspark reads up to {RECORD_VERSION}", "Upgrade dspark."
        )
    return record
