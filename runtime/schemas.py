"""Reads the JSON Schema that a reply must keep to. The server enforces it."""

import json
from pathlib import Path
from typing import Any, NoReturn

from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text

EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
KEYWORDS = {"$schema", "$ref", "type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf"}
"""Nearly every schema has one of these, and an example of an answer has none."""


def load_schema(path: Path) -> dict[str, Any]:
    """Also takes a schema in the wrappers of OpenAI's `response_format`."""
    try:
        schema = parse_json(read_text(path.expanduser()))
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DsparkError(
            f"Cannot read the schema {path}: {reason}.", "Name a file that holds a JSON Schema."
        ) from error
    except ValueError as error:
        raise DsparkError(
            f"The schema {path} is not JSON: {error}.",
            "Use straight double quotes, and no comments or commas before a closing bracket.",
        ) from error
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or (schema and not schema.keys() & KEYWORDS):
        raise DsparkError(
            f'{path} is not a JSON Schema, which is an object with a "type".', f"Write it as in {EXAMPLE}"
        )
    return schema


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN and Infinity, which only Python takes for JSON."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def response_format(schema: dict[str, Any] | None) -> dict[str, Any]:
    """A request's field for an answer that keeps to the schema, or else is any JSON object."""
    if schema is None:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
