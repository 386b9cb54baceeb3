"""Puts tasks to a model, and scores its answers."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.divergence import Passage
from dspark.runtime.measure.tasks import Call, Task
from dspark.runtime.measure.timing import CHAT
from dspark.runtime.progress import Reporter
from dspark.runtime.server.client import Client, Disconnected
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server


@dataclass(frozen=True)
class Answer:
    kind: str
    outcome: str
    """correct, wrong, runaway or refused."""
    text: str
    """The reply, or the engine's reason for refusing."""
    calls: list[Call]
    tokens: int
    seconds: float
    passage: Passage | None = None


@dataclass(frozen=True)
class Score:
    tasks: int
    correct: int
    runaway: int
    refused: int
    tokens: int
    seconds_to_correct_answer: float | None
    """The median, from the request to the end of the reply."""
    seconds_per_correct_answer: float | None
    """The total time over the number of correct answers, so that wrong and runaway replies count too."""

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Score":
        outcomes = [answer.outcome for answer in answers]
        useful = [answer.seconds for answer in answers if answer.outcome == "correct"]
        return cls(
            len(answers),
            len(useful),
            outcomes.count("runaway"),
            outcomes.count("refused"),
            sum(answer.tokens for answer in answers),
            statistics.median(useful) if useful else None,
            sum(answer.seconds for answer in answers) / len(useful) if useful else None,
        )


def answer_tasks(launch: Launch, tasks: Sequence[Task], request: dict[str, Any], reporter: Reporter) -> list[Answer]:
    """`request` holds the sampling settings and the token limit."""
    answers: list[Answer] = []
    with run_server(server_command(launch)) as server, reporter.task(f"Asking {launch.name}", len(tasks)) as update:
        # The first step maps the weights, which no task should pay for.
        server.client.call("/completion", {"prompt": "Hi", "n_predict": 1})
        for task in tasks:
            answers.append(answer_task(server.client, task, request))
            update(len(answers))
    if all(answer.outcome == "refused" for answer in answers):
        raise DsparkError(f"{launch.name} ran none of the tasks. {answers[0].text}", "Check the tasks and --ctx.")
    return answers


def identical_answers(first: Sequence[Answer], second: Sequence[Answer]) -> int:
    pairs = zip(first, second, strict=True)
    return sum((a.text, a.calls) == (b.text, b.calls) and a.outcome != "refused" for a, b in pairs)


def answer_task(client: Client, task: Task, request: dict[str, Any]) -> Answer:
    body = request | {"messages": task.messages, "cache_prompt": False, "verbose": True, "return_tokens": True}
    began = time.perf_counter()
    try:
        reply = client.call(CHAT, body | ({"tools": task.tools} if task.tools else {}))
    except Disconnected:
        raise
    except DsparkError as error:  # such as a template without tools, or a prompt longer than the context
        return Answer(task.kind, "refused", error.cause, [], 0, time.perf_counter() - began)
    seconds = time.perf_counter() - began

    choice, raw = reply["choices"][0], reply["__verbose"]
    text = (choice["message"].get("content") or "").strip()
    calls = [_call(call["function"]) for call in choice["message"].get("tool_calls") or []]
    if choice["finish_reason"] == "length" or reply.get("stopped"):  # the engine stops a loop by itself
        outcome = "runaway"
    else:
        outcome = "correct" if task.is_solved_by(text, calls) else "wrong"
    prompt = client.call("/tokenize", {"content": raw["prompt"], "parse_special": True})["tokens"]
    passage = Passage([*prompt, *raw["tokens"]], len(prompt))
    return Answer(task.kind, outcome, text, calls, reply["usage"]["completion_tokens"], seconds, passage)


def _call(function: dict[str, str]) -> Call:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except ValueError:
        return {"name": function["name"], "arguments": function["arguments"]}
