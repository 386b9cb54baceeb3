"""One reply of the model: it is fitted into the context, and shown as it streams in."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from dspark.cli.chat.attachments import split_message
from dspark.cli.chat.conversation import Conversation, message
from dspark.cli.chat.reply_view import ReplyView
from dspark.runtime.errors import DsparkError
from dspark.runtime.server.client import ContextFull, Disconnected, PromptProgress, Summary, Text, ToolCall
from dspark.runtime.server.process import Server


class Reply:
    """Holds what has come so far, also after an error or Ctrl-C."""

    def __init__(self, asked: Conversation) -> None:
        self.asked = asked
        self.text = ""
        self.has_thought = False
        self.summary: Summary | None = None

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """Those of a reply that was cut may lack a part, so they never count."""
        return self.summary.calls if self.summary and not self.summary.is_cut else ()

    @property
    def conversation(self) -> Conversation | None:
        """With this reply at its end. None until the reply has begun."""
        if not (self.text or self.has_thought or self.calls):
            return None
        return self.asked.with_turn(message("assistant", self.text, self.calls))

    def receive(self, server: Server, request: dict[str, Any]) -> None:
        """A structured answer is not shown here, since only its end tells whether it can be used."""
        try:
            with closing(ReplyView()) as view, closing(self._events(server, request, view)) as events:
                for event in events:
                    if isinstance(event, PromptProgress):
                        view.show_progress(event)
                    elif isinstance(event, Summary):
                        self.summary = event
                    else:
                        self.has_thought |= event.is_thinking
                        self.text += "" if event.is_thinking else event.text
                        is_held = "response_format" in request and not event.is_thinking
                        view.write("" if is_held else event.text, event.is_thinking)
        except Disconnected as error:
            reason = server.failure() if server.has_ended() else error
            raise Disconnected(reason.cause, reason.remedy) from error

    def _events(
        self, server: Server, request: dict[str, Any], view: ReplyView
    ) -> Generator[PromptProgress | Text | Summary, None, None]:
        """Drops the oldest messages until the prompt fits."""
        whole = self.asked
        while True:
            with closing(server.client.chat(request | {"messages": self.asked.prompt()})) as events:
                try:
                    first_event = next(events, None)
                except ContextFull as full:
                    if not (shorter := self.asked.shortened(full.tokens, full.context)):
                        raise _too_long(full, whole, request) from None
                    self.asked = shorter
                    continue
                if self.asked != whole:
                    lost = [f"the first {self.asked.dropped.messages} messages"]
                    lost += [file.name for file in whole.files[whole.dropped.files : self.asked.dropped.files]]
                    view.note(f"The context is full, so the model no longer sees {' or '.join(lost)} (--ctx).")
                if first_event:
                    yield first_event
                yield from events
                return


def _too_long(full: ContextFull, asked: Conversation, request: dict[str, Any]) -> DsparkError:
    files = sorted(split_message(asked.last_question or "")[0], key=lambda file: -len(file.text))
    parts = [f"{file.name} ({len(file.text)} characters)" for file in files[:5]] + ["other files"] * bool(files[5:])
    if tools := request.get("tools"):
        parts.append(f"{len(tools)} tools{' and their results' * (asked.turns[-1]['role'] == 'tool')}")
    return (
        DsparkError(f"With {', '.join(parts)}, the message is too long. {full.cause}", full.remedy) if parts else full
    )
