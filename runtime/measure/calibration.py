"""Has a model write the text that its quantization is calibrated on: chats in its own format, and documents."""

import itertools
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.cpu import default_threads
from dspark.runtime.progress import Reporter
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

OPENINGS = Path(__file__).with_name("data") / "openings.toml"
PASSAGE_TOKENS = 384
SLOTS = 16
SAMPLING = {"temperature": 1.25, "top_p": 1, "top_k": 0, "min_p": 0.0005, "repeat_penalty": 1, "presence_penalty": 0}
"""People's text surprises a model more than its own does. A high temperature makes its less common inputs occur."""


def write_passages(model: Path, n_tokens: int, text: str | None, reporter: Reporter) -> list[list[int]]:
    """About `n_tokens` tokens. They are taken evenly from `text`, and the model writes what that cannot supply."""
    context = (SLOTS + 1) * PASSAGE_TOKENS
    launch = Launch(model.stem, model, context=context, threads=default_threads(), parallel=SLOTS, engine=build())
    # The server is the first to end, which frees any thread that still waits for it.
    with (
        ThreadPoolExecutor(SLOTS) as pool,
        run_server(server_command(launch)) as server,
        reporter.task("Writing text to calibrate on", n_tokens) as update,
    ):
        client = server.client
        passages = _excerpts(client, text, n_tokens // PASSAGE_TOKENS) if text else []
        prompts = enumerate(itertools.cycle(opening_prompts(client)))
        done = sum(map(len, passages))
        while n_wanted := max(0, n_tokens - done) // PASSAGE_TOKENS:
            for passage in pool.map(lambda seeded: _continued(client, *seeded), itertools.islice(prompts, n_wanted)):
                passages.append(passage)
                update(done := done + len(passage))
        update(n_tokens)
    return passages


def opening_prompts(client: Client) -> list[list[int]]:
    data = tomllib.loads(OPENINGS.read_text(encoding="utf-8"))
    has_tools, prompts, thinking = client.has_tools(), [], itertools.cycle((False, True, False))
    for opening in data["openings"]:
        if not (text := opening.get("text")):
            tools = [_tool(name, **data["tools"][name]) for name in opening.get("tools", [])]
            request = _chat(opening, tools) if has_tools else _chat_in_words(opening, tools)
            request["chat_template_kwargs"] = {"enable_thinking": next(thinking)}
            try:
                text = client.call("/apply-template", request)["prompt"]
            except DsparkError:  # a template may raise an exception for a kind of turn
                text = opening["ask"]
        prompts.append(_tokens(client, text, is_start=True))
    return prompts


def _tool(name: str, description: str, properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _chat(opening: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": opening["ask"]}]
    if call := opening.get("call"):
        call_id = "call00001"  # Mistral's templates insist on nine characters
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        messages += [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": call_id, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": call_id, "content": opening["result"]},
        ]
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _chat_in_words(opening: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """For a template that has no place for tools."""
    listed = json.dumps([tool["function"] for tool in tools])
    offer = f'Call one of these tools by writing <tool_call>{{"name": ..., "arguments": ...}}</tool_call>: {listed}\n\n'
    messages = [{"role": "user", "content": (offer if tools else "") + opening["ask"]}]
    if call := opening.get("call"):
        messages += [
            {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"},
            {"role": "user", "content": f"<tool_response>{opening['result']}</tool_response>"},
        ]
    return {"messages": messages}


def _tokens(client: Client, text: str, is_start: bool) -> list[int]:
    return list(client.call("/tokenize", {"content": text, "add_special": is_start, "parse_special": True})["tokens"])


def _excerpts(client: Client, text: str, most: int) -> list[list[int]]:
    """One passage from the start of each of `most` equal parts, or all of a text that is shorter than those."""
    start = _tokens(client, "", is_start=True)[:1]
    longest = 16 * PASSAGE_TOKENS  # in characters, and within the server's limit on a request
    step = max(longest, -(-len(text) // most))
    parts = [_tokens(client, text[at : at + longest], False) for at in range(0, len(text), step)]
    if len(parts) == most:
        return [start + part[:PASSAGE_TOKENS] for part in parts]
    tokens = list(itertools.chain(*parts))
    step = max(PASSAGE_TOKENS, -(-len(tokens) // most))
    return [start + tokens[at : at + PASSAGE_TOKENS] for at in range(0, len(tokens), step)]


def _continued(client: Client, seed: int, prompt: list[int]) -> list[int]:
    """A prompt with tools can fill a passage, and then goes on for long enough to hold a call."""
    prompt = prompt[: 2 * PASSAGE_TOKENS]
    request = {"prompt": prompt, "n_predict": max(PASSAGE_TOKENS - len(prompt), PASSAGE_TOKENS // 4), "seed": seed}
    reply = client.call("/completion", request | SAMPLING | {"cache_prompt": False, "return_tokens": True})
    return [*prompt, *reply["tokens"]]
