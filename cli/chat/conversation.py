"""A conversation with the server: its messages, and what has to be said about each reply."""

import re
from collections.abc import Generator
from contextlib import closing
from typing import Any

from dspark.cli.chat.reply_view import ReplyView
from dspark.cli.chat.saved_chats import Message, SavedChat, message
from dspark.runtime.console import REPORTER
from dspark.runtime.server.client import ContextFull, Disconnected, Summary, Text
from dspark.runtime.server.process import Server

DRAFT_WARNING = re.compile(r"(the draft '.*|failed to .*without the draft|the draft failed.*)")
REFILL_SHARE = 0.5
"""Of a context that has overflowed. Each cut means computing the rest again, so cuts should be rare."""


class Conversation:
    def __init__(self, server: Server, model: str, settings: dict[str, Any], system: str | None, think: bool) -> None:
        self.server = server
        self.model = model
        self.settings = settings
        self.system = system
        self.think = think
        self.turns: list[Message] = []
        self.forgotten = 0
        """How many of the oldest turns no longer fit the context. They are still saved."""
        self.summary: Summary | None = None
        self.warnings: set[str] = set()

    def snapshot(self) -> SavedChat:
        return SavedChat(self.model, self.think, self.system, self.turns)

    def restore(self, chat: SavedChat) -> None:
        self.clear()
        self.think, self.system, self.turns = chat.think, chat.system, list(chat.turns)

    def clear(self) -> None:
        self.turns, self.forgotten, self.summary = [], 0, None

    def say(self, text: str, is_detailed: bool = False) -> None:
        """Shows the reply. The turn joins the conversation once the reply has begun, even if it is then stopped."""
        question = message("user", text)
        answer: list[str] = []
        has_thought, summary = False, None
        try:
            with closing(ReplyView()) as view, closing(self._reply(question, view)) as events:
                for event in events:
                    if isinstance(event, Summary):
                        summary = event
                        continue
                    if event.is_thinking:
                        has_thought = True
                    else:
                        answer.append(event.text)
                    view.write(event.text, event.is_thinking)
        except Disconnected as error:
            reason = self.server.failure() if self.server.has_ended() else error
            raise Disconnected(reason.cause, reason.remedy) from error
        finally:
            if answer or has_thought:
                self.turns = [*self.turns, question, message("assistant", "".join(answer))]

        self._warn_of_draft()
        if summary:
            self.summary = summary
            for note in self._notes(summary, has_thought, has_answer=bool("".join(answer).strip())):
                REPORTER.note(note)
            details = f", {acceptance(summary)}" if is_detailed and summary.drafted else ""
            REPORTER.aside(f"[{speed(summary)}{details}]")

    def _reply(self, question: Message, view: ReplyView) -> Generator[Text | Summary, None, None]:
        """Leaves out the oldest turns if it must. A message that is too long by itself changes nothing."""
        system = [message("system", self.system)] if self.system else []
        request = self.settings | {"chat_template_kwargs": {"enable_thinking": self.think}}
        first = self.forgotten
        while True:
            messages = [*system, *self.turns[first:], question]
            with closing(self.server.client.chat(request | {"messages": messages})) as events:
                try:
                    opening = next(events, None)
                except ContextFull as full:
                    if first == len(self.turns):
                        raise
                    first = self._first_kept(first, _length(messages) * (1 - REFILL_SHARE * full.context / full.tokens))
                    continue
                if first > self.forgotten:
                    self.forgotten = first
                    view.note(f"The context is full, so the model no longer sees the first {first} messages (--ctx).")
                if opening:
                    yield opening
                yield from events
                return

    def _first_kept(self, first: int, excess: float) -> int:
        """Skips `excess` characters, up to a user's message. The last exchange goes only if nothing else is left."""
        starts = [index for index in range(first + 1, len(self.turns)) if self.turns[index]["role"] == "user"]
        for start in starts:
            excess -= _length(self.turns[first:start])
            first = start
            if excess <= 0:
                break
        return first if starts else len(self.turns)

    def _warn_of_draft(self) -> None:
        for line in self.server.log_lines():
            if (found := DRAFT_WARNING.search(line)) and found[1] not in self.warnings:
                self.warnings.add(found[1])
                REPORTER.note(f"Warning: {found[1]}")

    def _notes(self, summary: Summary, has_thought: bool, has_answer: bool) -> list[str]:
        notes = ["The thinking reached its budget, and was cut short."] if summary.thinking_cut else []
        unanswered = ", before its thinking was done" if has_thought and not has_answer else ""
        if summary.stopped == "repetition":
            notes.append(f"The reply was stopped because it kept repeating itself{unanswered}.")
        elif summary.finish_reason == "length":
            at_limit = summary.tokens == self.settings.get("max_tokens")
            limit = "--max-tokens" if at_limit else "the end of the context (--ctx)"
            notes.append(f"The reply stopped at {limit}{unanswered}.")
        elif not has_answer:
            notes.append(f"The model ended its reply{' after thinking,' * has_thought} without an answer.")
        return notes


def speed(summary: Summary) -> str:
    rounds = f", {summary.tokens_per_round:.2f} tokens per round" if summary.drafted else ""
    return f"{summary.tokens} tokens, {summary.tokens_per_second:.1f} tokens/s{rounds}"


def acceptance(summary: Summary) -> str:
    return f"{summary.accepted} of {summary.drafted} draft tokens accepted"


def _length(messages: list[Message]) -> int:
    return sum(len(entry["content"]) for entry in messages)
