"""Tasks with checkable answers. A reply is only ever compared, never run."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.measure.prompt_files import Message, Record, read_records

SHIPPED_TASKS = Path(__file__).with_name("data") / "tasks.jsonl"
NUMBER = re.compile(r"(?:(?<![0-9A-Za-z)])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")
FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
Call = dict[str, Any]
"""A tool's `name`, and its `arguments`."""


@dataclass(frozen=True)
class Task:
    kind: str
    messages: list[Message]
    tools: list[Any] | None
    expected: dict[str, Any]
    """What each check expects, by the check's name. All of them must pass."""

    def is_solved_by(self, text: str, calls: list[Call]) -> bool:
        return all(
            _is_call(calls, wanted) if name == "call" else TEXT_CHECKS[name](text, wanted)
            for name, wanted in self.expected.items()
        )


def load_tasks(path: Path | None) -> list[Task]:
    return [_task(record) for record in read_records(path or SHIPPED_TASKS, "tasks")]


def _task(record: Record) -> Task:
    expected = {name: record.fields[name] for name in (*TEXT_CHECKS, "call") if record.fields.get(name) is not None}
    if not expected:
        raise record.wrong(
            "this task has nothing to check",
            'Write it as {"prompt": "What is 6 times 7?", "answer": 42}, or check exact, pattern, json, call or avoid.',
        )
    for name in expected.keys() & {"answer", "exact", "avoid"}:
        choices = _listed(expected[name])
        if not choices or not all(isinstance(choice, str | int | float) and str(choice).strip() for choice in choices):
            raise record.wrong(f'"{name}" is empty or nested', "Give text, a number, or a list of those.")
    try:
        re.compile(expected.get("pattern", ""))
    except (re.error, TypeError) as error:
        raise record.wrong(f'"pattern" is not a regular expression ({error})', "Use Python's syntax.") from error
    tools, call = record.tools, expected.get("call")
    if call is not None and not (
        isinstance(call, dict) and "name" in call and isinstance(call.get("arguments", {}), dict) and tools
    ):
        raise record.wrong('"call" is incomplete', 'Give {"name": ..., "arguments": {...}}, and list the "tools".')
    return Task(record.kind, record.messages, tools, expected)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(text: object) -> str:
    """The text with its case, character width and spacing normalised."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().replace("\u2212", "-").split())


def _has_phrase(text: str, phrase: object) -> bool:
    # Chinese has no spaces, so only Latin letters and digits can make a phrase part of a longer word.
    wanted, word = _plain(phrase), "[0-9a-z\u00df-\u024f]"
    before, after = (bool(re.match(word, wanted[index])) for index in (0, -1))
    return bool(re.search(f"(?<!{word})" * before + re.escape(wanted) + f"(?!{word})" * after, _plain(text)))


def _has_answer(text: str, answer: Any) -> bool:
    if not NUMBER.fullmatch(_plain(answer)):
        return _has_phrase(text, answer)
    # Working comes first, so the last number is the answer. A Chinese comma never groups digits.
    numbers = [float(found.replace(",", "")) for found in NUMBER.findall(_plain(text.replace("\uff0c", " ")))]
    return bool(numbers) and math.isclose(numbers[-1], float(_plain(answer).replace(",", "")))


def _is_exactly(text: str, wanted: Any) -> bool:
    ornaments = " .!*`\"'\u3002"
    return _plain(text).strip(ornaments) == _plain(wanted).strip(ornaments)


def _is_json(text: str, wanted: Any) -> bool:
    fenced = FENCED.search(text)
    try:
        return _same_value(json.loads(fenced[1] if fenced else text), wanted)
    except (ValueError, RecursionError):
        return False


def _is_call(calls: list[Call], wanted: Call) -> bool:
    if len(calls) != 1 or calls[0]["name"] != wanted["name"]:
        return False
    return "arguments" not in wanted or _same_value(calls[0]["arguments"], wanted["arguments"])


def _same_value(found: Any, wanted: Any) -> bool:
    """As `==`, except that true is not 1."""
    if isinstance(wanted, dict):
        same_keys = isinstance(found, dict) and found.keys() == wanted.keys()
        return same_keys and all(_same_value(found[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_same_value, found, wanted))
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)


TEXT_CHECKS: dict[str, Callable[[str, Any], bool]] = {
    "answer": lambda text, wanted: any(_has_answer(text, choice) for choice in _listed(wanted)),
    "exact": lambda text, wanted: any(_is_exactly(text, choice) for choice in _listed(wanted)),
    "avoid": lambda text, wanted: bool(text.strip()) and not any(_has_phrase(text, word) for word in _listed(wanted)),
    "pattern": lambda text, wanted: bool(re.fullmatch(wanted, text.strip())),
    "json": _is_json,
}
