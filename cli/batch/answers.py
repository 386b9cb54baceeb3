"""Asks the server for one row's answer."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dspark.runtime.errors import DsparkError
from dspark.runtime.schemas import parse_json, response_format
from dspark.runtime.server.client import Client, ContextFull, Disconnected, Summary, Text

ANSWER, ERROR = "answer", "error"
MORE_PROPERTIES = ("additionalProperties", "patternProperties", "unevaluatedProperties")
MORE_PROPERTIES_FROM = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas")
"""With any of these, an answer may have fields that `properties` does not list."""


class Answer(NamedTuple):
    values: dict[str, Any]
    error: str | None = None
    is_cut: bool = False
    """Whether it is text that ends at the user's own --max-tokens."""


@dataclass(frozen=True)
class Question:
    """What is the same for every row."""

    system: str | None
    schema: dict[str, Any] | None
    think: bool
    options: dict[str, Any]
    """Sampling and max_tokens, by their names in a request."""

    @property
    def schema_fields(self) -> list[str]:
        """Empty unless every answer is an object whose fields are known beforehand."""
        schema = self.schema or {}
        properties, required = schema.get("properties"), schema.get("required", [])
        if schema.get("type", "object") != "object" or not isinstance(properties, dict):
            return []
        if any(schema.get(keyword, False) is not False for keyword in MORE_PROPERTIES + MORE_PROPERTIES_FROM):
            return []
        return (
            list(properties) if isinstance(required, list) and all(map(list(properties).__contains__, required)) else []
        )

    @property
    def fields(self) -> list[str]:
        return self.schema_fields or [ANSWER]

    def ask(self, client: Client, prompt: str) -> Answer:
        """Raises only if the server is gone, which is not the row's fault."""
        try:
            with closing(client.chat(self.request(prompt))) as stream:
                events = list(stream)
        except Disconnected:
            raise
        except ContextFull as error:
            return Answer({}, f"The prompt has {error.tokens} tokens, and the context holds {error.context} (--ctx).")
        except DsparkError as error:
            return Answer({}, error.cause)
        text = "".join(event.text for event in events if isinstance(event, Text) and not event.is_thinking)
        return self._answer(text.strip(), next(event for event in events if isinstance(event, Summary)))

    def request(self, prompt: str) -> dict[str, Any]:
        texts = ({"system": self.system} if self.system else {}) | {"user": prompt}
        request = self.options | {
            # Bytes that are not UTF-8 reach Python as lone surrogates, which the server's parser refuses.
            "messages": [
                {"role": role, "content": text.encode(errors="replace").decode()} for role, text in texts.items()
            ],
            "chat_template_kwargs": {"enable_thinking": self.think},
            "store_prompt": False,
        }
        if self.schema is not None:
            request["response_format"] = response_format(self.schema)
        return request

    def _answer(self, text: str, summary: Summary) -> Answer:
        plain = {ANSWER: text} if self.schema is None else {}
        if summary.stopped == "repetition":
            return Answer(plain, "The reply was stopped because it kept repeating itself.")
        if summary.finish_reason == "length":
            if summary.tokens < self.options.get("max_tokens", summary.tokens + 1):
                return Answer(plain, "The reply was cut at the end of the context (--ctx).")
            return Answer(plain, is_cut=True) if plain and text else Answer({}, "The reply was cut at --max-tokens.")
        if not text:
            return Answer({}, "The model ended its reply without an answer.")
        return Answer(plain) if plain else self._structured(text)

    def _structured(self, text: str) -> Answer:
        with suppress(ValueError):
            value, fields = parse_json(text), self.schema_fields
            if not fields:
                return Answer({ANSWER: value})
            if isinstance(value, dict) and value.keys() <= set(fields):
                return Answer(value)
        return Answer({}, f"The reply does not keep to the schema: {text}")
