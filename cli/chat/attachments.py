"""Files that the user adds to a message.

A file becomes part of the message's text: its name, then its contents in a Markdown code fence. The fence is longer
than any in the file, so the files can be told from the question again, and a saved chat needs nothing but the text.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_CHARACTERS_PER_TOKEN = 64
"""Far above the average of any real text. It only keeps a huge or endless input from filling the memory."""
FENCED_FILE = re.compile(r"File: ([^\n]+)\n(`{3,})\n(.*?)\n\2\n\n", re.DOTALL)


class Attachment(NamedTuple):
    name: str
    text: str

    def fenced(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return f"File: {self.name}\n{fence}\n{self.text}\n{fence}\n\n"


def join_message(attachments: Sequence[Attachment], question: str) -> str:
    """The files come first, so that different questions about them start with the same tokens, which are cached."""
    return "".join(attachment.fenced() for attachment in attachments) + question


def split_message(content: str) -> tuple[list[Attachment], str]:
    """The reverse of `join_message`."""
    attachments, end = [], 0
    while found := FENCED_FILE.match(content, end):
        attachments.append(Attachment(found[1], found[3]))
        end = found.end()
    return attachments, content[end:]
