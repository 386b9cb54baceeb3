"""Servers that the user already runs, timed through the OpenAI chat API alone."""

import http.client
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.baseline_tuning import WARM_UP
from dspark.runtime.measure.prompts import Question
from dspark.runtime.measure.timing import FEWEST_TOKENS, SETTINGS, Reply, text_of

OWN_COLUMNS = ("plain", "draft", "lookup", "stock")
EXTENSIONS = {key: SETTINGS[key] for key in ("min_p", "chat_template_kwargs")}
"""Beyond OpenAI's API. Most servers take or ignore these, but they disagree on how to turn top-k off."""
SILENT_SECONDS = 300
"""A server may load its model on the first request."""
CHECK_LOG = "Check its URL, the model's name and its log."
EXAMPLE = "Write it as in: --peer ollama=http://localhost:11434/v1"


class PeerRefusal(DsparkError):
    """The server answered, but with no reply that can be timed."""


@dataclass(frozen=True)
class Peer:
    name: str
    url: str
    """Where /chat/completions is found."""
    model: str
    extensions: dict[str, Any] = field(default_factory=dict)

    @property
    def key_variable(self) -> str:
        return f"DSPARK_PEER_KEY_{re.sub(r'[^A-Z0-9]', '_', self.name.upper())}"

    def timed_reply(self, question: Question, tokens: int) -> Reply:
        body = question.prompt.fields | {"model": self.model, "max_tokens": tokens, "seed": question.seed}
        body |= {"temperature": question.temperature, "top_p": SETTINGS["top_p"]} | self.extensions
        body |= {"stream": True, "stream_options": {"include_usage": True}}

        text, arrivals, count, is_cut = "", [], None, False
        began = time.perf_counter()
        with self._response("/chat/completions", body) as response:
            for chunk in self._chunks(response):
                # Some servers send the role before they have read the prompt, so only text starts the clock.
                choices = chunk.get("choices") or []
                if piece := "".join(map(text_of, choices)):
                    text += piece
                    arrivals.append(time.perf_counter())
                count = (chunk.get("usage") or {}).get("completion_tokens", count)
                is_cut |= any(choice.get("finish_reason") == "length" for choice in choices)
        # Chunks cannot be counted in its place, as each may hold several tokens.
        if not isinstance(count := count or (tokens if is_cut else None), int):
            raise PeerRefusal(
                f"The peer {self.name} streamed no token count.",
                "Use a version of it that has stream_options.include_usage.",
            )
        first, last = (arrivals[0], arrivals[-1]) if arrivals else (began, began)
        return Reply(text, count, first - began, last - first)

    def models(self) -> list[str]:
        with self._response("/models") as response:
            return [str(model["id"]) for model in json.load(response)["data"] or []]

    def _chunks(self, response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
        for line in response:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                if (chunk := json.loads(data.decode(errors="replace"))).get("error"):
                    raise self._refusal(json.dumps(chunk["error"], ensure_ascii=False))
                yield chunk

    def _refusal(self, reason: str, remedy: str = CHECK_LOG) -> PeerRefusal:
        return PeerRefusal(f"The peer {self.name} refused a request: {' '.join(reason.split())[:300]}", remedy)

    @contextmanager
    def _response(self, route: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        """Uses no proxy and follows no redirect. Either would be timed too, and could see the key."""
        url, key = urlsplit(self.url), os.environ.get(self.key_variable, "").strip()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=SILENT_SECONDS)) as connection:
                method, sent = ("POST", json.dumps(body)) if body else ("GET", None)
                connection.request(method, url.path + route, sent, headers)
                with connection.getresponse() as response:
                    if response.status in (401, 403):
                        raise self._refusal(f"HTTP {response.status}.", f"Set {self.key_variable} to its key.")
                    if response.status != 200:
                        said = response.read(1000).decode(errors="replace")
                        remedy = CHECK_LOG if body else "Correct its URL, or name its model: --peer NAME=URL#MODEL"
                        raise self._refusal(f"HTTP {response.status} from {self.url}{route}. {said}", remedy)
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise DsparkError(
                f"The peer {self.name} did not answer at {self.url}: {error}.", "Start it, or correct its URL."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DsparkError(
                f"The peer {self.name} did not answer at {self.url}{route} as OpenAI's API does.",
                "Give the base URL that an OpenAI client would use.",
            ) from error


def parse_peers(given: Sequence[str]) -> list[Peer]:
    """From NAME=URL or NAME=URL#MODEL. Nothing is contacted."""
    peers: list[Peer] = []
    for each in given:
        name, _, address = (part.strip() for part in each.partition("="))
        try:
            url = urlsplit(address)
            is_valid = bool(name and url.scheme in ("http", "https") and url.hostname and url.port != 0)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise DsparkError(f"--peer {each} is not a name and an http or https URL.", EXAMPLE)
        if name in (*OWN_COLUMNS, *(peer.name for peer in peers)):
            raise DsparkError(f"Another column is called {name}.", "Give the peer a name of its own.")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        peers.append(peer := Peer(name, f"{url.scheme}://{url.netloc}{path}", unquote(url.fragment)))
        if "@" in url.netloc or url.query:
            raise DsparkError(
                f"The URL of the peer {name} has a user or a query.",
                f"Leave it out. A key goes in {peer.key_variable}.",
            )
    return peers


def connect(peer: Peer) -> Peer:
    """The peer with its model and the fields that it takes, once it has given a reply."""
    if not peer.model:
        listed = peer.models()
        if peer.name in listed:
            listed = [peer.name]
        if len(listed) != 1:
            raise DsparkError(
                f"The peer {peer.name} offers {len(listed)} models{': ' * bool(listed)}{', '.join(listed[:20])}.",
                f"Name one: --peer '{peer.name}={peer.url}#MODEL'",
            )
        peer = replace(peer, model=listed[0])
    try:
        (extended := replace(peer, extensions=EXTENSIONS)).timed_reply(WARM_UP, FEWEST_TOKENS)
    except PeerRefusal:
        peer.timed_reply(WARM_UP, FEWEST_TOKENS)
        return peer
    return extended
