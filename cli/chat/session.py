"""A running chat: its conversation, the server that answers, and the files that wait for the next message."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dspark.cli.chat.attachments import Attachment, join_message
from dspark.cli.chat.chat_options import ChatOptions
from dspark.cli.chat.conversation import Conversation, tool_result
from dspark.cli.chat.reply import Reply
from dspark.cli.chat.reply_notes import acceptance, speed, why_short
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.sharing import reuse_or_start
from dspark.runtime.server.client import Summary, ToolCall
from dspark.runtime.server.command import Launch
from dspark.runtime.server.process import Server, ServerProcess

if TYPE_CHECKING:
    from dspark.cli.mcp_tools.toolbox import Toolbox

DRAFT_WARNING = re.compile(r"(the draft '.*|failed to .*without the draft|the draft failed.*)")
TOOL_ROUNDS = 10
"""How many replies to one message may call tools."""


class Session:
    def __init__(self, options: ChatOptions, conversation: Conversation, is_private: bool, is_one_shot: bool) -> None:
        """With `is_private`, the state of the prompt must not reach the disk."""
        self.options = options
        self.conversation = conversation
        self.is_private = is_private
        self.is_one_shot = is_one_shot
        self.uses_stored_prompts = not is_private
        """Whether a server of the session's own may open the folder of prompts, if only to read from it."""
        self.response_format = options.response_format()
        self.toolbox: Toolbox | None = None
        self.attachments: list[Attachment] = []
        """The files for the next message."""
        self.opening = ""
        """The files and the piped text that the chat starts with, for which --ctx auto makes room."""
        self.summary: Summary | None = None
        self._warnings: set[str] = set()
        self._server_scope = ExitStack()
        self._running: tuple[Launch, Server] | None = None

    def connect(self) -> tuple[Launch, Server]:
        """Finds or starts a server, unless the session has one."""
        if not self._running:
            settings = replace(
                self.options.run_settings(), keeps_prompts=self.uses_stored_prompts, opening=self.opening
            )
            self._running = self._server_scope.enter_context(reuse_or_start(settings, REPORTER))
        return self._running

    def close(self) -> None:
        """Stops the server, if the session started it."""
        self._running = None
        self._server_scope.close()

    def set_options(self, options: ChatOptions) -> None:
        """Loads the model again if the change needs it. After a failure, the old options stay in force."""
        # Another model may come with another schema.
        response_format = self.response_format if options.model == self.options.model else options.response_format()
        previous, self.options = self.options, options
        try:
            if options.run_settings() != previous.run_settings():
                self.summary = None
                self.close()  # first, as two models may not fit in memory
            self.record_options()
        except BaseException:
            self.options = previous
            raise
        self.response_format = response_format

    def record_options(self) -> None:
        """Puts the model and the options into the conversation, so that they are saved with it."""
        name = self.connect()[0].name
        self.conversation = replace(self.conversation, model=name, options=self.options.to_save())

    def properties(self) -> dict[str, Any]:
        return dict(self.connect()[1].client.call("/props"))

    def attach(self, files: Sequence[Attachment]) -> list[int]:
        """Adds all of the files to the next message, or none. Returns their sizes in tokens."""
        from dspark.cli.chat.attaching import sizes_if_fitting

        launch, server = self.connect()
        sizes = sizes_if_fitting(files, self.attachments, self.conversation.system or "", server.client, launch.context)
        self.attachments += files
        return sizes

    def can_use_tools(self) -> bool:
        return self.connect()[1].client.has_tools()

    def ask(self, content: str, earlier: Conversation | None = None, attempt: int = 0) -> None:
        """Sends a message after `earlier`, which is by default the whole conversation, and shows the reply.

        The conversation changes only once the reply has begun. A reply that is then stopped is kept as far as it came.
        """
        content = join_message(self.attachments, content)
        asked = (earlier or self.conversation).for_context(self.connect()[0].context).with_message("user", content)
        request, rounds = self._request(attempt), 0
        while (reply := self._receive(asked, request)).calls:
            rounds += 1
            self._answer_calls(reply.calls, may_run=rounds <= TOOL_ROUNDS)
            asked = self.conversation
        if reply.summary:
            self._finish(reply, reply.summary, request)

    @property
    def is_shared(self) -> bool:
        """Whether another command started the server."""
        return bool(self._running and not isinstance(self._running[1], ServerProcess))

    def _request(self, attempt: int) -> dict[str, Any]:
        request = self.options.request_fields() | {"return_progress": True}
        request["chat_template_kwargs"] = {"enable_thinking": self.conversation.think}
        if "seed" in request:
            request["seed"] = (request["seed"] + attempt) % (2**32 - 1)  # the same seed would give the same reply
        if self.is_private:
            request["store_prompt"] = False
        if self.response_format:
            request["response_format"] = self.response_format
        if self.toolbox and not self.can_use_tools():
            self._warn_once(f"{self.connect()[0].name} cannot use tools, so it is offered none.")
        elif self.toolbox and (tools := self.toolbox.definitions()):
            request["tools"] = tools
        return request

    def _receive(self, asked: Conversation, request: dict[str, Any]) -> Reply:
        server, reply = self.connect()[1], Reply(asked)
        try:
            reply.receive(server, request)
        finally:
            if answered := reply.conversation:
                self.conversation, self.attachments = answered, []
                self.record_options()
        for line in server.log_lines():
            if found := DRAFT_WARNING.search(line):
                self._warn_once(found[1])
        return reply

    def _answer_calls(self, calls: Sequence[ToolCall], may_run: bool) -> None:
        """Every call gets a result however this ends, since a conversation with an open call cannot go on."""
        results: list[str] = []
        try:
            if not self.toolbox:
                raise DsparkError("The model called a tool, but was offered none.", "Ask again.")
            if not may_run:
                raise DsparkError(
                    f"The model still called tools after {TOOL_ROUNDS} rounds, which is the limit for one message.",
                    "Tell it to go on, or ask for less at once.",
                )
            for call in calls:
                results.append(self.toolbox.run(call, room=self.connect()[0].context // 2))
        finally:
            results += ["Error: this call was stopped, and has no result."] * (len(calls) - len(results))
            for call, result in zip(calls, results, strict=True):
                self.conversation = self.conversation.with_turn(tool_result(call.id, result))

    def _finish(self, reply: Reply, summary: Summary, request: dict[str, Any]) -> None:
        self.summary = summary
        notes = why_short(summary, request.get("max_tokens"), reply.has_thought, bool(reply.text.strip()))
        if self.response_format:
            from dspark.cli.chat.structured import print_json

            if summary.is_cut:
                raise DsparkError(" ".join([*notes, "Its JSON is not whole."]), "Allow it more, or ask for less.")
            print_json(reply.text)
        for note in notes:
            REPORTER.note(note)
        details = f", {acceptance(summary)}" if self.is_one_shot and summary.drafted else ""
        REPORTER.aside(f"[{speed(summary)}{details}]")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            REPORTER.note(f"Warning: {warning}")
