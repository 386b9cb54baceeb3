"""Answers that are JSON. Standard output gets a whole one, or nothing."""

import re
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.schemas import load_schema, parse_json


def response_format(schema: str | None) -> dict[str, Any]:
    if schema is None:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": load_schema(Path(schema)), "strict": True},
    }


def print_json(answer: str) -> None:
    try:
        parse_json(answer)
    except ValueError as error:
        raise DsparkError(f"The reply is not JSON: {error}.", "Ask again, or reword the message.") from error
    # JSON lets a string hold these control characters as they are, and a terminal would obey them.
    print(re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", answer.strip()), flush=True)
