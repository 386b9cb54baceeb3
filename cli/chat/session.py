"""A running chat: its conversation, the server that answers, and the files that wait for the next message."""

import re
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from dspark.cli.chat.attachments import Attachment, join_message, split_message
from dspark.cli.chat.chat_options import ChatOptions
from dspark.cli.chat.conversation import Conversation, well_formed
from dspark.cli.chat.reply_notes import acceptance, speed, why_short
from dspark.cli.chat.reply_view import ReplyView
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.start import reuse_or_start
from dspark.runtime.server.client import ContextFull, Disconnected, PromptProgress, Summary, Text
from dspark.runtime.server.command import Launch
from dspark.runtime.server.process import Server, ServerProcess

DRAFT_WARNING = re.compile(r"(the draft '.*|failed to .*without the draft|the draft failed.*)")
REPLY_ROOM_TOKENS = 256
"""Files must leave this much of the context, or a quarter of a small one, for the question and its answer."""


class Session:
    def __init__(self, options: ChatOptions, conversation: Conversation, is_private: bool, is_one_shot: bool) -> None:
        """With `is_private`, the state of the prompt must not reach the disk."""
        self.options = options
        self.conversation = conversation
        self.is_private = is_private
        self.is_one_shot = is_one_shot
        self.attachments: list[Attachment] = []
        """The files for the next message."""
        self.opening = ""
        """The files and the piped text that the chat starts with, for which --ctx auto makes room."""
        self.summary: Summary | None = None
        self._draft_warnings: set[str] = set()
        self._server_scope = ExitStack()
        self._running: tuple[Launch, Server] | None = None

    def connect(self) -> tuple[Launch, Server]:
        """Finds or starts a server, unless the session has one."""
        if not self._running:
            settings = replace(self.options.run_settings(), keeps_prompts=not self.is_private, opening=self.opening)
            # A shared server keeps a prompt off the disk only by computing all of it again for every message.
            may_share = self.is_one_shot or not self.is_private
            self._running = self._server_scope.enter_context(reuse_or_start(settings, REPORTER, may_share))
        return self._running

    def close(self) -> None:
        """Stops the server, if the session started it."""
        self._running = None
        self._server_scope.close()

    def set_options(self, options: ChatOptions) -> None:
        """Loads the model again if the change needs it. After a failure, the old options stay in force."""
        previous, self.options = self.options, options
        try:
            if options.run_settings() != previous.run_settings():
                self.summary = None
                self.close()  # first, as two models may not fit in memory
            self.record_options()
        except BaseException:
            self.options = previous
            raise

    def record_options(self) -> None:
        """Puts the model and the options into the conversation, so that they are saved with it."""
        name = self.connect()[0].name
        self.conversation = replace(self.conversation, model=name, options=self.options.to_save())

    def properties(self) -> dict[str, Any]:
        return dict(self.connect()[1].client.call("/props"))

    def attach(self, files: Sequence[Attachment]) -> list[int]:
        """Adds all of the files to the next message, or none. Returns their sizes in tokens."""
        launch, server = self.connect()

        def count_tokens(text: str) -> int:
            request = {"content": well_formed(text), "parse_special": False}
            return len(server.client.call("/tokenize", request)["tokens"]) if text else 0

        room = launch.context - min(REPLY_ROOM_TOKENS, launch.context // 4)
        room -= count_tokens(join_message(self.attachments, self.conversation.system or ""))
        sizes = [count_tokens(file.fenced()) for file in files]
        for file, size in zip(files, sizes, strict=True):
            if size > room:
                raise DsparkError(
                    f"{file.name} is too large: it has {size} tokens, and the context of {launch.context} has room "
                    f"for {max(room, 0)}.",
                    "Add a part of it, or raise --ctx (in a chat: /set ctx N).",
                )
            room -= size
        self.attachments += files
        return sizes

    def ask(self, content: str, earlier: Conversation | None = None, attempt: int = 0) -> None:
        """Sends a message after `earlier`, which is by default the whole conversation, and shows the reply.

        The conversation changes only once the reply has begun. A reply that is then stopped is kept as far as it came.
        """
        launch, server = self.connect()
        content = join_message(self.attachments, content)
        asked = (earlier or self.conversation).for_context(launch.context).with_message("user", content)
        request = self._request(attempt)
        answer: list[str] = []
        has_thought, summary = False, None
        try:
            with closing(ReplyView()) as view, closing(_reply(server, request, asked, view)) as events:
                for event in events:
                    if isinstance(event, Conversation):
                        asked = event
                    elif isinstance(event, PromptProgress):
                        view.show_progress(event)
                    elif isinstance(event, Summary):
                        summary = event
                    else:
                        has_thought |= event.is_thinking
                        answer += [] if event.is_thinking else [event.text]
                        view.write(event.text, event.is_thinking)
        except Disconnected as error:
            reason = server.failure() if server.has_ended() else error
            raise Disconnected(reason.cause, reason.remedy) from error
        finally:
            if answer or has_thought:
                self.conversation, self.attachments = asked.with_message("assistant", "".join(answer)), []
                self.record_options()

        self._warn_of_draft(server)
        if summary:
            self.summary = summary
            for note in why_short(summary, request.get("max_tokens"), has_thought, bool("".join(answer).strip())):
                REPORTER.note(note)
            details = f", {acceptance(summary)}" if self.is_one_shot and summary.drafted else ""
            REPORTER.aside(f"[{speed(summary)}{details}]")

    @property
    def is_shared(self) -> bool:
        """Whether another command started the server."""
        return bool(self._running and not isinstance(self._running[1], ServerProcess))

    def _request(self, attempt: int) -> dict[str, Any]:
        request = self.options.request_fields() | {"return_progress": True}
        request["chat_template_kwargs"] = {"enable_thinking": self.conversation.think}
        if "seed" in request:
            request["seed"] = (request["seed"] + attempt) % (2**32 - 1)  # the same seed would give the same reply
        if self.is_private and self.is_shared:
            request["cache_prompt"] = False
        return request

    def _warn_of_draft(self, server: Server) -> None:
        for line in server.log_lines():
            if (found := DRAFT_WARNING.search(line)) and found[1] not in self._draft_warnings:
                self._draft_warnings.add(found[1])
                REPORTER.note(f"Warning: {found[1]}")


def _reply(
    server: Server, request: dict[str, Any], asked: Conversation, view: ReplyView
) -> Generator[Conversation | PromptProgress | Text | Summary, None, None]:
    """Drops the oldest messages until the prompt fits. Yields the conversation that fitted, then the reply's events."""
    fitting = asked
    while True:
        with closing(server.client.chat(request | {"messages": fitting.prompt()})) as events:
            try:
                first_event = next(events, None)
            except ContextFull as full:
                if not (shorter := fitting.shortened(full.tokens, full.context)):
                    if files := split_message(asked.turns[-1]["content"])[0]:
                        names = ", ".join(file.name for file in files)
                        raise DsparkError(f"With {names}, the message is too long. {full.cause}", full.remedy) from full
                    raise
                fitting = shorter
                continue
            if fitting != asked:
                lost = [f"the first {fitting.dropped.messages} messages"]
                lost += [file.name for file in asked.files[asked.dropped.files : fitting.dropped.files]]
                view.note(f"The context is full, so the model no longer sees {' or '.join(lost)} (--ctx).")
            yield fitting
            if first_event:
                yield first_event
            yield from events
            return
