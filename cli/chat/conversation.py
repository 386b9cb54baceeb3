"""The messages of a chat, and which of them the model sees once they outgrow its context."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dspark.cli.chat.attachments import Attachment, join_message, split_message
from dspark.runtime.server.client import ToolCall

REFILL_SHARE = 0.5
"""How full the context is after old messages are dropped. The rest is then computed again, so this should be rare."""

Message = dict[str, Any]
"""As in OpenAI's chat API. Its `content` is always text."""


def message(role: str, text: str, calls: Sequence[ToolCall] = ()) -> Message:
    entries = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in (map(well_formed, call) for call in calls)
    ]
    return {"role": role, "content": well_formed(text)} | ({"tool_calls": entries} if entries else {})


def tool_result(call_id: str, text: str) -> Message:
    return message("tool", text) | {"tool_call_id": well_formed(call_id)}


def well_formed(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which no file or JSON parser accepts."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Dropped:
    """How many of the oldest messages and files did not fit in a context of this size. They are still saved."""

    messages: int = 0
    files: int = 0
    context: int = 0


@dataclass(frozen=True)
class Conversation:
    model: str = ""
    think: bool = False
    system: str | None = None
    turns: tuple[Message, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """The options that the user chose for this chat, by parameter name. Resuming it applies them again."""
    dropped: Dropped = Dropped()

    @property
    def files(self) -> list[Attachment]:
        return _files_in(self.turns)

    @property
    def last_question(self) -> str | None:
        """The user's last message, with its files."""
        starts = self._exchange_starts()
        return self.turns[starts[-1]]["content"] if starts else None

    def with_message(self, role: str, text: str) -> Self:
        return self.with_turn(message(role, text))

    def with_turn(self, turn: Message) -> Self:
        return replace(self, turns=(*self.turns, turn))

    def without_last_exchange(self) -> Self:
        end = max(self._exchange_starts(), default=len(self.turns))
        return replace(self, turns=self.turns[:end], dropped=self.dropped if self.dropped.messages < end else Dropped())

    def for_context(self, context: int) -> Self:
        """What was dropped from a context of another size may fit in this one."""
        return self if self.dropped.context == context else replace(self, dropped=Dropped(context=context))

    def prompt(self) -> list[Message]:
        """The messages to send. The files of dropped messages move to the first one that is left."""
        first, *rest = self.turns[self.dropped.messages :]
        first = first | {"content": join_message(self._moved_files(), first["content"])}
        return [*([message("system", self.system)] if self.system else []), first, *rest]

    def shortened(self, tokens: int, context: int) -> Self | None:
        """Drops more, after a prompt of `tokens` did not fit. None if only the last message is left.

        The oldest exchanges go first, then the exchange before the last message, and only then the oldest file.
        """
        first = self.dropped.messages
        if starts := [start for start in self._exchange_starts() if start > first]:
            excess = sum(len(entry["content"]) for entry in self.prompt()) * (1 - REFILL_SHARE * context / tokens)
            for start in starts[:-1] or starts:
                excess -= sum(len(split_message(turn["content"])[1]) for turn in self.turns[first:start])
                first = start
                if excess <= 0:
                    break
            return replace(self, dropped=replace(self.dropped, messages=first))
        if self._moved_files():
            return replace(self, dropped=replace(self.dropped, files=self.dropped.files + 1))
        return None

    def _moved_files(self) -> list[Attachment]:
        return _files_in(self.turns[: self.dropped.messages])[self.dropped.files :]

    def _exchange_starts(self) -> list[int]:
        return [index for index, turn in enumerate(self.turns) if turn["role"] == "user"]


def _files_in(turns: tuple[Message, ...]) -> list[Attachment]:
    return [file for turn in turns if turn["role"] == "user" for file in split_message(turn["content"])[0]]
