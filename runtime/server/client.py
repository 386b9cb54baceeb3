"""Talks to our own llama-server, never through a proxy."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlencode

from dspark.runtime.errors import DsparkError

if TYPE_CHECKING:
    import http.client  # it brings TLS and email, which can load while a new server starts


class Text(NamedTuple):
    text: str
    is_thinking: bool


class PromptProgress(NamedTuple):
    """Counts only the tokens that were not in the cache. A request asks for it with `return_progress`."""

    done: int
    total: int


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(frozen=True)
class Summary:
    finish_reason: str
    tokens: int
    tokens_per_second: float
    drafted: int
    accepted: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt's tokens that were not computed again."""
    prompt_seconds: float = 0.0
    stopped: str | None = None
    """Why the server cut the reply, such as "repetition"."""
    thinking_cut: bool = False
    calls: tuple[ToolCall, ...] = ()

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length" or self.stopped is not None

    @property
    def tokens_per_round(self) -> float:
        """Each step of the target gives one token of its own, beside those it accepts."""
        return self.tokens / max(1, self.tokens - self.accepted)


class Disconnected(DsparkError):
    pass


class ContextFull(DsparkError):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"The conversation has {tokens} tokens, and the context holds {context}.",
            "Shorten the message, or raise --ctx.",
        )
        self.tokens = tokens
        self.context = context


@dataclass(frozen=True)
class Client:
    host: str
    port: int
    key: str | None = None
    model: str | None = None
    """The one that requests go to, on a server with several."""
    timeout: float | None = None
    """How many seconds the server may stay silent."""

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def is_ready(self) -> bool:
        import http.client

        with closing(http.client.HTTPConnection(self.host, self.port, timeout=2)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def has_tools(self) -> bool:
        """Whether the model's chat template shows it the tools of a request."""
        return bool(self.call("/props").get("chat_template_caps", {}).get("supports_tools", True))

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """One JSON reply. With a body, the request is a POST."""
        with self._response(route, body) as response:
            return json.loads(response.read().decode(errors="replace"))

    def stream(self, route: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """The chunks of an OpenAI-style stream. Closing the generator stops the reply."""
        with self._response(route, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:].decode(errors="replace"))):
                        raise _refusal(chunk["error"])
                    yield chunk
            raise EOFError

    def chat(self, request: dict[str, Any]) -> Generator[PromptProgress | Text | Summary, None, None]:
        """Streams a reply, with its Summary last. Closing the generator stops the reply."""
        calls: dict[int, ToolCall] = {}
        with closing(self.stream("/v1/chat/completions", request)) as chunks:
            for chunk in chunks:
                yield from _events(chunk, calls)

    @contextmanager
    def _response(self, route: str, body: dict[str, Any] | None) -> Iterator["http.client.HTTPResponse"]:
        import http.client

        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        if self.model:
            route, body = f"{route}?{urlencode({'model': self.model})}", body and body | {"model": self.model}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        with closing(http.client.HTTPConnection(self.host, self.port, timeout=self.timeout)) as connection:
            try:
                connection.request(method, route, data, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _refusal(_error_of(response))
                    yield response
            except TimeoutError as error:
                raise DsparkError(
                    f"The engine did not answer in {self.timeout} seconds.", "Run the command again."
                ) from error
            except (OSError, EOFError, http.client.HTTPException) as error:
                raise Disconnected("The engine broke off its reply.", "Run the command again.") from error


def _events(chunk: dict[str, Any], calls: dict[int, ToolCall]) -> list[PromptProgress | Text | Summary]:
    """Tool calls come in pieces, which are collected in `calls` for the Summary."""
    events: list[PromptProgress | Text | Summary] = []
    if progress := chunk.get("prompt_progress"):
        events.append(PromptProgress(progress["processed"] - progress["cache"], progress["total"] - progress["cache"]))
    for choice in chunk.get("choices", []):
        for key in ("reasoning_content", "content"):
            if text := choice["delta"].get(key):
                events.append(Text(text, is_thinking=key != "content"))
        for piece in choice["delta"].get("tool_calls") or ():
            call, function = calls.get(piece["index"], ToolCall("", "", "")), piece.get("function", {})
            name, arguments = function.get("name") or call.name, call.arguments + function.get("arguments", "")
            calls[piece["index"]] = ToolCall(piece.get("id") or call.id, name, arguments)
        if reason := choice.get("finish_reason"):
            events.append(_summary(reason, chunk, tuple(calls.values())))
    return events


def _summary(finish_reason: str, chunk: dict[str, Any], calls: tuple[ToolCall, ...]) -> Summary:
    timings = chunk["timings"]
    return Summary(
        finish_reason,
        tokens=timings["predicted_n"],
        tokens_per_second=timings["predicted_per_second"] or 0.0,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
        prompt_tokens=timings["cache_n"] + timings["prompt_n"],
        cached_tokens=timings["cache_n"],
        prompt_seconds=timings["prompt_ms"] / 1000,
        stopped=chunk.get("stopped"),
        thinking_cut=chunk.get("thinking_cut", False),
        calls=calls,
    )


def _error_of(response: "http.client.HTTPResponse") -> dict[str, Any]:
    """The HTTP library refuses some requests by itself, with no JSON."""
    with suppress(ValueError, KeyError, TypeError):
        return dict(json.load(response)["error"])
    return {"message": f"HTTP {response.status} {response.reason}"}


def _refusal(error: dict[str, Any]) -> DsparkError:
    if error.get("type") == "exceed_context_size_error":
        return ContextFull(error["n_prompt_tokens"], error["n_ctx"])
    return DsparkError(f"The engine refused the request: {error.get('message')}", "Change the message or the options.")
